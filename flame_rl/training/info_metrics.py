"""Metrics from the numbers that an env puts in `info`."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from flame_rl.envs.trees import Array
from flame_rl.rollout.orders import Result

log = logging.getLogger("flame")


class InfoMetrics:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._seen: set[str] | None = None
        """None until steps have come back."""

    def measure(self, results: Sequence[Result]) -> dict[str, float]:
        """Each key's mean over the steps, and over the last steps of the episodes that ended."""
        batches = [batch for result in results for batch in result.all_batches]
        found: dict[str, list[Array]] = defaultdict(list)
        for batch in batches:
            self._seen = {*(self._seen or ()), *batch.table["infos"]}
        for key in self._keys:
            columns = [batch.table["infos"].get(key) for batch in batches]
            if {column.ndim for column in columns if column is not None} != {1}:
                continue
            for batch, given in zip(batches, columns, strict=True):
                column = np.zeros(len(batch.elapsed)) if given is None else given
                ended = batch.final_rows[batch.terminated | batch.truncated]
                found[f"info/{key}_mean"].append(column[batch.step_rows + 1])
                found[f"info/{key}_final"].append(column[ended])
        joined = {name: np.concatenate(parts) for name, parts in found.items()}
        return {name: float(values.mean()) for name, values in joined.items() if len(values)}

    def warn_of_unseen(self) -> None:
        for key in self._keys:
            if self._seen is not None and key not in self._seen:
                log.warning(
                    "No info had the key %r, which info_keys names. Check its spelling.", key
                )
