"""Gathers steps as they happen, a row for each live episode, and sorts them into a Batch."""

from collections.abc import Sequence

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.batch import Batch

Table = dict[str, Tree]


class Recorder:
    """Keeps what it is given without copying, so the caller must not change it afterwards."""

    def __init__(self) -> None:
        self._seeds: list[int] = []
        self._resumed: list[tuple[Array, Array, Array]] = []
        self._steps: list[tuple[Array, Table]] = []
        self._finals: list[tuple[Array, Table]] = []
        self._endings: list[tuple[Array, Array]] = []

    def open(self, seeds: Sequence[int]) -> Array:
        """Starts a piece for each seed, and returns their numbers."""
        self._seeds.extend(seeds)
        return np.arange(len(self._seeds) - len(seeds), len(self._seeds))

    def resume(self, pieces: Array, starts: Array, lookbacks: Array) -> None:
        """Says that these pieces go on from earlier ones. Their first rows are their lookback."""
        self._resumed.append((pieces, starts, lookbacks))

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
        starts, lookbacks = np.zeros((2, count), np.int64)
        for resumed, start, lookback in self._resumed:
            starts[resumed], lookbacks[resumed] = start, lookback
        terminated, truncated = trees.take(
            trees.concatenate(self._endings), np.argsort(blocks[1][0])
        )
        return Batch(
            trees.tree_map(lambda column: column.take(order, axis=0), table),
            lookbacks,
            np.bincount(pieces, minlength=count) - lookbacks - 1,
            starts,
            np.array(self._seeds, np.int64),
            terminated,
            truncated,
        )


def _join(records: Sequence[tuple[Array, Table]]) -> tuple[Array, Table]:
    pieces, tables = zip(*records, strict=True)
    return np.concatenate(pieces), trees.concatenate(tables, [len(p) for p in pieces])
