"""Connectors that bring continuous actions within their bounds."""

from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.connectors.base import ActionConnector
from flame_rl.envs.spaces import Space, as_tree, has_bounds
from flame_rl.envs.trees import Array, Tree, tree_map


class RescaleActions(ActionConnector):
    """Maps -1 to 1 onto the bounds of each Box value that has both."""

    def setup(self, action_space: Space) -> None:
        def scaling(leaf: Any) -> list[Array] | None:
            if not isinstance(leaf, spaces.Box):
                return None
            low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
            bounded = has_bounds(leaf)
            # With one bound or none, the middle is the allowed value nearest to 0.
            nearest = np.clip(0.0, low, high)
            low, high = np.where(bounded, low, nearest - 1), np.where(bounded, high, nearest + 1)
            if (low == -1).all() and (high == 1).all():
                return None
            return [(low + high) / 2, (high - low) / 2]

        self._scalings = tree_map(scaling, as_tree(action_space))

    def __call__(self, actions: Tree) -> Tree:
        return tree_map(lambda s, a: a if s is None else s[0] + s[1] * a, self._scalings, actions)


class ClipActions(ActionConnector):
    """Clips each Box to its bounds. The learner still sees the action as it was drawn."""

    def setup(self, action_space: Space) -> None:
        self._space = as_tree(action_space)

    def __call__(self, actions: Tree) -> Tree:
        return tree_map(_clip, self._space, actions)


def _clip(leaf: Any, actions: Array) -> Array:
    if isinstance(leaf, spaces.Box):
        return np.minimum(np.maximum(actions, leaf.low), leaf.high)
    return actions
