"""Connectors that show the policy something of its episode's past."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.connectors.base import ObservationConnector, Steps
from flame_rl.connectors.observations import FlatEncoder, keys_of
from flame_rl.errors import InputError
from flame_rl.spaces import (
    Array,
    Space,
    Tree,
    as_tree,
    categories,
    from_tree,
    leaves,
    tree_map,
    unbounded,
)
from flame_rl.spaces.images import read_like


class FrameStack(ObservationConnector):
    """The last `frames` observations on a new first axis, oldest first, the first repeated.

    Args:
        keys: Of a Dict observation: stack only these, and leave the others as they are.
        zeros: Frames from before the episode's start are zeros, and not its first one.
    """

    def __init__(self, frames: int, keys: Sequence[str] = (), *, zeros: bool = False) -> None:
        if not isinstance(frames, int | np.integer) or not 1 <= frames <= 1000:
            raise InputError(f"FrameStack takes from 1 to 1000 frames, not {frames!r}.")
        self.lookback = int(frames) - 1
        self._keys = (keys,) if isinstance(keys, str) else tuple(keys)
        self._has_zeros = bool(zeros)

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        def stacked(leaf: Any) -> Space:
            shape = (self.lookback + 1, *leaf.shape)
            if isinstance(leaf, spaces.Box):
                low, high = np.resize(leaf.low, shape), np.resize(leaf.high, shape)
                return read_like(leaf, spaces.Box(low, high, shape, leaf.dtype))
            if isinstance(leaf, spaces.MultiBinary):
                return spaces.MultiBinary(shape)
            if self._has_zeros:
                raise InputError(f"In {leaf}, 0 is no blank frame. Leave out FrameStack's zeros.")
            first, counts = (np.resize(part, shape) for part in categories(leaf))
            return spaces.MultiDiscrete(counts, start=first)

        if self._keys:
            keys_of(observation_space, self._keys)
        return from_tree(self._map(stacked, as_tree(observation_space)))

    def _map(self, function: Callable[..., Any], *frames: Tree) -> Tree:
        """As `tree_map`, for the chosen keys. The others are those of the last frame."""
        if not self._keys:
            return tree_map(function, *frames)
        chosen = {key: tree_map(function, *(x[key] for x in frames)) for key in self._keys}
        return frames[-1] | chosen

    def __call__(self, steps: Steps) -> Tree:
        frames = [steps.observations(back) for back in range(self.lookback, -1, -1)]

        def stack(*parts: Array) -> Array:
            stacked = np.stack(parts, axis=1)
            if self._has_zeros:
                stacked[steps.elapsed[:, None] < np.arange(self.lookback, -1, -1)] = 0
            return stacked

        return self._map(stack, *frames)

    def _on_tensors(self, step: Any) -> Tree:
        def stack(leaf: Any) -> Any:
            frame, depth = step.rows(leaf).to(step.dtype), self.lookback
            earlier = step.carry(depth * frame.shape[1], lambda: frames[:, frame.shape[1] :])
            padding = 0.0 if self._has_zeros else frame.repeat(1, depth)
            frames: Any = step.join([earlier.where(has_begun, padding), frame])
            return frames.reshape(-1, depth + 1, *leaf.shape[1:]).to(leaf.dtype)

        if not self.lookback:
            return self._map(lambda leaf: leaf[:, None], step.observations)
        has_begun = step.has_begun()
        return self._map(stack, step.observations)


class PreviousAction(ObservationConnector):
    """Gives (observation, previous action as a vector), which is zeros at an episode's start."""

    lookback = 1

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        self._encoders = [FlatEncoder(leaf) for leaf in leaves(as_tree(action_space))]
        return spaces.Tuple([observation_space, unbounded(sum(e.size for e in self._encoders))])

    def __call__(self, steps: Steps) -> Tree:
        pairs = zip(self._encoders, leaves(steps.actions()), strict=True)
        vector = np.hstack([encode(column) for encode, column in pairs])
        return steps.observations(), vector * (steps.elapsed > 0)[:, None]

    def _on_tensors(self, step: Any) -> Tree:
        def encoded() -> Any:
            pairs = zip(self._encoders, leaves(step.actions), strict=True)
            return step.join([encoder.export(column, step) for encoder, column in pairs])

        return step.observations, step.carry(sum(e.size for e in self._encoders), encoded)


class PreviousReward(ObservationConnector):
    """Gives (observation, previous reward as the env gave it), which is 0 at an episode's start."""

    lookback = 1

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        return spaces.Tuple([observation_space, unbounded(1)])

    def __call__(self, steps: Steps) -> Tree:
        return steps.observations(), steps.rewards()[:, None].astype(np.float32)

    def _on_tensors(self, step: Any) -> Tree:
        reward = step.input("previous_reward", np.zeros(()))
        return step.observations, reward[:, None] * step.has_begun()
