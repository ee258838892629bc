"""Any action space, as a network sees it: continuous values, then groups of choices."""

from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.envs.spaces import Space, as_tree, categories, has_bounds
from flame_rl.envs.trees import Array, Tree, leaves, tree_map


class ActionLayout:
    """A sample is float32 [continuous + groups]: the values as drawn, then each group's index."""

    def __init__(self, space: Space) -> None:
        self._tree = as_tree(space)
        boxes = [leaf for leaf in leaves(self._tree) if isinstance(leaf, spaces.Box)]
        others = [leaf for leaf in leaves(self._tree) if not isinstance(leaf, spaces.Box)]
        self.continuous = sum(int(np.prod(leaf.shape)) for leaf in boxes)
        self.counts = np.array([n for leaf in others for n in categories(leaf)[1]], np.int64)
        """How many choices each group has."""
        self.choices = int(self.counts.sum())
        self.bounded = np.concatenate([np.ones(0, bool), *(has_bounds(x).ravel() for x in boxes)])
        """Which continuous values have both bounds."""
        within = np.arange(self.counts.max(initial=1))
        self.real = within < self.counts[:, None]
        """[groups, widest]: which places hold a choice, when groups are padded to one width."""
        self.places = ((np.cumsum(self.counts) - self.counts)[:, None] + within) * self.real
        """[groups, widest]: where each of those is among all choices."""
        at = {True: 0, False: self.continuous}

        def plan(leaf: Any) -> list[Any]:
            is_box, size = isinstance(leaf, spaces.Box), int(np.prod(leaf.shape))
            at[is_box] += size
            first = None if is_box else categories(leaf)[0]
            return [slice(at[is_box] - size, at[is_box]), leaf.shape, first]

        self._plans = tree_map(plan, self._tree)

    def decode(self, samples: Array) -> Tree:
        """Samples as a batch shaped like the space, with every Box still float32."""

        def leaf(plan: list[Any]) -> Array:
            columns, shape, first = plan
            values: Array = samples[:, columns]
            if first is not None:
                values = values.astype(np.int64) + first
            return values.reshape(len(samples), *shape)

        return tree_map(leaf, self._plans)

    def cast(self, actions: Tree) -> Tree:
        """A batch in the space's own dtypes."""
        return tree_map(_cast, self._tree, actions)


def _cast(leaf: Any, values: Array) -> Array:
    if values.dtype.kind == "f" and leaf.dtype.kind != "f":
        values = np.rint(values)
    return values.astype(leaf.dtype, copy=False)
