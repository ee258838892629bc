"""Metrics from the numbers that an env puts in `info`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from flame_rl.envs.trees import Array
from flame_rl.rollout.orders import Result


def info_metrics(results: Sequence[Result], keys: Sequence[str]) -> dict[str, float]:
    """Each key's mean over the steps, and over the last steps of the episodes that ended."""
    batches = [b for r in results for b in (r.batch, *r.batches.values()) if b is not None]
    found: dict[str, list[Array]] = defaultdict(list)
    for key in keys:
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
