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
from flame_rl.rollout.players import LoopEnv


class ShadowedEnv(LoopEnv):
    def __init__(self, engine: OrdinaryEngine, slot: int, seed: int, first: Array) -> None:
        self._first = first
        self._taken: list[int] | None = None
        """The actions since a reset that the engine answered."""
        self._ahead: tuple[Any, ...] | None = None
        self._is_real = False
        super().__init__(engine, slot, seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        usual = options is None and seed in (None, self._own_seed)
        if self._is_real or self._taken is not None or not usual:
            return super().reset(seed=seed, options=options)
        self._taken, self._seed = [], None
        self._last = self._first, 0.0, False, False, {}
        return self._first, self._last[4]

    def step(self, action: Any) -> Any:
        ahead, self._ahead = self._ahead, None
        if not ahead or action is not ahead[0]:
            return super().step(action)
        self._taken.append(action)  # type: ignore[union-attr]
        self._steps += 1
        last = self._last = (*ahead[1:], {})
        return last

    def _take_env(self) -> None:
        """Not until it is needed."""

    @functools.cached_property
    def env(self) -> Any:
        super()._take_env()
        env = self._engine.envs[self._slot]
        self._is_real, self._ahead = True, None
        self._engine.handled.add(self._slot)
        if self._taken is not None:
            env.reset(seed=self._own_seed)
            for action in self._taken:
                env.step(action)
        return env


class Shadow:
    """`twin` has a slot for each of the episodes with these seeds."""

    def __init__(self, twin: Engine, engine: OrdinaryEngine, seeds: list[int]) -> None:
        self._twin, self._engine, twin.cap = twin, engine, engine.cap
        self._firsts = twin.reset(np.arange(len(seeds)), seeds)[0]

    def env(self, slot: int, seed: int, piece: int) -> LoopEnv:
        if slot in self._engine.handled:  # An earlier loop may have changed it for good.
            return LoopEnv(self._engine, slot, seed)
        return ShadowedEnv(self._engine, slot, seed, self._firsts[piece])

    def step(self, envs: list[Any], pieces: Array, batch: Array, actions: list[Any]) -> None:
        """`batch` and `actions` are the same: as an array, and as the loops will get them."""
        outcome = self._twin.step(pieces, batch)
        columns = (x.tolist() for x in (outcome.rewards, outcome.terminated, outcome.truncated))
        counts = self._twin.elapsed[pieces].tolist()
        aheads = zip(actions, outcome.observations, *columns, strict=True)
        for env, count, ahead in zip(envs, counts, aheads, strict=True):
            if type(env) is ShadowedEnv and not env._is_real:
                # Only for one that has been reset, has kept in step and has not ended.
                in_step = env._taken is not None and env._steps + 1 == count and not env._last[2]
                env._ahead = ahead if in_step else None
