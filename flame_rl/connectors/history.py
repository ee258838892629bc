"""Connectors that show the policy something of its episode's past."""

from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.connectors.base import ObservationConnector
from flame_rl.connectors.observations import Encoder
from flame_rl.connectors.steps import Steps
from flame_rl.envs.spaces import Space, as_tree, categories, from_tree, unbounded
from flame_rl.envs.trees import Tree, leaves, tree_map
from flame_rl.errors import InputError


class FrameStack(ObservationConnector):
    """The last `frames` observations on a new first axis, oldest first, the first repeated."""

    def __init__(self, frames: int) -> None:
        if not isinstance(frames, int | np.integer) or not 1 <= frames <= 1000:
            raise InputError(f"FrameStack takes from 1 to 1000 frames, not {frames!r}.")
        self.lookback = int(frames) - 1

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        def stacked(leaf: Any) -> Space:
            shape = (self.lookback + 1, *leaf.shape)
            if isinstance(leaf, spaces.Box):
                low, high = np.resize(leaf.low, shape), np.resize(leaf.high, shape)
                return spaces.Box(low, high, shape, leaf.dtype)
            if isinstance(leaf, spaces.MultiBinary):
                return spaces.MultiBinary(shape)
            first, counts = (np.resize(part, shape) for part in categories(leaf))
            return spaces.MultiDiscrete(counts, start=first)

        return from_tree(tree_map(stacked, as_tree(observation_space)))

    def __call__(self, steps: Steps) -> Tree:
        frames = [steps.observations(back) for back in range(self.lookback, -1, -1)]
        return tree_map(lambda *parts: np.stack(parts, axis=1), *frames)


class PreviousAction(ObservationConnector):
    """Gives (observation, previous action as a vector), which is zeros at an episode's start."""

    lookback = 1

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        self._encoders = [Encoder(leaf) for leaf in leaves(as_tree(action_space))]
        return spaces.Tuple([observation_space, unbounded(sum(e.size for e in self._encoders))])

    def __call__(self, steps: Steps) -> Tree:
        pairs = zip(self._encoders, leaves(steps.actions()), strict=True)
        vector = np.hstack([encode(column) for encode, column in pairs])
        return steps.observations(), vector * (steps.elapsed > 0)[:, None]


class PreviousReward(ObservationConnector):
    """Gives (observation, previous reward as the env gave it), which is 0 at an episode's start."""

    lookback = 1

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        return spaces.Tuple([observation_space, unbounded(1)])

    def __call__(self, steps: Steps) -> Tree:
        return steps.observations(), steps.rewards()[:, None].astype(np.float32)
