"""One field of an episode through time, and how it is indexed."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.trees import Array, Tree

Index = int | np.integer[Any] | Sequence[int] | Array | slice | None


class Track:
    """Values are appended to `pending`, and become arrays when they are first read."""

    __slots__ = ("_settled", "_size", "pending")

    def __init__(self, settled: Tree = None, size: int = 0) -> None:
        self._settled = settled
        self._size = size
        self.pending: list[Tree] = []

    def __len__(self) -> int:
        return self._size + len(self.pending)

    def array(self) -> Tree:
        """All values, lookback included."""
        if pending := self.pending:
            if isinstance(pending[0], dict | tuple):
                new = trees.tree_map(lambda *values: np.array(values), *pending)
            else:
                new = np.array(pending)
            self._settled = trees.concatenate([self._settled, new]) if self._size else new
            self._size += len(pending)
            pending.clear()
        return np.zeros(0) if self._settled is None else self._settled

    def part(self, start: int, stop: int) -> "Track":
        return Track(trees.copy(trees.take(self.array(), slice(start, stop))), stop - start)

    def get(self, index: Index, lookback: int, back: bool, fill: Any) -> Tree:
        values = self.array()
        if index is None:
            return trees.take(values, slice(lookback, None))
        positions = self._positions(index, lookback, back)
        inside = (positions >= 0) & (positions < len(self))
        if fill is None and isinstance(index, slice):
            return trees.take(values, positions[inside])
        if inside.all():
            return trees.take(values, positions)
        if fill is None:
            raise self._out_of_range(index, lookback)

        def filled(leaf: Array) -> Array:
            result = np.full(positions.shape + leaf.shape[1:], fill, np.result_type(leaf, fill))
            result[inside] = leaf[positions[inside]]
            return result[()]

        return trees.tree_map(filled, values)

    def set(self, new: Tree, index: Index, lookback: int, back: bool) -> None:
        positions = self._positions(slice(None) if index is None else index, lookback, back)
        if ((positions < 0) | (positions >= len(self))).any():
            raise self._out_of_range(index, lookback)

        def checked(leaf: Array, value: Any) -> Array:
            array, shape = np.asarray(value), positions.shape + leaf.shape[1:]
            if array.shape != shape and (array.size or positions.size):
                raise ValueError(f"Expected values of shape {shape}, not {array.shape}.")
            if leaf.dtype.kind != "f" and (array.astype(leaf.dtype) != array).any():
                raise ValueError(f"This field is {leaf.dtype}, which cannot hold {value!r:.60}.")
            return array.reshape(shape)

        trees.put(self.array(), positions, trees.tree_map(checked, self.array(), new))

    def _positions(self, index: Index, lookback: int, back: bool) -> Array:
        def place(at: Any) -> Any:
            return at + np.where((at >= 0) | back, lookback, len(self))

        if isinstance(index, slice):
            step = 1 if index.step is None else operator.index(index.step)
            start, stop = (lookback, len(self)) if step > 0 else (len(self) - 1, lookback - 1)
            start = start if index.start is None else place(operator.index(index.start))
            stop = stop if index.stop is None else place(operator.index(index.stop))
            return np.arange(start, stop, step)
        indices = np.asarray(index)
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"Index with an integer, a list of them or a slice, not {index!r}.")
        return np.asarray(place(indices.astype(np.int64)))

    def _out_of_range(self, index: Index, lookback: int) -> IndexError:
        return IndexError(
            f"{index} is out of range for {len(self) - lookback} values after a lookback of "
            f"{lookback}."
        )
