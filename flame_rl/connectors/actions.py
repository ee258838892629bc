"""Connectors that bring continuous actions within their bounds."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.connectors.base import ActionConnector
from flame_rl.errors import InputError
from flame_rl.spaces import ActionLayout, Array, Space, Tree, as_tree, has_bounds, leaves, tree_map


class RescaleActions(ActionConnector):
    """Maps -1 to 1 onto the bounds of each Box value that has both.

    Args:
        ranges: A [low, high] for each continuous value, to map onto in place of its bounds.
    """

    def __init__(self, ranges: Sequence[Sequence[float]] = ()) -> None:
        self._given = ranges

    def setup(self, action_space: Space) -> None:
        ranges = self._ranges(action_space)

        def scaling(plan: list[Any]) -> list[Array] | None:
            columns, shape, first_choices = plan
            if first_choices is not None or (ranges[columns] == (-1, 1)).all():
                return None
            low, high = (side.reshape(shape) for side in ranges[columns].T)
            return [(low + high) / 2, (high - low) / 2]

        self._scalings = tree_map(scaling, ActionLayout(action_space).plans)

    def _ranges(self, action_space: Space) -> Array:
        """[values, 2]: what -1 and 1 become."""
        natural = natural_ranges(action_space)
        if not self._given:
            return natural
        with contextlib.suppress(TypeError, ValueError):
            given = np.array(self._given, np.float64)
            if given.shape == natural.shape and np.isfinite(given).all():
                is_fixed = natural[:, 0] == natural[:, 1]
                if (is_fixed | (given[:, 0] < given[:, 1])).all():
                    return given
        raise InputError(
            f"action_range needs a finite [low, high] for each of the {len(natural)} continuous "
            f"value(s), as in [[0, 500], [-1, 1]], not {self._given!r:.80}."
        )

    def __call__(self, actions: Tree) -> Tree:
        return tree_map(lambda s, a: a if s is None else s[0] + s[1] * a, self._scalings, actions)

    def _undo(self, actions: Tree) -> Tree:
        """From the env's units. A value whose two bounds are the same becomes 0."""

        def unscale(scaling: Any, leaf: Array) -> Array:
            if scaling is None:
                return leaf
            return (leaf - scaling[0]) / np.where(scaling[1], scaling[1], 1)  # type: ignore[no-any-return]

        return tree_map(unscale, self._scalings, actions)

    def _on_tensors(self, step: Any) -> Tree:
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

    def _on_tensors(self, step: Any) -> Tree:
        def clip(space: Any, leaf: Any) -> Any:
            if not isinstance(space, spaces.Box):
                return leaf
            low, high = step.constant(space.low * 1.0), step.constant(space.high * 1.0)
            return leaf.maximum(low).minimum(high)

        return tree_map(clip, self._space, step.actions)


def natural_ranges(action_space: Space) -> Array:
    """[values, 2]: the bounds of each continuous value.

    With one bound or none, it is 1 to either side of the allowed value nearest to 0.
    """
    ranges = [np.zeros((0, 2))]
    for box in leaves(as_tree(action_space)):
        if isinstance(box, spaces.Box):
            bounds = np.stack([box.low.ravel(), box.high.ravel()], axis=1).astype(np.float64)
            nearest = np.clip(0.0, bounds[:, :1], bounds[:, 1:])
            ranges.append(
                np.where(has_bounds(box).reshape(-1, 1), bounds, nearest + np.array([-1, 1]))
            )
    return np.concatenate(ranges)


def _bounds(leaf: Any) -> list[Array] | None:
    """One number for a bound that all values share: NumPy is slow to broadcast short rows."""
    if not isinstance(leaf, spaces.Box):
        return None
    return [x.flat[0] if len(np.unique(x)) == 1 else x for x in (leaf.low, leaf.high)]


def _clip(bounds: list[Array] | None, actions: Array) -> Array:
    return np.minimum(np.maximum(actions, bounds[0]), bounds[1]) if bounds else actions
