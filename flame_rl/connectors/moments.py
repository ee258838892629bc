"""Running mean and variance."""

import numpy as np

from flame_rl.envs.trees import Array


def merge(count: float, mean: Array, variance: Array, values: Array) -> tuple[Array, Array]:
    """The moments of `count` earlier samples [...] together with `values` [n, ...]."""
    share = len(values) / (count + len(values))
    gap = values.mean(axis=0, dtype=np.float64) - mean
    pooled = (1 - share) * variance + share * values.var(axis=0, dtype=np.float64)
    return np.asarray(mean + share * gap), np.asarray(pooled + share * (1 - share) * gap**2)
