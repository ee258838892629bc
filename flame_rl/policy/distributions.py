"""Action distributions in NumPy: how a network's outputs become actions and their log_probs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flame_rl.spaces import ActionLayout, Array
from flame_rl.spaces.checks import InvalidValue

Weights = dict[str, Array]
Rng = np.random.Generator | None
"""None asks for the deterministic action."""
Distribution = Callable[[ActionLayout, Weights, Array, Array | None, Rng], tuple[Array, Array]]
"""Takes outputs [n, outputs] and masks [n, choices]. Gives samples and log-probabilities [n]."""

WARMING_UP = "warming_up"
"""A key of the weights of a policy that is to act uniformly for now."""
NOISE_REPEAT = "noise_repeat"
"""A key of the weights of a policy that is exploring: the most steps that it holds its noise."""
FOR_INIT = "for_init."
"""The start of the keys of a converted policy's weights that only `init=` reads: its critics."""
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = (-10.0, 2.0)
"""Of a standard deviation that a network gives."""


def with_prefix(weights: Weights, prefix: str) -> Weights:
    return {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}


def repeat_probs(most: int) -> Array:
    """That noise is held for 1 to `most` steps: a zeta distribution, as in Dabney et al. (2021)."""
    weights = np.arange(1.0, most + 1) ** -2
    return weights / weights.sum()  # type: ignore[no-any-return]


class RepeatedNoise:
    """Stands in for a generator, and gives each draw of Gaussian noise for some steps in a row."""

    def __init__(self, rng: np.random.Generator, most: int) -> None:
        self._rng, self._probs = rng, repeat_probs(most)
        self._noise, self._steps_left = np.zeros(0), 0

    def standard_normal(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if not self._steps_left or self._noise.shape != shape:
            self._noise = self._rng.standard_normal(shape, dtype)
            self._steps_left = 1 + self._rng.choice(len(self._probs), p=self._probs)
        self._steps_left -= 1
        return self._noise


def stochastic(
    layout: ActionLayout, weights: Weights, outputs: Array, masks: Array | None, rng: Rng
) -> tuple[Array, Array]:
    """Gaussians about the first outputs, with a learned `log_std`, and categoricals of the rest."""
    if not layout.continuous:
        return choose(layout, outputs, masks, rng)
    means, log_std = outputs[:, : layout.continuous], weights["log_std"]
    noise = rng.standard_normal(means.shape, np.float32) if rng else np.zeros_like(means)
    values = means + noise * np.exp(log_std)
    constant = log_std.sum() + np.float32(layout.continuous * LOG_SQRT_2PI)
    log_probs = -0.5 * np.einsum("ij,ij->i", noise, noise) - constant
    return _with_choices(layout, values, log_probs, outputs[:, layout.continuous :], masks, rng)


def uniform(
    layout: ActionLayout, weights: Weights, outputs: Array, masks: Array | None, rng: Rng
) -> tuple[Array, Array]:
    """Ignores the outputs: values from -1 to 1, and any allowed choice."""
    shape = (len(outputs), layout.continuous)
    values = (rng.uniform(-1, 1, shape) if rng else np.zeros(shape)).astype(np.float32)
    log_probs = np.full(len(outputs), -layout.continuous * math.log(2), np.float32)
    logits = np.zeros((len(outputs), layout.choices), np.float32)
    return _with_choices(layout, values, log_probs, logits, masks, rng)


def squashed(
    layout: ActionLayout, weights: Weights, outputs: Array, masks: Array | None, rng: Rng
) -> tuple[Array, Array]:
    """Gaussians from means and then log_stds, through tanh where a value has both bounds."""
    means, log_std = outputs[:, : layout.continuous], outputs[:, layout.continuous :]
    log_std = log_std.clip(*LOG_STD_RANGE)
    noise = rng.standard_normal(means.shape, np.float32) if rng else np.zeros_like(means)
    values = means + noise * np.exp(log_std)
    log_jacobians = 2 * (math.log(2) - np.logaddexp(values, -values)) * layout.bounded
    log_probs = -(0.5 * noise * noise + log_std + LOG_SQRT_2PI + log_jacobians).sum(axis=1)
    return np.where(layout.bounded, np.tanh(values), values), log_probs


def greedy(
    layout: ActionLayout, weights: Weights, outputs: Array, masks: Array | None, rng: Rng
) -> tuple[Array, Array]:
    """Epsilon-greedy: the allowed choice with the highest output, or at times any allowed one."""
    scores = by_group(layout, outputs[:, : layout.choices], masks)[:, 0]
    best, allowed = scores.argmax(axis=1), scores > -np.inf
    chosen, epsilon = best, float(weights["epsilon"]) if rng else 0.0
    if rng:
        at_random = np.where(allowed, rng.random(scores.shape), -1).argmax(axis=1)
        chosen = np.where(rng.random(len(best)) < epsilon, at_random, best)
    probs = epsilon / allowed.sum(axis=1) + (1 - epsilon) * (chosen == best)
    return chosen[:, None].astype(np.float32), np.log(probs).astype(np.float32)


def deterministic(
    layout: ActionLayout, weights: Weights, outputs: Array, masks: Array | None, rng: Rng
) -> tuple[Array, Array]:
    """The outputs, through tanh where a value has both bounds, plus clipped Gaussian noise."""
    means, std = np.where(layout.bounded, np.tanh(outputs), outputs), weights["noise_std"]
    if not (rng and std):
        return means, np.zeros(len(means), np.float32)
    noise = rng.standard_normal(means.shape, np.float32)
    values, log_probs = means + std * noise, -(0.5 * noise * noise + np.log(std) + LOG_SQRT_2PI)
    return np.where(layout.bounded, values.clip(-1, 1), values), log_probs.sum(axis=1)


def argmax(
    layout: ActionLayout, weights: Weights, outputs: Array, masks: Array | None, rng: Rng
) -> tuple[Array, Array]:
    """Draws nothing: the first outputs as they are, and the highest of each group of the rest."""
    values, certain = outputs[:, : layout.continuous], np.zeros(len(outputs), np.float32)
    logits = outputs[:, layout.continuous :]
    return _with_choices(layout, values, certain, logits, masks, None)[0], certain


DISTRIBUTIONS: dict[str, Distribution] = {
    each.__name__: each for each in (stochastic, uniform, squashed, greedy, deterministic)
} | {"likeliest": argmax}
"""By the names under which stored policies have them, as `NetworkSpec.head`."""


def choice_probs(
    head: Distribution, layout: ActionLayout, weights: Weights, outputs: Array, masks: Array | None
) -> Array:
    """[n, choices]: the probability with which `head` draws each choice of each group."""
    logits = outputs[:, layout.continuous :][:, : layout.choices]
    logits = np.zeros((len(outputs), layout.choices), np.float32) if head is uniform else logits
    scores = by_group(layout, logits, masks)
    if head in (greedy, argmax):
        epsilon, allowed = float(weights.get("epsilon", 0)), scores > -np.inf
        is_best = np.arange(scores.shape[2]) == scores.argmax(axis=2, keepdims=True)
        probs = epsilon * allowed / allowed.sum(axis=2, keepdims=True) + (1 - epsilon) * is_best
    else:
        probs = np.exp(scores - scores.max(axis=2, keepdims=True))
        probs /= probs.sum(axis=2, keepdims=True)
    return probs[:, layout.real].astype(np.float32)  # type: ignore[no-any-return]


def choose(
    layout: ActionLayout, logits: Array, masks: Array | None, rng: Rng
) -> tuple[Array, Array]:
    """One index from each group's softmax [n, groups], and their joint log-probability [n]."""
    # With choices on the first axis, NumPy reduces whole rows at a time, which is far quicker.
    grouped = by_group(layout, logits, masks).reshape(-1, layout.real.shape[1]).T.copy()
    grouped -= grouped.max(axis=0)
    cumulative = np.exp(grouped).cumsum(axis=0)
    if rng:
        chosen = (cumulative <= rng.random(grouped.shape[1]) * cumulative[-1]).sum(axis=0)
    else:
        chosen = grouped.argmax(axis=0)
    log_probs = grouped[chosen, np.arange(len(chosen))] - np.log(cumulative[-1])
    if len(layout.counts) > 1:
        log_probs = log_probs.reshape(len(logits), -1).sum(axis=1)
    return chosen.astype(np.float32).reshape(len(logits), -1), log_probs


def by_group(layout: ActionLayout, scores: Array, masks: Array | None) -> Array:
    """Scores [n, choices] as [n, groups, widest], with -inf where there is no allowed choice."""
    if masks is not None:
        scores = np.where(masks, scores, -np.inf)
    if len(layout.counts) == 1:
        grouped = scores[:, None]
    else:
        grouped = np.where(layout.real, scores[:, layout.places], -np.inf)
    if masks is not None and (stuck := np.isneginf(grouped.max(axis=2).min(axis=1))).any():
        raise InvalidValue(
            "the action mask is missing, or allows no action. Allow at least one at every step "
            "but an episode's last",
            int(stuck.argmax()),
        )
    return grouped


def _with_choices(
    layout: ActionLayout,
    values: Array,
    log_probs: Array,
    logits: Array,
    masks: Array | None,
    rng: Rng,
) -> tuple[Array, Array]:
    if not layout.choices:
        return values, log_probs
    chosen, more = choose(layout, logits, masks, rng)
    return np.hstack([values, chosen]), log_probs + more
