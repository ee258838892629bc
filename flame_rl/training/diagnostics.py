"""The metrics that say how a policy acts and learns, whatever its algorithm."""

from typing import Any

import torch

from flame_rl.algorithms.experience import Experience
from flame_rl.nn.actors import Actor, DeterministicActor, PolicyNetwork, SquashedActor
from flame_rl.nn.adam import FlatAdam
from flame_rl.policy.distributions import LOG_STD_RANGE
from flame_rl.spaces import ActionLayout

_AT_BOUND = 0.99
_ROWS_SAMPLED = 256


@torch.no_grad()
def action_metrics(
    actor: PolicyNetwork, experience: Experience, layout: ActionLayout
) -> dict[str, float]:
    """Of continuous actions, in the units in which their bounds are -1 and 1."""
    if not layout.continuous:
        return {}
    stds: Any = None
    if isinstance(actor, Actor):
        stds = actor.log_std.exp()
    elif isinstance(actor, DeterministicActor):
        stds = actor.noise_std
    elif isinstance(actor, SquashedActor) and not (actor.memory or actor.own_network):
        inputs = experience.inputs
        if isinstance(inputs, torch.Tensor):  # Images would cost too much.
            log_stds = actor.body(inputs[:_ROWS_SAMPLED])[:, layout.continuous :]
            stds = log_stds.clamp(*LOG_STD_RANGE).exp()
    metrics = {} if stds is None else {"action_std": stds.mean().item()}
    if layout.bounded.any():
        shares = (experience.samples[:, : layout.continuous].abs() >= _AT_BOUND).float().mean(dim=0)
        metrics["actions_at_bounds"] = shares.numpy(force=True)[layout.bounded].mean().item()
    return metrics


def gradient_metrics(algorithm: Any) -> dict[str, float]:
    """Of each FlatAdam that has taken a step, under the start of its attribute's name."""
    metrics = {}
    for name, optimizer in getattr(algorithm, "__dict__", {}).items():
        if isinstance(optimizer, FlatAdam) and (norm := optimizer._gradient_norm()) is not None:
            owner = name.removesuffix("optimizer").rstrip("_")
            metrics[f"{owner}_gradient_norm".lstrip("_")] = norm
    return metrics
