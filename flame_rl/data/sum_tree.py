"""The sum tree from which prioritized replay draws."""

import numpy as np

from flame_rl.spaces import Array

_FAN_OUT = 16
"""A wide tree has few levels, and each level costs a few calls of NumPy."""


class SumTree:
    """Sums are always made afresh from their parts, so they depend on the leaves alone."""

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        while size > 1 or not self._levels:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.leaves = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, rows: Array, priorities: Array | float) -> None:
        self.leaves[rows] = priorities
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            rows = rows // _FAN_OUT
            if len(rows) > len(below):
                rows = np.arange(len(below))
            above.reshape(-1)[rows] = below.take(rows, axis=0).sum(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """A new number picks each branch, so rounding never leads to a row of priority 0."""
        rows = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            sums = level.take(rows, axis=0).cumsum(axis=1)
            rows = rows * _FAN_OUT + (sums > rng.random((count, 1)) * sums[:, -1:]).argmax(axis=1)
        return rows
