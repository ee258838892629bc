"""Running mean and variance."""

import numpy as np

from flame_rl.envs.trees import Array

Moments = tuple[int, Array, Array]
"""A count of samples, and their mean and variance."""


def measure(values: Array) -> Moments:
    return len(values), values.mean(axis=0, dtype=np.float64), values.var(axis=0, dtype=np.float64)


def merge(earlier: Moments, later: Moments) -> Moments:
    (count, mean, variance), (more, new_mean, new_variance) = earlier, later
    share, gap = more / (count + more), new_mean - mean
    pooled = (1 - share) * variance + share * new_variance + share * (1 - share) * gap**2
    return count + more, np.asarray(mean + share * gap), np.asarray(pooled)
