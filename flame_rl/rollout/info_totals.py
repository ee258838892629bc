"""Sums the numbers under `info_keys` as steps are taken, for the metrics `info/...`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flame_rl.spaces import Array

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
        if not self._metrics:
            return
        columns = [
            infos[key] if place is None else infos[key].reshape(len(counted), -1)[:, place]
            for _, key, place in self._metrics
        ]
        values = np.array(columns, np.float64)
        if given := getattr(infos, "rows", None):
            for row, metric in zip(values, self._metrics, strict=True):
                if metric.key in given:
                    is_missing = np.ones(len(row), bool)
                    is_missing[given[metric.key]] = False
                    row[is_missing] = np.nan
        self._steps.append((values, counted, ended))
        if len(self._steps) == _STEPS_AT_ONCE:
            self._sum_steps()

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
