"""Statistics for the scores of a few seeds, after Agarwal et al. (2021)."""

import itertools
import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from flame_rl.spaces import Array

LEVEL = 0.05
_DRAWS = 20_000


def mean(scores: Array) -> Array:
    return scores.mean(axis=-1)  # type: ignore[no-any-return]


def interquartile_mean(scores: Array) -> Array:
    """Along the last axis, without its lowest and its highest quarter, rounded down."""
    cut = (count := scores.shape[-1]) // 4
    return mean(np.sort(scores, axis=-1)[..., cut : count - cut])


def bootstrap_interval(scores: Array, statistic: Callable[[Array], Array]) -> tuple[float, float]:
    """A 95% interval, from two or more scores."""
    resamples = np.random.default_rng(0).choice(np.sort(scores), (_DRAWS, len(scores)))
    tail = expanded_tail(len(scores))
    low, high = np.quantile(statistic(resamples), [tail, 1 - tail])
    return float(low), float(high)


def expanded_tail(count: int) -> float:
    """Plain percentiles are too near each other for few scores. Hesterberg (2015) moves them out to
    where Student's t would be."""
    angles = np.linspace(0, np.pi / 2, 20_001)  # t = sqrt(count - 1) tan(angle)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (count - 2)
    angle = np.interp(1 - LEVEL, density.cumsum() / density.sum(), angles[1:])
    return NormalDist().cdf(-math.sqrt(count) * math.tan(angle))


def probability_of_improvement(ours: Array, theirs: Array) -> float:
    """That a run of ours scores above one of theirs. A tie counts half."""
    return float((np.sign(ours[:, None] - theirs).mean() + 1) / 2)


def p_value(ours: Array, theirs: Array) -> float:
    """Of a difference in means: a two-sided permutation test of Welch's t, exact for few seeds."""
    count, pooled = len(ours), np.concatenate([np.sort(ours), np.sort(theirs)])
    if math.comb(len(pooled), count) <= _DRAWS:
        chosen = np.array(list(itertools.combinations(range(len(pooled)), count)))
    else:
        chosen = np.random.default_rng(0).random((_DRAWS, len(pooled))).argsort()[:, :count]
        chosen[0] = np.arange(count)
    np.put_along_axis(is_ours := np.zeros((len(chosen), len(pooled)), bool), chosen, True, axis=1)
    everything = np.broadcast_to(pooled - pooled.mean(), is_ours.shape)
    one, other = (everything[x].reshape(len(chosen), -1) for x in (is_ours, ~is_ours))
    variance = sum(x.var(axis=1, ddof=1) / x.shape[1] for x in (one, other))
    t = abs(mean(one) - mean(other)) / np.sqrt(variance + 1e-12 * pooled.var() + 1e-300)
    return float((t >= t[0] * (1 - 1e-9)).mean())  # The first split is the real one.


def has_enough_seeds(ours: int, theirs: int) -> bool:
    """Whether any scores at all could pass that test."""
    return (
        min(ours, theirs) > 1 and (1 + (ours == theirs)) / math.comb(ours + theirs, ours) <= LEVEL
    )
