"""PettingZoo envs, parallel and turn-based, behind one interface. Agents go by their names."""

import abc
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from flame_rl.spaces import trees
from flame_rl.spaces.checks import InvalidValue, as_flag, as_reward

View = tuple[Any, Any]
"""An agent's observation and its info."""
_EVERYONE = "__all__"
"""RLlib's key for a flag that ends every agent's episode."""


class Ending(NamedTuple):
    """The end of one agent's episode, with its final observation."""

    agent: str
    view: View
    terminated: bool
    truncated: bool


class GameStep(NamedTuple):
    """What a game's reset or step leads to."""

    rewards: Mapping[str, Any]
    """Any agent may have one, whether or not it acted."""
    waiting: dict[str, View]
    """The agents that must act next."""
    endings: list[Ending]
    is_over: bool


class Game(abc.ABC):
    """An env of many agents. It resets and steps like any env, so it can be hosted like one."""

    kind = "PettingZoo"

    def __init__(self, env: Any) -> None:
        self.env = env
        self._ids = {str(agent): agent for agent in env.possible_agents}
        self._names = {agent: name for name, agent in self._ids.items()}
        self.possible_agents = list(self._ids)

    @abc.abstractmethod
    def reset(self, seed: int) -> GameStep: ...

    @abc.abstractmethod
    def step(self, actions: dict[str, Any]) -> GameStep: ...

    @abc.abstractmethod
    def current_view(self, name: str) -> View:
        """What an agent that is still playing sees now."""

    def unreported_rewards(self) -> dict[str, Any]:
        """What agents have earned since their last turns, for a game that is cut short."""
        return {}

    def observation_space(self, name: str) -> Any:
        return self.env.observation_space(self._ids[name])

    def action_space(self, name: str) -> Any:
        return self.env.action_space(self._ids[name])

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()

    def _name_of(self, agent: Any) -> str:
        if agent not in self._names:
            raise InvalidValue(f"the agent {agent!r} is not among possible_agents")
        return self._names[agent]

    def _by_name(self, rewards: Mapping[Any, Any]) -> dict[str, Any]:
        return {self._name_of(agent): reward for agent, reward in rewards.items()}


class ParallelGame(Game):
    """A PettingZoo env whose agents act at the same time."""

    def reset(self, seed: int) -> GameStep:
        result = self.env.reset(seed=seed)
        if not _are_dicts(result, 2):
            raise InvalidValue(
                f"reset returned {result!r:.60}, not two dicts (observations, infos)"
            )
        self._views: dict[str, View] = {}
        return self._read(result[0], {}, {}, {}, result[1])

    def step(self, actions: dict[str, Any]) -> GameStep:
        result = self.env.step({self._ids[name]: action for name, action in actions.items()})
        if not _are_dicts(result, 5):
            raise InvalidValue(f"step returned {result!r:.60}, not five dicts")
        return self._read(*result)

    def current_view(self, name: str) -> View:
        return self._views[name]

    def _read(
        self, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> GameStep:
        waiting, endings, playing = {}, [], set(self.env.agents)
        if terminated.get(_EVERYONE) or truncated.get(_EVERYONE):
            terminated, truncated = (
                {agent: x.get(agent) or x.get(_EVERYONE) for agent in self._names}
                for x in (terminated, truncated)
            )
        for agent in dict.fromkeys([*self.env.agents, *map(self._ids.get, self._views)]):
            name, flags = self._name_of(agent), (terminated.get(agent), truncated.get(agent))
            if agent in obs:
                self._views[name] = obs[agent], infos.get(agent)
            if any(flags) and name in self._views:
                if agent not in obs and not flags[0]:
                    raise InvalidValue(f"{name} was truncated without its final observation")
                endings.append(_ending(name, self._views.pop(name), *(x or False for x in flags)))
            elif agent not in playing:
                raise InvalidValue(f"{name} left env.agents without being terminated or truncated")
            elif agent in obs:
                waiting[name] = self._views[name]
        # Some envs leave those who have ended in `agents`.
        is_over = all(terminated.get(agent) or truncated.get(agent) for agent in playing)
        return GameStep(self._by_name(rewards), waiting, endings, is_over)


class TurnBasedGame(Game):
    """A PettingZoo AEC env. A step is one agent's turn.

    Rewards are those that `last` reports, as in PettingZoo's own loop. `env.rewards` is read only
    to see whether the env keeps those sums wrongly.
    """

    def reset(self, seed: int) -> GameStep:
        self.env.reset(seed=seed)
        at_first = self._by_name(getattr(self.env, "_cumulative_rewards", {}))
        self._paid = defaultdict(float, {name: _as_number(x) for name, x in at_first.items()})
        self._reported: dict[str, float] = defaultdict(float)
        self._unexplained: set[str] = set()
        """The agents for which `last` has reported what `env.rewards` did not show."""
        return self._next_turn()

    def step(self, actions: dict[str, Any]) -> GameStep:
        self.env.step(*actions.values())
        for name, reward in self._by_name(getattr(self.env, "rewards", {})).items():
            self._paid[name] += _as_number(reward)
        return self._next_turn()

    def current_view(self, name: str) -> View:
        return self.env.observe(self._ids[name]), self.env.infos.get(self._ids[name])

    def unreported_rewards(self) -> dict[str, Any]:
        others = (agent for agent in self.env.agents if agent != self.env.agent_selection)
        sums = self._by_name({agent: self.env._cumulative_rewards[agent] for agent in others})
        return {name: self._checked(name, reward) for name, reward in sums.items()}

    def _next_turn(self) -> GameStep:
        rewards: dict[str, float] = {}
        endings: list[Ending] = []
        while self.env.agents:
            name = self._name_of(self.env.agent_selection)
            observation, reward, terminated, truncated, info = self.env.last()
            if any(ending.agent == name for ending in endings):
                raise InvalidValue(f"{name} has ended, but step(None) left it in env.agents")
            rewards[name] = self._checked(name, reward)
            if not (terminated or truncated):
                return GameStep(rewards, {name: (observation, info)}, endings, False)
            endings.append(_ending(name, (observation, info), terminated, truncated))
            self.env.step(None)
        return GameStep(rewards, {}, endings, True)

    def _checked(self, name: str, given: Any) -> float:
        reward, paid, before = _as_number(given), self._paid[name], self._reported[name]
        self._reported[name] += reward
        if name in self._unexplained or math.isclose(
            before + reward, paid, abs_tol=1e-4, rel_tol=1e-4
        ):
            return reward
        if not (reward or before):
            raise InvalidValue(
                f"env.rewards paid {name} {paid:g}, but last() reports none of it. End step with "
                "self._accumulate_rewards()"
            )
        if math.isclose(reward, paid, rel_tol=1e-6):
            raise InvalidValue(
                f"last() reports the earlier rewards of {name} again. Begin step with "
                "self._cumulative_rewards[agent] = 0"
            )
        self._unexplained.add(name)
        return reward


def _as_number(reward: Any) -> float:
    return reward if type(reward) in (int, float) else as_reward(reward)


def has_agents(env: Any) -> bool:
    """PettingZoo's spaces are methods, which take an agent."""
    return callable(getattr(env, "action_space", None)) and hasattr(env, "possible_agents")


def as_game(env: Any) -> Any:
    if hasattr(env, "unreported_rewards"):  # A Game already, or a wrapper of one.
        return env
    return TurnBasedGame(env) if hasattr(type(env), "agent_iter") else ParallelGame(env)


def _ending(name: str, view: View, terminated: Any, truncated: Any) -> Ending:
    flags = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
    return Ending(name, (trees.copy(view[0]), view[1]), *flags)


def _are_dicts(result: Any, count: int) -> bool:
    is_tuple = isinstance(result, tuple) and len(result) == count
    return is_tuple and all(isinstance(part, Mapping) for part in result)
