"""Replay storage: uniform or prioritized (Schaul et al., 2016), by step or by sequence."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flame_rl.data.batch import Batch, Table
from flame_rl.data.ring import RingBuffer
from flame_rl.spaces import Array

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
    """[count], with hindsight: as a RingStepReader takes them."""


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
        pinned: Episodes that stay. They are drawn uniformly, and apart from the others.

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
        self.ring = RingBuffer(capacity, example, pinned)
        self.pinned_starts = np.zeros(0, np.int64)
        if pinned:
            elapsed = pinned.elapsed[pinned.step_rows]
            phases = np.repeat(phase(np.arange(len(pinned)), length), pinned.lengths)
            is_start = (elapsed == 0) | (elapsed % length == phases)
            self.pinned_starts = capacity + pinned.step_rows[is_start]
        self._lookback, self._length, self._exponent = lookback, length, exponent
        self._priorities = SumTree(capacity)
        self._highest = 1.0

    @property
    def is_empty(self) -> bool:
        return not self._priorities.total

    def add(self, batch: Batch) -> tuple[Array, Array]:
        """Returns the rows written, and their episodes' seeds."""
        if not batch.steps:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        rows, seeds, bereft = self.ring.add(batch.nonempty(), self._lookback)
        table = self.ring.table
        elapsed = table["elapsed"][rows]
        in_phase = (elapsed == 0) | (elapsed % self._length == phase(seeds, self._length))
        starts = (table["following"][rows] != rows) & in_phase
        self._priorities.set(rows, starts * self._highest)
        if self._lookback:
            touched = np.concatenate([rows, bereft])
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
        table, length = self.ring.table, self._length
        window = self.ring.walk(firsts, length + n - 1)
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
        return np.take_along_axis(self.ring.walk_back(sample.window[0], steps), back, 0), lengths

    def update_priorities(self, sample: ReplaySample, errors: Array) -> None:
        """`errors` has one for each real step."""
        sizes = np.zeros(sample.real.shape)
        sizes[sample.real] = abs(errors)
        means = sizes.sum(axis=0) / sample.real.sum(axis=0)
        mixed = _SHARE_OF_LARGEST * sizes.max(axis=0) + (1 - _SHARE_OF_LARGEST) * means
        if np.isfinite(mixed).all():  # Else the weights are lost too, which the trainer reports.
            is_in_ring = sample.window[0] < self.ring.capacity
            priorities = (mixed[is_in_ring] + _LEAST_PRIORITY) ** self._exponent
            self._priorities.set(sample.window[0, is_in_ring], priorities)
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
