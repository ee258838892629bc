"""Returns, advantages and losses, as pure functions. Shapes are in brackets.

With shards, `standardize`, `approximate_kl` and `explained_variance` are over the steps of all.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flame_rl.nn.collectives import current_shard, pooled_moments, weighted_mean
from flame_rl.spaces import Array

__all__ = [
    "advantage_weights",
    "approximate_kl",
    "categorical_projection",
    "centred_ranks",
    "clipped_surrogate_loss",
    "compress_values",
    "compressed_errors",
    "double_q_values",
    "expand_values",
    "expectile_losses",
    "explained_variance",
    "gae",
    "huber_losses",
    "lag_weights",
    "soft_returns",
    "soft_values",
    "standardize",
]

_LARGEST_LOG_RATIO = 20.0
_LARGEST_WEIGHT = 100.0
_SLOPE = 1e-3


def gae(
    rewards: Array,
    values: Array,
    final_values: Array,
    lengths: Array,
    terminated: Array,
    gamma: float,
    lam: float,
) -> Array:
    """Generalized advantage estimates [steps] (Schulman et al., 2016, equation 16), in O(steps).

    Args:
        rewards: [steps], of pieces of episodes laid end to end.
        values: [steps], of the observations acted on.
        final_values: [pieces], of each piece's final observation.
        lengths: [pieces], each at least 1.
        terminated: [pieces]. These have no future; truncated and cut pieces bootstrap.
    """
    shapes = rewards.shape, values.shape, final_values.shape, terminated.shape
    if shapes != ((lengths.sum(),),) * 2 + (lengths.shape,) * 2 or not lengths.all():
        raise ValueError(f"Shapes {shapes} do not fit pieces of {lengths} steps.")
    lasts = np.cumsum(lengths) - 1
    next_values = np.roll(values, -1).astype(np.float64)
    next_values[lasts] = np.where(terminated, 0.0, final_values)
    decays = np.full(len(rewards), gamma * lam)
    decays[lasts] = 0.0
    errors, total = rewards + gamma * next_values - values, 0.0
    backwards = zip(errors[::-1].tolist(), decays[::-1].tolist(), strict=True)
    return np.array([total := error + decay * total for error, decay in backwards][::-1])


def standardize(values: Array) -> Array:
    """Zero mean and unit standard deviation. Values that do not vary become zeros."""
    if current_shard():
        array = values.numpy(force=True) if isinstance(values, Tensor) else values
        mean, std, largest = pooled_moments(array)
    else:
        mean = values.mean()
        std, largest = (values - mean).std(), abs(values).max()
    resolution = 1e-6 if isinstance(values, Tensor) else 1e-9
    return (values - mean) / std if std > resolution * largest else values - values


def clipped_surrogate_loss(log_ratios: Tensor, advantages: Tensor, clip: Any) -> Tensor:
    """PPO's loss (Schulman et al., 2017, minus equation 7). Both tensors are [n]."""
    ratios = log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """KL(old, new), from log(new / old) [n] of the old policy's actions (Schulman, 2020)."""
    clamped = log_ratios.clamp(max=_LARGEST_LOG_RATIO)
    return weighted_mean((clamped.expm1() - clamped).mean(), log_ratios.numel())


def lag_weights(proximal_log_probs: Tensor, behaviour_log_probs: Tensor) -> Tensor:
    """[n]: importance weights for actions that an older policy drew, clipped at 2.

    With them, PPO clips about the present policy and not the one that acted (Hilton et al., 2021).
    """
    return (proximal_log_probs - behaviour_log_probs).exp().clamp(max=2.0)


def double_q_values(selecting: Tensor, evaluating: Tensor, masks: Tensor | None = None) -> Tensor:
    """[n]: what `evaluating` [n, actions] gives the allowed action that `selecting` rates highest.

    This is the next value of van Hasselt et al. (2016). With one tensor as both, it is DQN's.
    """
    allowed = selecting if masks is None else selecting.where(masks, -torch.inf)
    return evaluating.gather(1, allowed.argmax(dim=1, keepdim=True)).squeeze(1)


def huber_losses(errors: Tensor, threshold: float) -> Tensor:
    """[n]: half of each error's square up to `threshold`, and linear beyond. 0 is no threshold."""
    return functional.huber_loss(errors, torch.zeros_like(errors), "none", threshold or 1e30)


def compress_values(values: Tensor) -> Tensor:
    """Value rescaling (Pohlen et al., 2018): about the signed square root."""
    return values.sign() * ((values.abs() + 1).sqrt() - 1) + _SLOPE * values


def expand_values(values: Tensor) -> Tensor:
    """The inverse of `compress_values`, in a form that loses no digits."""
    shifted = values.abs() + 1 + _SLOPE
    root = 2 * shifted / (1 + (1 + 4 * _SLOPE * shifted).sqrt())
    return values.sign() * (root.square() - 1)


def compressed_errors(predictions: Tensor, targets: Tensor) -> Tensor:
    """[n]: the errors of compressed predictions, from targets that are not compressed.

    Compression is taken as a straight line through each prediction, so the errors average to 0 at
    the targets' true mean. Compressed targets would make a rare large one count for too little.
    """
    values = expand_values(predictions.detach())
    slopes = 0.5 * (values.abs() + 1).rsqrt() + _SLOPE
    return predictions - predictions.detach() + slopes * (values - targets)


def soft_values(q_values: Tensor, probs: Tensor, log_probs: Tensor, temperature: Tensor) -> Tensor:
    """Soft state values [n] (Haarnoja et al., 2018, equation 3), by the lower of two critics.

    `q_values` is [2, n, k], for k actions with `probs` and `log_probs` [n, k].
    """
    return (probs * (q_values.amin(dim=0) - temperature * log_probs)).sum(dim=1)


def soft_returns(
    returns: Tensor, entropies: Tensor, discounts: Tensor, temperature: Tensor
) -> Tensor:
    """n-step returns [n] with the entropy bonus of each state that they pass through.

    That is equation 2 of Haarnoja et al. (2018), unrolled. `entropies` and `discounts` are
    [n, steps between].
    """
    return returns + temperature * (discounts * entropies).sum(dim=1)


def categorical_projection(probs: Tensor, atoms: Tensor, support: Tensor) -> Tensor:
    """[n, k]: distributions over `atoms` [n, k], moved onto an evenly spaced `support` [k].

    Each atom's probability goes to its two neighbours (Bellemare et al., 2017, equation 7).
    """
    spacing = support[1] - support[0]
    distances = (atoms.clamp(support[0], support[-1])[:, :, None] - support).abs_()
    shares = distances.div_(-spacing).add_(1).clamp_(min=0)
    with torch.autocast(probs.device.type, enabled=False):
        return torch.bmm(probs[:, None], shares)[:, 0]


def explained_variance(values: Array, targets: Array) -> float:
    """The share of the targets' variance that a critic's values predict. 0 if they have none."""
    spread, residual = (_variance(x) for x in (targets, targets - values))
    return 1 - residual / spread if spread else 0.0


def _variance(values: Array) -> float:
    if current_shard():
        array = values.numpy(force=True) if isinstance(values, Tensor) else values
        return float(pooled_moments(array)[1]) ** 2
    return float(((values - values.mean()) ** 2).mean())


def expectile_losses(errors: Tensor, expectile: float) -> Tensor:
    """[n]: squared errors, weighted by `expectile` where positive, and by 1 less it elsewhere.

    The prediction with their least mean is that expectile of its targets (Kostrikov et al., 2022).
    """
    return torch.where(errors > 0, expectile, 1 - expectile) * errors.square()


def advantage_weights(advantages: Tensor, beta: float) -> Tensor:
    """[n]: exp(beta * A), at most 100, with each A in units of the advantages' root mean square."""
    scale = advantages.square().mean().sqrt().clamp(min=1e-12)
    return (beta * advantages / scale).exp().clamp(max=_LARGEST_WEIGHT)


def centred_ranks(fitness: Array) -> Array:
    """Ranks from -0.5 to 0.5, in the same shape. Equals share a rank, so they pull nowhere."""
    ordered = np.sort(fitness, axis=None)
    first, after = (ordered.searchsorted(fitness, side) for side in ("left", "right"))
    return np.asarray((first + after - 1) / (2 * (len(ordered) - 1)) - 0.5)
