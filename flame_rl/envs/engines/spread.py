"""MPE's simple_spread in array operations: three agents that are to cover three landmarks."""

import functools
import importlib.metadata
import itertools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from flame_rl.envs.games import Ending, Game, GameStep, View
from flame_rl.envs.spec import EnvSpec
from flame_rl.spaces import Array

_REPRODUCED_VERSIONS = ("1.2.",)
_AGENTS = ("agent_0", "agent_1", "agent_2")
_PAIRS = tuple(itertools.combinations(range(3), 2))
_OBSERVED = np.array([[3, 4, 5, 1, 2], [3, 4, 5, 0, 2], [3, 4, 5, 0, 1]])
"""For each agent, the places that it sees: the landmarks', and then the other agents'."""
_PUSHES = 5.0 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
_STEPS, _SECONDS, _DAMPING = 25, 0.1, 0.25
_DIAMETER, _STIFFNESS, _SOFTNESS = 0.3, 100.0, 1e-3


@functools.cache
def _has_reproduced_version() -> bool:
    try:
        return importlib.metadata.version("mpe2").startswith(_REPRODUCED_VERSIONS)
    except importlib.metadata.PackageNotFoundError:  # A copy in the user's project.
        return False


class SpreadEngine(Game):
    """One game of simple_spread. Sums go in the env's own order, so the bits are its bits."""

    kind = "the simple_spread engine"
    _rewards: list[float]

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(possible_agents=_AGENTS))

    @classmethod
    def reproduces(cls, spec: EnvSpec) -> bool:
        return not spec.kwargs and _has_reproduced_version()

    def reset(self, seed: int) -> GameStep:
        self._places = np.random.default_rng(seed).uniform(-1, 1, (6, 2))
        self._velocities, self._steps = np.zeros((3, 2)), 0
        self._seen = _observe(self._places[None], self._velocities[None])[0]
        return GameStep({}, {name: self.current_view(name) for name in _AGENTS}, [], False)

    @classmethod
    def step_together(cls, games: Sequence[Self], actions: Sequence[Mapping[str, Any]]) -> None:
        """Works out the next step of all these games. Each one's `step` then gives its part."""
        places = np.array([game._places for game in games])
        velocities = np.array([game._velocities for game in games])
        forces = _PUSHES[[[chosen[name] for name in _AGENTS] for chosen in actions]]
        for one, other in _PAIRS:
            apart = places[:, one] - places[:, other]
            distances = _lengths(apart)[:, None]
            depths = np.logaddexp(0, (_DIAMETER - distances) / _SOFTNESS) * _SOFTNESS
            repulsions = _STIFFNESS * apart / distances * depths
            forces[:, one] += repulsions
            forces[:, other] -= repulsions
        places[:, :3] += velocities * _SECONDS
        velocities = velocities * (1 - _DAMPING) + forces * _SECONDS
        distances = _lengths(places[:, :3, None] - places[:, None])
        uncovered = distances[:, :, 3:].min(axis=1).sum(axis=1, keepdims=True)
        collisions = (distances[:, :, :3] < _DIAMETER).sum(axis=2) - 1
        rewards = (-0.5 * uncovered - 0.5 * collisions).tolist()
        rows = zip(places, velocities, _observe(places, velocities), rewards, strict=True)
        for game, row in zip(games, rows, strict=True):
            game._places, game._velocities, game._seen, game._rewards = row

    def step(self, actions: dict[str, Any]) -> GameStep:
        self._steps += 1
        rewards = dict(zip(_AGENTS, self._rewards, strict=True))
        views = {name: (seen, None) for name, seen in zip(_AGENTS, self._seen, strict=True)}
        if self._steps < _STEPS:
            return GameStep(rewards, views, [], False)
        return GameStep(rewards, {}, [Ending(*view, False, True) for view in views.items()], True)

    def current_view(self, name: str) -> View:
        return self._seen[_AGENTS.index(name)], None


def _lengths(vectors: Array) -> Array:
    return np.sqrt(np.square(vectors).sum(axis=-1))  # type: ignore[no-any-return]


def _observe(places: Array, velocities: Array) -> Array:
    """[games, agents, 18]. The last four are the others' messages, and they are silent."""
    own = places[:, :3]
    relative = (places[:, _OBSERVED] - own[:, :, None]).reshape(len(places), 3, -1)
    parts = velocities, own, relative, np.zeros((len(places), 3, 4))
    return np.concatenate(parts, axis=2, dtype=np.float32)
