"""Sums the numbers under `info_keys` as steps are taken, for the metrics `info/...`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flame_rl.spaces import Array
from flame_rl.spaces.infos import InfoColumns

_LONGEST_ARRAY = 16
_STEPS_AT_ONCE = 256


class _Metric(NamedTuple):
    name: str
    key: str
    place: int | None
    """In the key's flattened array, or None for a key of one number."""


class InfoTotals:
    """A step whose `info` lacks a number, or has a NaN for it, does not count.

    Steps are summed many at a time, since NumPy's calls cost far more than their arithmetic.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self._totals: dict[str, Array] = {}
        self._columns: list[str] = []
        self._metrics: list[_Metric] = []
        """Those of infos that have these columns."""
        self._keys_read: list[str] = []
        self._steps: list[tuple[Array, Array, Array]] = []
        """Yet to be summed: values [metrics, rows], and the rows that count and that end."""

    @property
    def totals(self) -> dict[str, Array]:
        """For each metric, a sum and the count of the values in it."""
        self._sum_steps()
        return self._totals

    def add(self, infos: dict[str, Array], counted: Array, ended: Array) -> None:
        """Takes the infos of one step, which rows are steps of an episode, and which end one.

        It keeps those two masks, which must not be changed afterwards.
        """
        if list(infos) != self._columns:
            self._sum_steps()
            self._columns, self._metrics = list(infos), list(self._metrics_in(infos))
            self._keys_read = [metric.key for metric in self._metrics]
        if self._metrics:
            self._steps.append((self._values_in(infos, len(counted)), counted, ended))
        if len(self._steps) == _STEPS_AT_ONCE:
            self._sum_steps()

    def _values_in(self, infos: dict[str, Array], rows: int) -> Array:
        """A copy, [metrics, rows], with NaN for a number that an info lacks."""
        if isinstance(infos, InfoColumns) and infos.block and infos.block[0] == self._keys_read:
            return infos.block[1].copy()
        columns = [
            infos[key] if place is None else infos[key].reshape(rows, -1)[:, place]
            for _, key, place in self._metrics
        ]
        values = np.array(columns, np.float64)
        for key, given in getattr(infos, "rows", {}).items():
            is_missing = np.ones(rows, bool)
            is_missing[given] = False
            values[np.ix_([each == key for each in self._keys_read], is_missing)] = np.nan
        return values

    def _sum_steps(self) -> None:
        if not self._steps:
            return
        values, counted, ended = (
            np.concatenate(parts, axis=-1) for parts in zip(*self._steps, strict=True)
        )
        self._steps.clear()
        known = counted & ~np.isnan(values)
        for kind, rows in (("mean", known), ("final", known & ended)):
            totals = np.stack([values.sum(axis=1, where=rows), rows.sum(axis=1)], axis=1)
            for metric, total in zip(self._metrics, totals, strict=True):
                name = f"info/{metric.name}_{kind}"
                self._totals[name] = self._totals.get(name, 0) + total

    def _metrics_in(self, infos: dict[str, Array]) -> Iterator[_Metric]:
        """A key's own number, those nested in it, or those of its array."""
        for key in self.keys:
            nested = [_Metric(name, name, None) for name in infos if name.startswith(f"{key}/")]
            yield from nested
            if nested or key not in infos or not infos[key].size:
                continue
            size = infos[key][0].size
            if size == 1:
                yield _Metric(key, key, None if infos[key].ndim == 1 else 0)
            elif size <= _LONGEST_ARRAY:
                yield from (_Metric(f"{key}/{place}", key, place) for place in range(size))
