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

    def as_given(self, position: int) -> Tree:
        """One value, lookback included. This works even where the values do not stack."""
        if position < self._size:
            return trees.take(self._settled, position)
        return self.pending[position - self._size]

    def part(self, start: int, stop: int) -> "Track":
        return Track(trees.copy(trees.take(self.array(), slice(start, stop))), stop - start)

    def get(self, index: Index, lookback: int, back: bool, fill: Any) -> Tree:
        values = self.array()
        if index is None:
            return trees.take(values, slice(lookback, None))
        if fill is None and isinstance(index, slice):
            span = self._span(index, lookback, back)
            # As a list clips them, but a negative end lies before the start.
            start, stop = (at if at >= 0 else -len(self) - 1 for at in (span.start, span.stop))
            return trees.copy(trees.take(values, slice(start, stop, span.step)))
        positions = self._positions(index, lookback, back)
        inside = (positions >= 0) & (positions < len(self))
        if inside.all():
            return trees.take(values, positions)
        if fill is None:
            raise self._out_of_range(index, lookback)

        def filled(leaf: Array) -> Array:
            with np.errstate(invalid="ignore"):
                fits = leaf.dtype.kind == "f" or (np.asarray(fill).astype(leaf.dtype) == fill).all()
            dtype = leaf.dtype if fits else np.result_type(leaf, np.asarray(fill).dtype)
            result = np.full(positions.shape + leaf.shape[1:], fill, dtype)
            result[inside] = leaf[positions[inside]]
            return result[()]

        return trees.tree_map(filled, values)

    def set(self, new: Tree, index: Index, lookback: int, back: bool) -> None:
        index = slice(None) if index is None else index
        if isinstance(index, slice) and len(self._span(index, lookback, back)) > len(self):
            raise self._out_of_range(index, lookback)
        positions = self._positions(index, lookback, back)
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

    def _span(self, index: slice, lookback: int, back: bool) -> range:
        def place(at: Any, otherwise: int) -> int:
            if at is None:
                return otherwise
            return operator.index(at) + (lookback if at >= 0 or back else len(self))

        step = 1 if index.step is None else operator.index(index.step)
        start, stop = (lookback, len(self)) if step > 0 else (len(self) - 1, lookback - 1)
        return range(place(index.start, start), place(index.stop, stop), step)

    def _positions(self, index: Index, lookback: int, back: bool) -> Array:
        if isinstance(index, slice):
            span = self._span(index, lookback, back)
            return np.arange(span.start, span.stop, span.step)
        indices = np.asarray(index)
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"Index with an integer, a list of them or a slice, not {index!r}.")
        indices = indices.astype(np.int64)
        return np.asarray(indices + np.where((indices >= 0) | back, lookback, len(self)))

    def _out_of_range(self, index: Index, lookback: int) -> IndexError:
        return IndexError(
            f"{index} is out of range for {len(self) - lookback} values after a lookback of "
            f"{lookback}."
        )
