"""PettingZoo envs, parallel and turn-based, behind one interface. Agents go by their names."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from flame_rl.envs import trees
from flame_rl.envs.boundary import Misfit, as_flag

View = tuple[Any, Any]
"""An observation and its info."""


class Ending(NamedTuple):
    agent: str
    view: View
    terminated: bool
    truncated: bool


class Game(abc.ABC):
    """After `reset` and `step`, `waiting` has the agents that must act, and `endings` those whose
    episodes have just ended. The game is over when the env has no agents left."""

    kind = "PettingZoo"

    def __init__(self, env: Any) -> None:
        self.env = env
        self.ids = {str(agent): agent for agent in env.possible_agents}
        self._names = {agent: name for name, agent in self.ids.items()}
        self.waiting: dict[str, View] = {}
        self.endings: list[Ending] = []

    @abc.abstractmethod
    def reset(self, seed: int) -> None: ...

    @classmethod  # noqa: B027
    def work_ahead(cls, games: Sequence[Self], actions: Sequence[Mapping[str, Any]]) -> None:
        """Comes before these games' steps, so that an engine can work them out together."""

    @abc.abstractmethod
    def step(self, actions: dict[str, Any]) -> Mapping[Any, Any]:
        """Returns the rewards, by the env's own ids. Any agent may have one."""

    @abc.abstractmethod
    def view(self, name: str) -> View:
        """What an agent that is still playing sees now."""

    def name_of(self, agent: Any) -> str:
        if agent not in self._names:
            raise Misfit(f"the agent {agent!r} is not among possible_agents")
        return self._names[agent]

    def _end(self, name: str, view: View, terminated: Any, truncated: Any) -> None:
        flags = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
        self.endings.append(Ending(name, (trees.copy(view[0]), view[1]), *flags))


class Simultaneous(Game):
    def reset(self, seed: int) -> None:
        result = self.env.reset(seed=seed)
        if not _are_dicts(result, 2):
            raise Misfit(f"reset returned {result!r:.60}, not two dicts (observations, infos)")
        self._views: dict[str, View] = {}
        self._take(result[0], result[1], {}, {})

    def step(self, actions: dict[str, Any]) -> Mapping[Any, Any]:
        result = self.env.step({self.ids[name]: action for name, action in actions.items()})
        if not _are_dicts(result, 5):
            raise Misfit(f"step returned {result!r:.60}, not five dicts")
        observations, rewards, terminations, truncations, infos = result
        self._take(observations, infos, terminations, truncations)
        return rewards  # type: ignore[no-any-return]

    def view(self, name: str) -> View:
        return self._views[name]

    def _take(self, observations: Any, infos: Any, terminations: Any, truncations: Any) -> None:
        self.waiting, self.endings, playing = {}, [], set(self.env.agents)
        for agent in dict.fromkeys([*self.env.agents, *map(self.ids.get, self._views)]):
            name, flags = self.name_of(agent), (terminations.get(agent), truncations.get(agent))
            if agent in observations:
                self._views[name] = observations[agent], infos.get(agent)
            if any(flags) and name in self._views:
                if agent not in observations and not flags[0]:
                    raise Misfit(f"{name} was truncated without its final observation")
                self._end(name, self._views.pop(name), *(flag or False for flag in flags))
            elif agent not in playing:
                raise Misfit(f"{name} left env.agents without being terminated or truncated")
            elif agent in observations:
                self.waiting[name] = self._views[name]


class TurnBased(Game):
    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self._find_turn()

    def step(self, actions: dict[str, Any]) -> Mapping[Any, Any]:
        self.env.step(*actions.values())
        rewards = dict(self.env.rewards)
        self._find_turn()
        return rewards

    def view(self, name: str) -> View:
        return self.env.observe(self.ids[name]), self.env.infos.get(self.ids[name])

    def _find_turn(self) -> None:
        env, self.waiting, self.endings = self.env, {}, []
        while env.agents:
            name = self.name_of(env.agent_selection)
            observation, _, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self.waiting[name] = observation, info
                return
            if any(ending.agent == name for ending in self.endings):
                raise Misfit(f"{name} has ended, but step(None) did not take it from env.agents")
            self._end(name, (observation, info), terminated, truncated)
            env.step(None)


def as_game(env: Any) -> Game:
    return TurnBased(env) if hasattr(type(env), "agent_iter") else Simultaneous(env)


def _are_dicts(result: Any, count: int) -> bool:
    is_tuple = isinstance(result, tuple) and len(result) == count
    return is_tuple and all(isinstance(part, Mapping) for part in result)
