"""Connectors that bring continuous actions within their bounds."""

from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.connectors.base import ActionConnector
from flame_rl.spaces import Array, Space, Tree, as_tree, has_bounds, tree_map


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

    def _undo(self, actions: Tree) -> Tree:
        """From the env's units. A value whose two bounds are the same becomes 0."""

        def unscale(scaling: Any, leaf: Array) -> Array:
            if scaling is None:
                return leaf
            return (leaf - scaling[0]) / np.where(scaling[1], scaling[1], 1)  # type: ignore[no-any-return]

        return tree_map(unscale, self._scalings, actions)

    def _export(self, step: Any) -> Tree:
        def rescale(scaling: Any, leaf: Any) -> Any:
            return step.constant(scaling[0]) + step.constant(scaling[1]) * leaf if scaling else leaf

        return tree_map(rescale, self._scalings, step.actions)


class ClipActions(ActionConnector):
    """Clips each Box to its bounds. The learner still sees the action as it was drawn."""

    def setup(self, action_space: Space) -> None:
        self._space = as_tree(action_space)
        self._bounds = tree_map(_bounds, self._space)

    def __call__(self, actions: Tree) -> Tree:
        return tree_map(_clip, self._bounds, actions)

    def _export(self, step: Any) -> Tree:
        def clip(space: Any, leaf: Any) -> Any:
            if not isinstance(space, spaces.Box):
                return leaf
            low, high = step.constant(space.low * 1.0), step.constant(space.high * 1.0)
            return leaf.maximum(low).minimum(high)

        return tree_map(clip, self._space, step.actions)


def _bounds(leaf: Any) -> list[Array] | None:
    """One number for a bound that all values share: NumPy is slow to broadcast short rows."""
    if not isinstance(leaf, spaces.Box):
        return None
    return [x.flat[0] if len(np.unique(x)) == 1 else x for x in (leaf.low, leaf.high)]


def _clip(bounds: list[Array] | None, actions: Array) -> Array:
    return np.minimum(np.maximum(actions, bounds[0]), bounds[1]) if bounds else actions
