"""Which policy plays each agent, in each episode."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from flame_rl.envs.info import EnvInfo
from flame_rl.errors import InputError
from flame_rl.naming import imports
from flame_rl.naming.imports import find_function
from flame_rl.spaces import mismatch
from flame_sdk.internal import suggest

TRIAL_EPISODES = 64
"""A function is tried on this many when it is given, so that most mistakes are met at once."""


class AgentMapping:
    """Chooses each agent's policy for a game.

    It is given a dict of each agent's policy, or of a list to draw from; or a function of the agent
    and the episode's number.
    """

    def __init__(self, given: Any, agents: Iterable[str]) -> None:
        self._agents = list(agents)
        self._function: Callable[[str, int], Any] | None = None
        self._table: dict[str, list[Any]] = {}
        if not isinstance(given, Mapping):
            if not (callable(given) or isinstance(given, str)):
                raise InputError(
                    f"mapping must be a dict or a function of (agent, episode), not {given!r:.60}."
                )
            self._function = find_function("mapping", given, "agent", "episode")
            return
        for agent, names in given.items():
            if str(agent) not in self._agents:
                hint = suggest(str(agent), self._agents)
                raise InputError(f"The mapping names {agent}, which is no agent of the env. {hint}")
            names = names if isinstance(names, list | tuple) else [names]
            self._table[str(agent)] = list(map(_plain, names))
        for agent in self._agents:
            if not self._table.get(agent):
                raise InputError(f"The mapping gives {agent} no policy. Give every agent one.")

    def choose(self, episode: int) -> dict[str, str]:
        """Draws from NumPy's global generator, as a user's function may."""
        if self._function:
            return {agent: _plain(self._function(agent, episode)) for agent in self._agents}
        tables = ((agent, self._table[agent]) for agent in self._agents)
        return {agent: names[np.random.randint(len(names))] for agent, names in tables}

    def pairs(self, first_episode: int) -> list[tuple[str, Any]]:
        """The agents and policies that it puts together, as far as can be told beforehand."""
        if not self._function:
            return [(agent, name) for agent in self._agents for name in self._table[agent]]
        episodes = range(first_episode, first_episode + TRIAL_EPISODES)
        return [pair for episode in episodes for pair in self.choose(episode).items()]

    def record(self) -> Any:
        return imports.path_of(self._function) if self._function else self._table


def by_spaces(agents: Mapping[str, EnvInfo]) -> dict[str, str]:
    """Agents with the same spaces share a policy, which is named for the first of them."""
    firsts = {
        agent: next(other for other in agents if not agents_differ(agents[other], probe))
        for agent, probe in agents.items()
    }
    stems = {first: re.sub(r"[_ -]?\d+$", "", first) or "agent" for first in firsts.values()}
    are_distinct = len(set(stems.values())) == len(stems)
    return {agent: stems[first] if are_distinct else first for agent, first in firsts.items()}


def agents_differ(policy: EnvInfo, agent: EnvInfo) -> str | None:
    """Words for why one policy cannot play both."""
    if not (problem := mismatch(policy, agent)) and policy.mask != agent.mask:
        return "only one of them gets an action mask"
    return problem


def _plain(name: Any) -> Any:
    """`np.random.choice` gives a subclass of str, which cannot be stored."""
    return str(name) if isinstance(name, str) else name
