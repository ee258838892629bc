"""Replay storage: uniform or prioritized (Schaul et al., 2016), by step or by sequence."""

from dataclasses import dataclass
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

    `example` is one row of the columns to keep. Every kept info key is added to them.
    """

    def __init__(self, capacity: int, example: Table) -> None:
        links = {name: np.zeros(1, dtype) for name, dtype in _LINKS.items()}
        check_room(capacity, (example, links))
        self.capacity, self._example = capacity, example
        self.table = trees.zeros_like(example | links, capacity) | {"infos": {}}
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
        trees.put_infos(self.table["infos"], self.capacity, rows, infos)


class RingStepReader:
    """Some rows of a ring, as a StepReader for connectors."""

    def __init__(self, ring: RingBuffer, rows: Array, lookback: int) -> None:
        self._table, self._rows = ring.table, ring.walk_back(rows, lookback)
        self.elapsed = ring.table["elapsed"][rows]

    def read(self, column: str, back: int) -> Tree:
        values = self._table["extras"]["env_reward"] if column == "rewards" else self._table[column]
        return trees.tree_map(lambda leaf: leaf.take(self._rows[back], axis=0), values)


def check_room(capacity: int, columns: Tree) -> None:
    row = trees.row_bytes(columns) + np.float64().itemsize  # With its priority.
    if 2 * row * capacity > (room := usable_memory()):
        raise InputError(
            f"A replay capacity of {capacity:,} steps needs {row * capacity / 1e9:,.1f} GB, at "
            f"{row:,} bytes a step, and as much again while a checkpoint is read or written. This "
            f"machine has {room / 1e9:,.1f} GB. Lower capacity to under {room // (2 * row):,}, or "
            "have the env give smaller observations."
        )


_LEAST_PRIORITY = 1e-4
_SHARE_OF_LARGEST = 0.9
"""A sequence's priority mixes its largest error and its mean (Kapturowski et al., 2019)."""


@dataclass(frozen=True)
class ReplaySample:
    """`count` sequences. None crosses an episode's end: its last row is repeated as padding."""

    window: Array
    """[length + n, count]: the rows of the steps, and of those that their returns reach."""
    real: Array
    """[length, count]: which steps are not padding."""
    spans: Array
    """[length, count]: how many rewards each return sums."""
    returns: Array
    discounts: Array
    """[length, count]: of the value `spans` steps on. 0 where the episode has terminated."""
    weights: Array
    """[count]: importance weights, the largest of which is 1."""


def phase(seeds: Array, length: int) -> Array:
    """A hash of each seed, since a run's seeds are all even and evenly spaced."""
    return np.asarray(seeds % 2**31 * 2654435761 % 2**32 * length >> 32)


class ReplayStorage:
    """Draws sequences of steps from a RingBuffer, with their n-step returns.

    A step is a sequence of length 1. Sequences start at an episode's first step and at every
    `length`-th, from a phase of its own. So steps are about equally likely, and none is a step that
    gradients never cross.

    Args:
        lookback: How many earlier steps connectors read. A step that has lost them is not drawn.
        length: Steps in a sequence.
        exponent: Probabilities go as this power of the errors. 0 is uniform.
    """

    def __init__(
        self, capacity: int, example: Table, lookback: int = 0, length: int = 1, exponent: float = 0
    ) -> None:
        self.ring = RingBuffer(capacity, example)
        self._lookback, self._length, self._exponent = lookback, length, exponent
        self._priorities = SumTree(capacity)
        self._highest = 1.0

    @property
    def is_empty(self) -> bool:
        return not self._priorities.total

    def add(self, batch: Batch) -> None:
        if not batch.steps:
            return
        rows, seeds, bereft = self.ring.add(batch.nonempty(), self._lookback)
        table = self.ring.table
        elapsed = table["elapsed"][rows]
        in_phase = (elapsed == 0) | (elapsed % self._length == phase(seeds, self._length))
        starts = (table["following"][rows] != rows) & in_phase
        self._priorities.set(rows, starts * self._highest)
        if self._lookback:
            rows = np.concatenate([rows, bereft])
            self._priorities.set(rows[self._readable(rows, 0) < 0], 0.0)

    def sample(
        self,
        count: int,
        n: int,
        gamma: float,
        importance: float,
        rng: np.random.Generator,
        times: int = 1,
    ) -> ReplaySample:
        """With `n`-step returns. `importance` is the exponent of the weights, from 0 to 1.

        `times` joins that many samples of `count`, which costs little more than one.
        """
        table, length = self.ring.table, self._length
        firsts = np.concatenate([self._draw(count, rng) for _ in range(times)])
        window = self.ring.walk(firsts, length + n - 1)
        is_step = window[1:] != window[:-1]
        rewards = table["rewards"][window[:-1]] * is_step
        returns = sum(gamma**k * rewards[k : k + length] for k in range(n))
        spans = sum(is_step[k : k + length] for k in range(n))
        discounts = gamma**spans * ~table["terminal"][window[n:]]
        probs = self._priorities.leaves[firsts]
        weights = (probs.min() / probs) ** importance
        return ReplaySample(window, is_step[:length], spans, returns, discounts, weights)  # type: ignore[arg-type]

    def burn_in(self, sample: ReplaySample, steps: int) -> tuple[Array, Array]:
        """The rows [steps + 1, count] that lead up to each sequence and start it, and how many
        [count] of those before the start are real. The first real one is repeated before them."""
        lengths = self._readable(sample.window[0], steps)
        back = np.minimum(np.arange(steps, -1, -1)[:, None], lengths)
        return np.take_along_axis(self.ring.walk_back(sample.window[0], steps), back, 0), lengths

    def update_priorities(self, sample: ReplaySample, errors: Array) -> None:
        """`errors` has one for each real step."""
        sizes = np.zeros(sample.real.shape)
        sizes[sample.real] = abs(errors)
        means = sizes.sum(axis=0) / sample.real.sum(axis=0)
        mixed = _SHARE_OF_LARGEST * sizes.max(axis=0) + (1 - _SHARE_OF_LARGEST) * means
        if np.isfinite(mixed).all():  # Else the weights are lost too, which the trainer reports.
            priorities = (mixed + _LEAST_PRIORITY) ** self._exponent
            self._priorities.set(sample.window[0], priorities)
            self._highest = max(self._highest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        priorities = self._priorities.leaves[: len(self.ring)]
        return self.ring.state_dict() | {"priorities": priorities, "highest": self._highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ring.load_state_dict(state)
        self._priorities.set(np.arange(len(self.ring)), state["priorities"])
        self._highest = state["highest"]

    def _draw(self, count: int, rng: np.random.Generator) -> Array:
        share = self._priorities.total / len(self.ring)
        if not self._exponent and share > 0.1:  # Priorities are 0 or 1, and the tree is slower.
            rows = rng.integers(len(self.ring), size=int((count + 16) * 1.25 / share))
            if len(rows := rows[self._priorities.leaves[rows] > 0]) >= count:
                return rows[:count]
        return self._priorities.draw(count, rng)

    def _readable(self, rows: Array, most: int) -> Array:
        """How many steps before each row connectors can still work on. Negative: not even it."""
        past = self.ring.walk_back(rows, most + self._lookback)
        left = (past[1:] != past[:-1]).sum(axis=0)
        is_whole = left == self.ring.table["elapsed"][rows]
        return np.minimum(np.where(is_whole, left, left - self._lookback), most)  # type: ignore[no-any-return]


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
