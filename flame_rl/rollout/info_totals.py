"""Sums the numbers under `info_keys` as steps are taken, for the metrics `info/...`."""

from collections.abc import Iterator, Sequence

import numpy as np

from flame_rl.spaces import Array

_LONGEST_ARRAY = 16


class InfoTotals:
    """A step whose `info` lacks a number, or has a NaN for it, does not count.

    Attributes:
        totals: For each metric, a sum and the count of the values in it.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self.totals: dict[str, Array] = {}

    def add(self, infos: dict[str, Array], counted: Array, ended: Array) -> None:
        """Takes the infos of one step, which rows are steps of an episode, and which end one."""
        for name, key, column in self._numbers(infos):
            is_given = np.zeros(len(column), bool)
            is_given[getattr(infos, "rows", {}).get(key, slice(None))] = True
            known = counted & is_given & ~np.isnan(column)
            for kind, rows in (("mean", known), ("final", known & ended)):
                total = self.totals.setdefault(f"info/{name}_{kind}", np.zeros(2))
                total += column[rows].sum(dtype=np.float64), np.count_nonzero(rows)

    def _numbers(self, infos: dict[str, Array]) -> Iterator[tuple[str, str, Array]]:
        """The name, the key and the column of each: a key's own, a nested one, or an array's."""
        for key in self.keys:
            nested = [(k, k, x) for k, x in infos.items() if k.startswith(f"{key}/")]
            yield from nested
            if nested or key not in infos or not infos[key].size:
                continue
            columns = infos[key].reshape(len(infos[key]), -1).T
            if len(columns) == 1:
                yield key, key, columns[0]
            elif len(columns) <= _LONGEST_ARRAY:
                yield from ((f"{key}/{i}", key, column) for i, column in enumerate(columns))
