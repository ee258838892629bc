"""Statistics for the scores of a few seeds, after Agarwal et al. (2021)."""

import math

import numpy as np
from scipy import stats

from flame_rl.spaces import Array

LEVEL = 0.05
_DRAWS = 20_000


def trimmed_mean(scores: Array, share: float) -> tuple[float, float | None, float | None]:
    """The mean without that share of the scores at each end, and its 95% interval.

    With a share of 0 it is Student's t interval, and otherwise that of Yuen (1974). One score
    gives none.
    """
    ordered, cut = np.sort(scores), int(share * len(scores))
    kept = ordered[cut : len(scores) - cut]
    mean, count = float(kept.mean()), len(kept)
    if count < 2:
        return mean, None, None
    winsorized = ordered.clip(kept[0], kept[-1])
    error = math.sqrt(winsorized.var() * len(scores) / (count * (count - 1)))
    margin = float(stats.t.ppf(1 - LEVEL / 2, count - 1)) * error
    return mean, mean - margin, mean + margin


def probability_of_improvement(ours: Array, theirs: Array) -> float:
    """That a run of ours scores above one of theirs. A tie counts half."""
    return float((np.sign(ours[:, None] - theirs).mean() + 1) / 2)


def p_value(ours: Array, theirs: Array) -> float:
    """Of a difference in means: a two-sided permutation test of Welch's t, exact for few seeds."""
    pooled = np.concatenate([ours, theirs])
    least_variance = 1e-12 * pooled.var() + 1e-300

    def welch(one: Array, other: Array, axis: int) -> Array:
        """Rounded, so that splits which tie are seen to."""
        variance = sum(x.var(axis, ddof=1) / x.shape[axis] for x in (one, other))
        t = abs(one.mean(axis) - other.mean(axis)) / np.sqrt(variance + least_variance)
        return t.astype(np.float32).astype(float)  # type: ignore[no-any-return]

    samples = [np.sort(x) - pooled.mean() for x in (ours, theirs)]
    how = {"n_resamples": _DRAWS, "alternative": "greater", "random_state": 0}
    return float(stats.permutation_test(samples, welch, **how).pvalue)


def has_enough_seeds(ours: int, theirs: int) -> bool:
    """Whether any scores at all could pass that test."""
    return (
        min(ours, theirs) > 1 and (1 + (ours == theirs)) / math.comb(ours + theirs, ours) <= LEVEL
    )
