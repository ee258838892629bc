"""The table that replay keeps: the latest steps of many episodes, linked row to row."""

from typing import Any

import numpy as np

from flame_rl.data.batch import Batch, Table, ranges
from flame_rl.errors import InputError
from flame_rl.spaces import Array, Tree, trees
from flame_sdk.internal import usable_memory

_LINKS = {"following": np.int64, "preceding": np.int64, "elapsed": np.int64, "terminal": bool}


class RingBuffer:
    """The latest steps of many episodes, in preallocated columns with a row for each observation.

    Episodes arrive in interleaved pieces, so each row links to the rows before and after it in its
    episode, or to itself where there is none. The oldest rows are overwritten first, which takes an
    episode away from its start: a link forwards always holds, and one backwards may not.

    Args:
        example: One row of the columns to keep. Every kept info key is added to them.
        pinned: Episodes for the rows after `capacity`, which are never overwritten, nor saved.
    """

    def __init__(self, capacity: int, example: Table, pinned: Batch | None = None) -> None:
        links = {name: np.zeros(1, dtype) for name, dtype in _LINKS.items()}
        check_room(capacity, (example, links))
        self.capacity, self._example = capacity, example
        self.rows = capacity + (len(pinned.elapsed) if pinned else 0)
        self.table = trees.zeros_like(example | links, self.rows) | {"infos": {}}
        if pinned:
            self._pin(pinned)
        self._written = 0
        self._open: dict[int, int] = {}
        """For the seed of each unfinished episode, when its last row was written."""

    def __len__(self) -> int:
        return min(self._written, self.capacity)

    def add(self, batch: Batch, reach: int) -> tuple[Array, Array, Array]:
        """Returns the rows written, their episodes' seeds, and the rows within `reach` steps after
        an overwritten one."""
        sizes = batch.lengths + 1
        source, firsts = ranges(batch.final_rows - batch.lengths, sizes), np.cumsum(sizes) - sizes
        lasts = firsts + batch.lengths
        # A piece that continues from another starts in the row of that one's final observation.
        joints = np.array(list(map(self._joint, batch.seeds.tolist(), batch.starts.tolist())))
        is_new = np.ones(len(source), bool)
        is_new[firsts] = joints < 0
        times = self._written - 1 + np.cumsum(is_new)
        times[~is_new] = joints[joints >= 0]
        rows = times % self.capacity

        following, preceding = np.roll(rows, -1), np.roll(rows, 1)
        following[lasts] = rows[lasts]
        earlier = self.table["preceding"][rows[firsts]]
        preceding[firsts] = np.where(joints < 0, rows[firsts], earlier)
        terminal = np.zeros(len(rows), bool)
        terminal[lasts] = batch.terminated

        self._written += int(is_new.sum())
        kept = times >= self._written - self.capacity
        bereft = self.walk(rows[kept & is_new], reach)[1:].reshape(-1)
        rows, source = rows[kept], source[kept]
        values = trees.tree_map(lambda _, column: column[source], self._example, batch.table)
        values |= {"following": following[kept], "preceding": preceding[kept]}
        values |= {"elapsed": batch.elapsed[source], "terminal": terminal[kept]}
        trees.put({name: self.table[name] for name in values}, rows, values)
        self._put_infos(rows, trees.take(batch.table["infos"], source))

        cut = ~(batch.terminated | batch.truncated)
        self._open.update(zip(batch.seeds[cut].tolist(), times[lasts][cut].tolist(), strict=True))
        while self._open and not self._holds(self._open[seed := next(iter(self._open))]):
            del self._open[seed]
        return rows, np.repeat(batch.seeds, sizes)[kept], bereft

    def walk(self, rows: Array, steps: int) -> Array:
        """[steps + 1, n]: these rows and those after them. An episode's last row is repeated."""
        window, following = [rows], self.table["following"]
        for _ in range(steps):
            window.append(following[window[-1]])
        return np.array(window)

    def walk_back(self, rows: Array, steps: int) -> Array:
        """[steps + 1, n]: these rows and those before them. The earliest one left is repeated."""
        window = [rows]
        for _ in range(steps):
            earlier = self.table["preceding"][window[-1]]
            is_linked = self.table["following"][earlier] == window[-1]
            window.append(np.where(is_linked, earlier, window[-1]))
        return np.array(window)

    def state_dict(self) -> dict[str, Any]:
        return {
            "table": trees.take(self.table, slice(len(self))),
            "written": self._written,
            "open": np.array(list(self._open.items()), np.int64),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._written, self._open = state["written"], dict(state["open"].tolist())
        table = dict(state["table"])
        self._put_infos(slice(len(self)), table.pop("infos"))
        trees.put({name: self.table[name] for name in table}, slice(len(self)), table)

    def _pin(self, batch: Batch) -> None:
        rows = np.arange(self.capacity, self.rows)
        following, preceding, terminal = rows + 1, rows - 1, np.zeros(len(rows), bool)
        following[batch.final_rows] -= 1
        preceding[np.append(0, batch.final_rows[:-1] + 1)] += 1
        terminal[batch.final_rows] = batch.terminated
        values = trees.tree_map(lambda _, column: column, self._example, batch.table)
        values |= {"following": following, "preceding": preceding}
        values |= {"elapsed": batch.elapsed, "terminal": terminal}
        trees.put({name: self.table[name] for name in values}, slice(self.capacity, None), values)
        self._put_infos(rows, batch.table["infos"])

    def _holds(self, time: int) -> bool:
        return time >= max(0, self._written - self.capacity)

    def _joint(self, seed: int, start: int) -> int:
        """When the row was written that a piece continues from, or -1."""
        time = self._open.pop(seed, -1)
        meets = start and self._holds(time) and self.table["elapsed"][time % self.capacity] == start
        return time if meets else -1

    def _put_infos(self, rows: Array | slice, infos: dict[str, Array]) -> None:
        if infos.keys() - self.table["infos"].keys():
            check_room(self.capacity, (self.table, infos))
        trees.put_infos(self.table["infos"], self.rows, rows, infos)


class RingStepReader:
    """Some rows of a ring, as a StepReader for connectors.

    Args:
        goals: For each, the row whose achieved goal stands in for its desired goal, or -1.
    """

    def __init__(
        self, ring: RingBuffer, rows: Array, lookback: int, goals: Array | None = None
    ) -> None:
        self._table, self._rows, self._goals = ring.table, ring.walk_back(rows, lookback), goals
        self.elapsed = ring.table["elapsed"][rows]

    def read(self, column: str, back: int) -> Tree:
        values = self._table["extras"]["env_reward"] if column == "rewards" else self._table[column]
        found = trees.tree_map(lambda leaf: leaf.take(self._rows[back], axis=0), values)
        if self._goals is not None and column == "observations":
            relabelled = self._goals >= 0
            goals = trees.take(values["achieved_goal"], self._goals[relabelled])
            trees.put(found["desired_goal"], relabelled, goals)
        return found


def check_room(capacity: int, columns: Tree) -> None:
    row = trees.row_bytes(columns) + np.float64().itemsize  # With its priority.
    if 2 * row * capacity > (room := usable_memory()):
        raise InputError(
            f"A replay capacity of {capacity:,} steps needs {row * capacity / 1e9:,.1f} GB, at "
            f"{row:,} bytes a step, and as much again while a checkpoint is read or written. This "
            f"machine has {room / 1e9:,.1f} GB. Lower capacity to under {room // (2 * row):,}, or "
            "have the env give smaller observations."
        )
