"""Replay storage: uniform or prioritized (Schaul et al., 2016), by step or by sequence."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flame_rl.data.batch import Batch, Table
from flame_rl.data.sum_tree import SumTree
from flame_rl.errors import InputError
from flame_rl.spaces import Array, Tree, trees
from flame_sdk.internal import usable_memory

_LINKS = {"following": np.int64, "preceding": np.int64, "elapsed": np.int64, "terminal": bool}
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
    goals: Array | None = None
    """[count], with hindsight: as a ReplayStepReader takes them."""


def phase(seeds: Array, length: int) -> Array:
    """A hash of each seed, since a run's seeds are all even and evenly spaced."""
    return np.asarray(seeds % 2**31 * 2654435761 % 2**32 * length >> 32)


class ReplayStorage:
    """A ring of the latest steps, from which sequences are drawn with their n-step returns.

    Its preallocated columns have a row for each observation. Episodes arrive in interleaved
    pieces, so each row links to the rows before and after it in its episode, or to itself where
    there is none. The oldest rows are overwritten first, which takes an episode away from its
    start: a link forwards always holds, and one backwards may not.

    A step is a sequence of length 1. Sequences start at an episode's first step and at every
    `length`-th, from a phase of its own. So steps are about equally likely, and none is a step that
    gradients never cross.

    Args:
        example: One row of the columns to keep. Every kept info key is added to them. Those
            that are tensors stay on their device.
        lookback: How many earlier steps connectors read. A step that has lost them is not drawn.
        length: Steps in a sequence.
        exponent: Probabilities go as this power of the errors. 0 is uniform.
        pinned: Episodes for the rows after `capacity`, which are never overwritten, nor saved.
            They are drawn uniformly, and apart from the others.

    Attributes:
        pinned_starts: The rows at which the pinned episodes' sequences start.
    """

    def __init__(
        self,
        capacity: int,
        example: Table,
        lookback: int = 0,
        length: int = 1,
        exponent: float = 0,
        pinned: Batch | None = None,
    ) -> None:
        links = {name: np.zeros(1, dtype) for name, dtype in _LINKS.items()}
        check_room(capacity, (example, links))
        self.capacity, self._example = capacity, example
        self.lookback, self.length, self.exponent = lookback, length, exponent
        self.rows = capacity + (len(pinned.elapsed) if pinned else 0)
        self.table = trees.tree_map(
            lambda x: _allocate(x, self.rows), example | links | {"infos": {}}
        )
        if pinned:
            self._pin(pinned)
        self._priorities, self._highest, self._written = SumTree(capacity), 1.0, 0
        self._open: dict[int, int] = {}
        """For the seed of each unfinished episode, when its last row was written."""
        self._keeps_lookback = True
        """Whether a piece that joins no other, as after a lost life, is stored with the steps
        that connectors read before it. A run that began without that goes on without."""

    def __len__(self) -> int:
        return min(self._written, self.capacity)

    @property
    def is_empty(self) -> bool:
        return not self._priorities.total

    def add(self, batch: Batch) -> tuple[Array, Array]:
        """Returns the rows written, and their episodes' seeds."""
        if not batch.steps:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        rows, seeds, places, orphans = self._write(batch.nonempty())
        elapsed = self.table["elapsed"][rows]
        in_phase = (elapsed == 0) | (elapsed % self.length == phase(seeds, self.length))
        if self._keeps_lookback:
            in_phase = (in_phase | (places == 0)) & (places >= 0)
        starts = (self.table["following"][rows] != rows) & in_phase
        self._priorities.set(rows, starts * self._highest)
        if self.lookback:
            touched = np.concatenate([rows, orphans])
            self._priorities.set(touched[self._readable(touched, 0) < 0], 0.0)
        return rows, seeds

    def sample(
        self,
        count: int,
        n: int,
        gamma: float,
        importance: float,
        rng: np.random.Generator,
        times: int = 1,
        pinned: int = 0,
    ) -> ReplaySample:
        """With `n`-step returns. `importance` is the exponent of the weights, from 0 to 1.

        Args:
            times: Joins that many samples of `count`, which costs little more than one.
            pinned: How many of each `count` are from the pinned episodes. They come last.
        """
        firsts = np.array([self._draw(count - pinned, rng) for _ in range(times)])
        probs = self._priorities.leaves[firsts]
        weights = (probs.min() / probs) ** importance
        if pinned:  # With the others' mean weight, so that their share of the loss is fixed too.
            firsts = np.hstack([firsts, rng.choice(self.pinned_starts, (times, pinned))])
            weights = np.hstack([weights, np.full((times, pinned), weights.mean())])
        return self.sample_at(firsts.reshape(-1), n, gamma, weights.reshape(-1))

    def sample_at(self, firsts: Array, n: int, gamma: float, weights: Array) -> ReplaySample:
        """The sequences that start at these rows."""
        table, length = self.table, self.length
        window = self.walk(firsts, length + n - 1)
        is_step = window[1:] != window[:-1]
        rewards = table["rewards"][window[:-1]] * is_step
        returns = sum(gamma**k * rewards[k : k + length] for k in range(n))
        spans = sum(is_step[k : k + length] for k in range(n))
        discounts = gamma**spans * ~table["terminal"][window[n:]]
        return ReplaySample(window, is_step[:length], spans, returns, discounts, weights)  # type: ignore[arg-type]

    def burn_in(self, sample: ReplaySample, steps: int) -> tuple[Array, Array]:
        """The rows [steps + 1, count] that lead up to each sequence and start it, and how many
        [count] of those before the start are real. The first real one is repeated before them."""
        lengths = self._readable(sample.window[0], steps)
        back = np.minimum(np.arange(steps, -1, -1)[:, None], lengths)
        return np.take_along_axis(self.walk_back(sample.window[0], steps), back, 0), lengths

    def update_priorities(self, sample: ReplaySample, errors: Array) -> None:
        """`errors` has one for each real step."""
        sizes = np.zeros(sample.real.shape)
        sizes[sample.real] = abs(errors)
        means = sizes.sum(axis=0) / sample.real.sum(axis=0)
        mixed = _SHARE_OF_LARGEST * sizes.max(axis=0) + (1 - _SHARE_OF_LARGEST) * means
        if np.isfinite(mixed).all():  # Else the weights are lost too, which the trainer reports.
            is_in_ring = sample.window[0] < self.capacity
            priorities = (mixed[is_in_ring] + _LEAST_PRIORITY) ** self.exponent
            self._priorities.set(sample.window[0, is_in_ring], priorities)
            self._highest = max(self._highest, float(priorities.max()))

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
            "priorities": self._priorities.leaves[: len(self)],
            "highest": self._highest,
            "keeps_lookback": self._keeps_lookback,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._written, self._open = state["written"], dict(state["open"].tolist())
        table = dict(state["table"])
        self._put_infos(slice(len(self)), table.pop("infos"))
        trees.put({name: self.table[name] for name in table}, slice(len(self)), table)
        self._priorities.set(np.arange(len(self)), state["priorities"])
        self._highest, self._keeps_lookback = state["highest"], state.get("keeps_lookback", False)

    def _write(self, batch: Batch) -> tuple[Array, Array, Array, Array]:
        """Returns the rows written, their episodes' seeds, their places, and the rows whose
        lookback has been overwritten. In a piece that joins no other, the first step has place 0
        and its lookback less. Every other row has more."""
        # A piece that continues from another starts in the row of that one's final observation.
        joints = np.array(list(map(self._joint, batch.seeds.tolist(), batch.starts.tolist())))
        is_apart = joints < 0
        most = self.lookback if self._keeps_lookback else 0
        lookbacks = np.where(is_apart, np.minimum(batch.lookbacks, most), 0)
        sizes = lookbacks + batch.lengths + 1
        source = trees.ranges(batch.final_rows + 1 - sizes, sizes)
        places = trees.ranges(np.where(is_apart, -lookbacks, 1), sizes)
        lasts = np.cumsum(sizes) - 1
        firsts = lasts + 1 - sizes
        is_new = np.ones(len(source), bool)
        is_new[firsts] = is_apart
        times = self._written - 1 + np.cumsum(is_new)
        times[~is_new] = joints[~is_apart]
        rows = times % self.capacity

        following, preceding = np.roll(rows, -1), np.roll(rows, 1)
        following[lasts] = rows[lasts]
        earlier = self.table["preceding"][rows[firsts]]
        preceding[firsts] = np.where(is_apart, rows[firsts], earlier)
        terminal = np.zeros(len(rows), bool)
        terminal[lasts] = batch.terminated

        self._written += int(is_new.sum())
        kept = times >= self._written - self.capacity
        orphans = self.walk(rows[kept & is_new], self.lookback)[1:].reshape(-1)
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
        return rows, np.repeat(batch.seeds, sizes)[kept], places[kept], orphans

    def _draw(self, count: int, rng: np.random.Generator) -> Array:
        share = self._priorities.total / len(self)
        if not self.exponent and share > 0.1:  # Priorities are 0 or 1, and the tree is slower.
            rows = rng.integers(len(self), size=int((count + 16) * 1.25 / share))
            if len(rows := rows[self._priorities.leaves[rows] > 0]) >= count:
                return rows[:count]
        return self._priorities.draw(count, rng)

    def _readable(self, rows: Array, most: int) -> Array:
        """How many steps before each row connectors can still work on. Negative: not even it."""
        past = self.walk_back(rows, most + self.lookback)
        left = (past[1:] != past[:-1]).sum(axis=0)
        is_whole = left == self.table["elapsed"][rows]
        return np.minimum(np.where(is_whole, left, left - self.lookback), most)  # type: ignore[no-any-return]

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
        elapsed = batch.elapsed[batch.step_rows]
        phases = np.repeat(phase(np.arange(len(batch)), self.length), batch.lengths)
        is_start = (elapsed == 0) | (elapsed % self.length == phases)
        self.pinned_starts = self.capacity + batch.step_rows[is_start]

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


class ReplayStepReader:
    """Some rows of a ReplayStorage, as a StepReader for connectors.

    Args:
        goals: For each, the row whose achieved goal stands in for its desired goal, or -1.
    """

    def __init__(
        self, storage: ReplayStorage, rows: Array, lookback: int, goals: Array | None = None
    ) -> None:
        self._table, self._rows, self._goals = (
            storage.table,
            storage.walk_back(rows, lookback),
            goals,
        )
        self.elapsed = storage.table["elapsed"][rows]

    def read(self, column: str, back: int) -> Tree:
        values = self._table["extras"]["env_reward"] if column == "rewards" else self._table[column]
        found = trees.take_rows(values, self._rows[back])
        if self._goals is not None and column == "observations":
            relabelled = self._goals >= 0
            goals = trees.take(values["achieved_goal"], self._goals[relabelled])
            trees.put(found["desired_goal"], relabelled, goals)
        return found

    def extra(self, name: str) -> Tree:
        return trees.take_rows(self._table["extras"][name], self._rows[0])


def _allocate(example: Any, rows: int) -> Any:
    """Neither kind takes the host's memory until it is written."""
    shape = rows, *example.shape[1:]
    is_array = isinstance(example, np.ndarray)
    return np.zeros(shape, example.dtype) if is_array else example.new_empty(shape)


def check_room(capacity: int, columns: Tree) -> None:
    row = trees.row_bytes(columns) + np.float64().itemsize  # With its priority.
    if 2 * row * capacity > (room := usable_memory()):
        raise InputError(
            f"A replay capacity of {capacity:,} steps needs {row * capacity / 1e9:,.1f} GB, at "
            f"{row:,} bytes a step, and as much again while a checkpoint is read or written. This "
            f"machine has {room / 1e9:,.1f} GB. Lower capacity to under {room // (2 * row):,}, or "
            "have the env give smaller observations."
        )
