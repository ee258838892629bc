"""What an observation connector reads: a batch of moments, each with its own past."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from flame_rl.connectors.base import ObservationConnector
from flame_rl.envs import trees
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.batch import Batch
from flame_rl.errors import ContractError


class Source(Protocol):
    """Raw experience: a policy's recent history while it acts, or a table when it learns."""

    @property
    def elapsed(self) -> Array: ...

    def read(self, column: str, back: int) -> Tree:
        """A column `back` steps ago, or at the episode's start if that is later."""


class Rows:
    """Some rows of a batch, as a Source."""

    def __init__(self, batch: Batch, rows: Array) -> None:
        self._table, self._rows = batch.table, rows
        self.elapsed = batch.elapsed[rows]

    def read(self, column: str, back: int) -> Tree:
        rows = self._rows - np.minimum(self.elapsed, back) if back else self._rows
        if column == "rewards":  # As the policy saw them, whatever was done to them since.
            return self._table["extras"]["env_reward"][rows]
        return trees.take(self._table[column], rows)


class Copies:
    """A Source whose reader cannot spoil the record by writing to what it reads."""

    def __init__(self, source: Source) -> None:
        self._source, self.elapsed = source, source.elapsed

    def read(self, column: str, back: int) -> Tree:
        return trees.copy(self._source.read(column, back))


class Steps:
    """Each method gives a row for each moment, and none reads across an episode's start."""

    __slots__ = ("_before", "_reach", "_shift", "_source")

    def __init__(
        self, source: Source, before: Sequence[ObservationConnector], reach: int, shift: int = 0
    ) -> None:
        self._source, self._before, self._reach, self._shift = source, before, reach, shift

    def __len__(self) -> int:
        return len(self._source.elapsed)

    @property
    def elapsed(self) -> Array:
        """How many steps each episode has taken."""
        return np.asarray(np.maximum(self._source.elapsed - self._shift, 0))

    def observations(self, back: int = 0) -> Tree:
        """What the connectors before this one give. Before the start, the first observation."""
        shift = self._shifted(back, 0) if back else self._shift
        if not self._before:
            return self._source.read("observations", shift)
        last = self._before[-1]
        return last(Steps(self._source, self._before[:-1], last.lookback, shift))

    def infos(self, back: int = 0) -> dict[str, Array]:
        """The kept info keys that came with the observations."""
        return self._source.read("infos", self._shifted(back, 0))  # type: ignore[no-any-return]

    def actions(self, back: int = 1) -> Tree:
        """An earlier action, as the env got it. Before the start, zeros."""
        return self._earlier("actions", back)

    def rewards(self, back: int = 1) -> Array:
        """An earlier reward, as the env gave it. Before the start, 0."""
        return self._earlier("rewards", back)  # type: ignore[no-any-return]

    def _earlier(self, column: str, back: int) -> Tree:
        values = self._source.read(column, self._shifted(back, 1))
        return trees.where(self.elapsed >= back, values, trees.zeros_like(values, len(self)))

    def _shifted(self, back: int, least: int) -> int:
        if not least <= back <= self._reach:
            raise ContractError(
                f"A connector with lookback = {self._reach} read {back} step(s) back. Read at "
                f"least {least} back, and set its `lookback` to the furthest that it reads."
            )
        return self._shift + back
