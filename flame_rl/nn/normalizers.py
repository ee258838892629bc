"""The scales of a critic's targets, which keep the unit of the rewards from mattering."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flame_rl.nn.collectives import gather
from flame_rl.spaces import Array

_FAR = 8.0
"""Two scales that differ by more than this factor are not of one unit."""


class ValueNormalizer:
    """The root mean square of all returns so far. A critic learns returns divided by it.

    Update it with `experience.returns`. Returns that bootstrap from the critic would grow with
    the scale that they raise.
    """

    def __init__(self) -> None:
        self._count, self._mean_square, self._is_inherited = 0, 0.0, False
        self._latest = 0.0
        """The size of the latest returns that were not all 0."""

    @property
    def value(self) -> float:
        return math.sqrt(self._mean_square) or 1.0

    def update(self, returns: Array) -> None:
        parts = gather("its returns", (len(returns), float((returns * returns).mean())))
        count = sum(size for size, _ in parts)
        mean_square = sum(size / count * each for size, each in parts)
        if self._is_inherited and mean_square:
            self._is_inherited = False
            if _is_far(math.sqrt(mean_square), self.value, self._latest or self.value):
                self._count, self._mean_square = 0, 0.0
        self._latest = math.sqrt(mean_square) or self._latest
        self._count += count
        self._mean_square += (mean_square - self._mean_square) * count / self._count

    def state_dict(self) -> dict[str, Any]:
        state = {"count": self._count, "mean_square": self._mean_square, "latest": self._latest}
        return state | ({"is_inherited": True} if self._is_inherited else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._mean_square = state["count"], state["mean_square"]
        self._is_inherited, self._latest = "is_inherited" in state, state.get("latest", 0.0)

    def _inherit(self, state: dict[str, Any]) -> None:
        """With another run's critic. It starts afresh if the returns prove to have another unit."""
        self.load_state_dict(state | {"is_inherited": True})


class RewardNormalizer:
    """The unit in which replayed returns are given: the root mean square of the nonzero rewards.

    It is measured when learning starts. Values that rest on each other need a steady unit, so it
    then changes only when the rewards have far outgrown it.

    Attributes:
        value: The unit. A learned value times this is in the env's units.
    """

    def __init__(self, scale_values: Callable[[float], Any] | None, is_on: bool) -> None:
        self._scale_values, self._is_on = scale_values, is_on
        self.value, self._is_settled = 1.0, False
        self._count, self._sum_of_squares, self._latest = 0, 0.0, 0.0
        """Of the nonzero rewards: all of them, and the size of the latest."""
        self._inherited: list[float] = []
        """Those two sizes in the run that the critics came from. They are 0 if it kept none."""

    def state_dict(self) -> dict[str, Any]:
        sums = {"count": self._count, "sum_of_squares": self._sum_of_squares}
        unit = {"value": self.value, "is_settled": self._is_settled}
        return sums | unit | {"latest": self._latest, "inherited": self._inherited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._sum_of_squares = state["count"], state["sum_of_squares"]
        self.value, self._is_settled = state["value"], state["is_settled"]
        self._latest, self._inherited = state["latest"], state["inherited"]

    def _observe(self, rewards: Array) -> None:
        if self._is_on and (count := int(np.count_nonzero(rewards))):
            squares = float(np.square(rewards, dtype=np.float64).sum())
            self._count, self._sum_of_squares = self._count + count, self._sum_of_squares + squares
            self._latest = math.sqrt(squares / count)

    def _settle(self) -> float:
        """The unit for the returns that are learned from next."""
        size = _root_mean_square(self._sum_of_squares, self._count)
        if size and not self._is_settled:
            self._is_settled = True
            if not self._inherited:
                self.value = size
            elif not all(self._inherited):
                self._change_to(size)  # Those critics had learned in the env's own units.
            elif _is_far(size, *self._inherited):
                self.value *= size / self._inherited[1]
        if size > _FAR * self.value:
            self._change_to(size)
        return self.value

    def _inherit(self, state: dict[str, Any] | None) -> None:
        """With another run's critics, which without a state had no normalizer.

        Rewards of a size that that run never came near are taken for its own in another unit.
        """
        state = state or {"value": 1.0, "count": 0, "sum_of_squares": 0.0, "latest": 0.0}
        overall = _root_mean_square(state["sum_of_squares"], state["count"])
        self.value, self._inherited = state["value"], [overall, state["latest"]]
        if not self._is_on:
            self._change_to(1.0)

    def _change_to(self, unit: float) -> None:
        if self._scale_values:
            self._scale_values(self.value / unit)
        self.value = unit


def _root_mean_square(sum_of_squares: float, count: int) -> float:
    return math.sqrt(sum_of_squares / max(count, 1))


def _is_far(size: float, *known: float) -> bool:
    """A policy that has learned may earn far more or less than its run did on the whole."""
    return not min(known) / _FAR <= size <= max(known) * _FAR
