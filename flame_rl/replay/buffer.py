"""Replay: uniform or prioritized (Schaul et al., 2016), by step or by sequence.

A step is a sequence of length 1, so both are drawn by the same code. Sequences start at an
episode's first step and at every `length`-th, from a phase of its own. So steps have about the same
chance, and no step is one that gradients never cross.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flame_rl.envs.trees import Array
from flame_rl.episodes.batch import Batch
from flame_rl.episodes.recorder import Table
from flame_rl.replay.priorities import SumTree
from flame_rl.replay.ring import Ring

_LEAST_PRIORITY = 1e-4
_SHARE_OF_LARGEST = 0.9
"""A sequence's priority mixes its largest error and its mean (Kapturowski et al., 2019)."""


@dataclass(frozen=True)
class Sample:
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


class Replay:
    """
    Args:
        lookback: How many earlier steps connectors read. A step that has lost them is not drawn.
        length: Steps in a sequence.
        exponent: Chances go as this power of the errors. 0 is uniform.
    """

    def __init__(
        self, capacity: int, example: Table, lookback: int = 0, length: int = 1, exponent: float = 0
    ) -> None:
        self.ring = Ring(capacity, example)
        self._lookback, self._length, self._exponent = lookback, length, exponent
        self._priorities = SumTree(capacity)
        self._highest = 1.0

    @property
    def is_empty(self) -> bool:
        return not self._priorities.total

    def add(self, batch: Batch) -> None:
        if not batch.steps:
            return
        if not batch.lengths.all():
            batch = batch.select(np.flatnonzero(batch.lengths))
        rows, seeds, bereft = self.ring.add(batch, self._lookback)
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
    ) -> Sample:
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
        chances = self._priorities.leaves[firsts]
        weights = (chances.min() / chances) ** importance
        return Sample(window, is_step[:length], spans, returns, discounts, weights)  # type: ignore[arg-type]

    def burn_in(self, sample: Sample, steps: int) -> tuple[Array, Array]:
        """The rows [steps + 1, count] that lead up to each sequence and start it, and how many
        [count] of those before the start are real. The first real one is repeated before them."""
        lengths = self._readable(sample.window[0], steps)
        back = np.minimum(np.arange(steps, -1, -1)[:, None], lengths)
        return np.take_along_axis(self.ring.walk_back(sample.window[0], steps), back, 0), lengths

    def reprioritize(self, sample: Sample, errors: Array) -> None:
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
