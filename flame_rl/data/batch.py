"""Many episodes as one table of columns, and how one is built a step at a time."""

import bisect
import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from flame_rl.data.episode import Episode
from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.trees import ranges


@dataclass(eq=False, repr=False)
class Batch(Sequence[Episode]):
    """A sequence of Episodes, each a view that writes to the table.

    A piece has a row for each step of its lookback, a row for each of its own steps, and a last
    row for its final observation, whose action, reward and extras are zeros.
    """

    table: dict[str, Tree]
    """The columns "observations", "actions" and "rewards", and dicts of "extras" and "infos"."""
    lookbacks: Array
    lengths: Array
    starts: Array
    seeds: Array
    terminated: Array
    truncated: Array

    @functools.cached_property
    def final_rows(self) -> Array:
        return np.asarray(np.cumsum(self.lookbacks + self.lengths + 1) - 1)

    @functools.cached_property
    def step_rows(self) -> Array:
        """The rows of the pieces' own steps, in order."""
        return ranges(self.final_rows - self.lengths, self.lengths)

    @functools.cached_property
    def elapsed(self) -> Array:
        """For each row, how many steps of its episode came before it."""
        return ranges(self.starts - self.lookbacks, self.lookbacks + self.lengths + 1)

    @property
    def steps(self) -> int:
        return int(self.lengths.sum())

    def returns(self) -> Array:
        """The sum of each piece's own rewards."""
        return trees.sums(self.table["rewards"][self.step_rows], self.lengths)

    def to_batch(self) -> "Batch":
        return self

    def select(self, pieces: Array) -> "Batch":
        sizes = (self.lookbacks + self.lengths + 1)[pieces]
        table = trees.take(self.table, ranges(self.final_rows[pieces] + 1 - sizes, sizes))
        return Batch(**trees.take(self._pieces(), pieces), table=table)

    def nonempty(self) -> "Batch":
        """Without the pieces of no steps, as an env leaves that fails at its first."""
        return self if self.lengths.all() else self.select(np.flatnonzero(self.lengths))

    def without_last_step(self, chosen: Array) -> "Batch":
        """With the chosen pieces a step shorter. Their endings stay as they are."""
        table = trees.tree_map(lambda x: np.delete(x, self.final_rows[chosen], 0), self.table)
        batch = Batch(**self._pieces() | {"lengths": self.lengths - chosen}, table=table)
        batch._clear_finals()
        return batch

    def terminate_at(self, rows: Array) -> None:
        """In place, makes these rows final observations. What follows one becomes a new piece,
        with all that came before as its lookback."""
        if not len(rows):
            return
        ends = np.union1d(rows, self.final_rows)
        old = np.searchsorted(self.final_rows, ends)
        firsts = (self.final_rows - self.lengths)[old]
        begins = np.maximum(firsts, np.append(0, ends[:-1]))
        lookbacks, is_ours = self.lookbacks[old] + begins - firsts, np.isin(ends, rows)
        table = trees.take(self.table, ranges(begins - lookbacks, ends - begins + lookbacks + 1))
        endings = self.terminated[old] | is_ours, self.truncated[old] & ~is_ours
        split = Batch(
            table, lookbacks, ends - begins, self.elapsed[begins], self.seeds[old], *endings
        )
        split._clear_finals()
        self.__dict__ = vars(split)

    def _clear_finals(self) -> None:
        table = self.table
        for column in trees.leaves((table["actions"], table["rewards"], table["extras"])):
            column[self.final_rows] = 0

    def copy(self) -> "Batch":
        return Batch(**trees.copy(self.to_data()))

    def to_data(self) -> dict[str, Tree]:
        """The keyword arguments that build this batch."""
        return {"table": self.table, **self._pieces()}

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        sizes = [len(batch.table["rewards"]) for batch in batches]
        table = trees.concatenate([batch.table for batch in batches], sizes)
        return cls(**trees.concatenate([batch._pieces() for batch in batches]), table=table)

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(len(self)))]
        i = operator.index(index)
        last, lookback = int(self.final_rows[i]), int(self.lookbacks[i])
        episode = Episode._of(self.table, last - int(self.lengths[i]) - lookback, last, lookback)
        episode.seed, episode.start = int(self.seeds[i]), int(self.starts[i])
        episode.terminated, episode.truncated = bool(self.terminated[i]), bool(self.truncated[i])
        return episode

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} episodes or pieces, {self.steps} steps>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, tuple(self.to_data().values())

    def _pieces(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Batch)[1:]}


class Episodes(Sequence[Episode]):
    """The episodes of several batches, whose spaces may differ, one batch after another."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._starts = [0, *itertools.accumulate(map(len, batches))]
        self._batches = batches

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        position = range(len(self))[operator.index(index)]
        part = bisect.bisect_right(self._starts, position) - 1
        return self._batch(part)[position - self._starts[part]]

    def _batch(self, part: int) -> Batch:
        return self._batches[part]


Table = dict[str, Tree]


class BatchBuilder:
    """Keeps what it is given without copying, so the caller must not change it afterwards."""

    def __init__(self) -> None:
        self._seeds: list[int] = []
        self._steps: list[tuple[Array, Table]] = []
        self._finals: list[tuple[Array, Table]] = []
        self._endings: list[tuple[Array, Array]] = []

    def open(self, seeds: Sequence[int]) -> Array:
        """Starts a piece for each seed, and returns their numbers."""
        self._seeds.extend(seeds)
        return np.arange(len(self._seeds) - len(seeds), len(self._seeds))

    def add(self, pieces: Array, step: Table) -> None:
        self._steps.append((pieces, step))

    def close(
        self,
        pieces: Array,
        observations: Tree,
        infos: dict[str, Array],
        terminated: Array,
        truncated: Array,
    ) -> None:
        self._finals.append((pieces, {"observations": observations, "infos": infos}))
        self._endings.append((terminated, truncated))

    def finish(self) -> Batch:
        """The pieces in the order of their opening. All must have been closed."""
        count = len(self._seeds)
        blocks = [_join(self._steps), _join(self._finals)]
        pieces, table = _join(blocks)
        # NumPy sorts 16-bit integers in linear time.
        order = np.argsort(pieces.astype(np.min_scalar_type(count)), kind="stable")
        endings = trees.take(trees.concatenate(self._endings), np.argsort(blocks[1][0]))
        table = trees.tree_map(lambda column: column.take(order, axis=0), table)
        lengths = np.bincount(pieces, minlength=count) - 1
        lookbacks, starts = np.zeros((2, count), np.int64)
        return Batch(table, lookbacks, lengths, starts, np.array(self._seeds, np.int64), *endings)


def _join(records: Sequence[tuple[Array, Table]]) -> tuple[Array, Table]:
    pieces, tables = zip(*records, strict=True)
    return np.concatenate(pieces), trees.concatenate(tables, [len(p) for p in pieces])
