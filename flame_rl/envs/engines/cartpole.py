"""CartPole for a whole group in array operations (Barto et al., 1983; Florian, 2007).

The operations keep Gymnasium's order, so that both round alike.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from flame_rl.envs.engine import Engine, StepResult
from flame_rl.envs.engines.first_draws import first_draws
from flame_rl.envs.spec import EnvSpec
from flame_rl.spaces import Array

_GRAVITY, _SECONDS = 9.8, 0.02
_POLE_MASS, _HALF_LENGTH = 0.1, 0.5
_MASS, _MOMENT = _POLE_MASS + 1.0, _POLE_MASS * _HALF_LENGTH
_FORCES = np.array([-10.0, 10.0])
_FARTHEST, _STEEPEST = 2.4, 12 * 2 * math.pi / 360
_FORESIGHT = 1024


class CartPoleEngine(Engine):
    """The batched engine for CartPole."""

    kind = "the CartPole engine"

    def __init__(self, spec: EnvSpec, size: int, env: Any = None) -> None:
        env = env or spec.make()
        super().__init__(spec, size, env.observation_space, env.action_space)
        self._states = np.zeros((4, size))
        self._rows: dict[int, int] = {}
        """For each seed that has been drawn from, its row of `_starts`."""

    @classmethod
    def mirror(cls, spec: EnvSpec, env: Any, slots: int, episodes: int) -> Self:
        return cls(spec, episodes, env)  # A slot costs nothing, so each episode gets one.

    def _reset(self, slots: Array, seeds: Sequence[int]) -> tuple[Array, dict[str, Array]]:
        if not all(map(self._rows.__contains__, seeds)):
            known = [*seeds, *self.upcoming(_FORESIGHT)]
            self._rows = {seed: row for row, seed in enumerate(known)}
            self._starts = -0.05 + 0.1 * first_draws(known, 4)
        states = self._starts.take([self._rows[seed] for seed in seeds], axis=0)
        self._states[:, slots] = states.T
        return states.astype(np.float32), {}

    def _step(self, slots: Array, actions: Array) -> StepResult:
        states = self._states.take(slots, axis=1)
        position, speed, angle, spin = states
        sin, cos = np.sin(angle), np.cos(angle)
        push = (_FORCES[actions] + _MOMENT * (spin * spin) * sin) / _MASS
        inertia = _HALF_LENGTH * (4 / 3 - _POLE_MASS * (cos * cos) / _MASS)
        turning = (_GRAVITY * sin - cos * push) / inertia
        speeding = push - _MOMENT * turning * cos / _MASS
        states += _SECONDS * np.array([speed, speeding, spin, turning])
        self._states[:, slots] = states
        fallen = (abs(position) > _FARTHEST) | (abs(angle) > _STEEPEST)
        observations = states.T.astype(np.float32, order="C")
        return StepResult(observations, {}, np.ones(len(slots)), fallen, self.out_of_time(slots))
