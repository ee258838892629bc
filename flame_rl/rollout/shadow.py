"""Lets a batched engine answer a user's `env.step`, where the loop could not tell the difference.

A loop must step with the action that the policy gave, so the engine takes that step for the whole
group beforehand. A loop that does anything else with its env gets the real one, brought to the same
point by replay.
"""

import functools
from typing import Any

import numpy as np

from flame_rl.envs.engine import Engine
from flame_rl.envs.ordinary import OrdinaryEngine
from flame_rl.envs.trees import Array
from flame_rl.rollout.orders import Order
from flame_rl.rollout.players import LoopEnv
from flame_rl.seeding import EpisodeSeeds

_Start = tuple[Array, dict[str, Any]]


class ShadowedEnv(LoopEnv):
    def __init__(
        self, engine: OrdinaryEngine, slot: int, seed: int, start: _Start, twin: int
    ) -> None:
        self._start, self._twin_slot = start, twin
        self._taken: list[Any] = []
        """The actions that the engine has answered."""
        self._ahead: tuple[Any, ...] | None = None
        self._was_reset = self._is_real = False
        self._awaits_action = False
        """Whether the engine's slot is where this env is, in an episode that has not terminated."""
        super().__init__(engine, slot, seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        usual = options is None and seed in (None, self._own_seed)
        if self._is_real or self._was_reset or not usual:
            return super().reset(seed=seed, options=options)
        self._was_reset, self._awaits_action, self._seed = True, True, None
        self._last = self._start[0], 0.0, False, False, self._start[1]
        return self._start

    def step(self, action: Any) -> Any:
        ahead, self._ahead = self._ahead, None
        if not ahead or not (action is ahead[0] or _is_same_array(action, ahead[0])):
            return super().step(action)
        self._taken.append(ahead[0])
        self._steps += 1
        last = self._last = ahead[1:]
        self._awaits_action = not last[2]
        return last

    def _take_env(self) -> None:
        """Not until it is needed."""

    @functools.cached_property
    def env(self) -> Any:
        super()._take_env()
        env = self._engine.envs[self._slot]
        self._is_real, self._awaits_action, self._ahead = True, False, None
        self._engine.handled.add(self._slot)
        if self._was_reset:
            env.reset(seed=self._own_seed)
            for action in self._taken:
                env.step(action)
        return env


class Shadow:
    """Given a slot of `twin` for each of the order's episodes, it resets them all at once."""

    def __init__(self, twin: Engine, engine: OrdinaryEngine, order: Order) -> None:
        self._twin, self._engine, twin.cap = twin, engine, engine.cap
        self._starts: list[_Start] = []
        if (count := len(order.episodes)) <= len(twin.seeds):
            seeds = EpisodeSeeds(order.seed, order.purpose, order.episodes).take(count)
            self._starts = self._reset(np.arange(count), seeds)

    def env(self, slot: int, seed: int, piece: int) -> LoopEnv:
        if slot in self._engine.handled:  # An earlier loop may have changed it for good.
            return LoopEnv(self._engine, slot, seed)
        if self._starts:
            return ShadowedEnv(self._engine, slot, seed, self._starts[piece], piece)
        return ShadowedEnv(self._engine, slot, seed, self._reset(np.array([slot]), [seed])[0], slot)

    def step(self, envs: list[Any], actions: Array) -> None:
        rows = [
            row for row, env in enumerate(envs) if type(env) is ShadowedEnv and env._awaits_action
        ]
        if not rows:
            return
        actions = actions[rows]
        outcome = self._twin.step(np.array([envs[row]._twin_slot for row in rows]), actions)
        # Gymnasium's CartPole deals in Python's numbers, and its MuJoCo tasks in NumPy's.
        plain = actions.ndim == 1
        aheads = zip(
            actions.tolist() if plain else actions,
            outcome.observations,
            outcome.rewards.tolist() if plain else outcome.rewards,
            outcome.terminated.tolist(),
            outcome.truncated.tolist(),
            _by_row(outcome.infos, len(rows)),
            strict=True,
        )
        for row, ahead in zip(rows, aheads, strict=True):
            env = envs[row]
            env._ahead, env._awaits_action = ahead, False

    def _reset(self, slots: Array, seeds: list[int]) -> list[_Start]:
        observations, infos = self._twin.reset(slots, seeds)
        return list(zip(observations, _by_row(infos, len(seeds)), strict=True))


def _by_row(columns: dict[str, Array], count: int) -> list[dict[str, Any]]:
    if not columns:
        return [{} for _ in range(count)]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_same_array(given: Any, expected: Any) -> bool:
    if not (type(given) is type(expected) is np.ndarray):
        return False
    alike = (given.shape, given.dtype) == (expected.shape, expected.dtype)
    return alike and given.tobytes() == expected.tobytes()
