"""What a run takes from a stored policy or another run, and what keeps it from doing so."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from flame_rl.algorithms.settings import LearningOptions
from flame_rl.envs.info import EnvInfo
from flame_rl.errors import InputError
from flame_rl.nn.normalizers import RewardNormalizer, ValueNormalizer
from flame_rl.policy.spec import NetworkSpec, PolicySpec
from flame_rl.spaces import mismatch
from flame_rl.storage import policies
from flame_rl.training.attributes import from_state

log = logging.getLogger("flame")


def check_fits(described: dict[str, Any], spec: PolicySpec, source: Path, *, bounds: bool) -> None:
    """Refuses a stored policy whose weights are not for this one."""
    if problem := mismatch(policies.spaces_of(described), spec, bounds=bounds):
        raise InputError(f"{source} is for another env: {problem}. Use one with its spaces.")
    policies.check_connectors(described, spec.pipelines, source)
    theirs, ours = NetworkSpec(**described["network"]), spec.network
    if {theirs.head, ours.head} == {"stochastic", "squashed"}:
        kinds = ("sac", "ppo") if theirs.head == "squashed" else ("ppo", "sac")
        raise InputError(
            f"{source} has the actor of {kinds[0]}, and this run's head is that of {kinds[1]}. "
            f"Start from a run of this algorithm, or of bc or iql with actor={kinds[1]}."
        )
    if theirs.head != ours.head and theirs.kind == ours.kind:
        raise InputError(
            f"The network of {source} has head={theirs.head!r}, and this algorithm's has "
            f"{ours.head!r}. Start from a run of this algorithm, or leave init out."
        )
    layers = () if theirs.kind == "own" else ("hidden", "activation")
    for name in ("kind", "memory", "memory_size", "standardizes_pixels", "image_features", *layers):
        if getattr(theirs, name) != getattr(ours, name):
            raise InputError(
                f"The network of {source} has {name}={getattr(theirs, name)!r}, and this run's "
                f"has {getattr(ours, name)!r}. Use the same network and settings."
            )
    if theirs.outputs != ours.outputs:
        raise InputError(f"The network of {source} has other outputs. Use the same dueling.")


def check_units(
    described: dict[str, Any],
    spec: PolicySpec,
    env: EnvInfo,
    options: LearningOptions,
    source: Path,
) -> None:
    """Refuses a stored policy whose inputs or outputs would mean something else in this run."""
    theirs, ours = policies.action_ranges(described), spec.action_ranges()
    is_rescaled = theirs is not None and ours is not None and not np.array_equal(theirs, ours)
    if is_rescaled and options.action_range is None:
        raise InputError(
            f"The actions of {source} have other bounds than this run's. Set action_range=[] to "
            "stretch them to these, or give action_range the [low, high] that each had."
        )
    if described["keeps_normalizers"] and env.has_normalizer(is_removed=True):
        raise InputError(
            f"{source} may have learned from the observations of a normalizing wrapper, which this "
            "run takes off. If it did, set keep_normalizers=true. If not, remove the wrapper."
        )


def take_networks(
    algorithm: Any, actor: nn.Module, saved: dict[str, Any], device: torch.device, source: Path
) -> None:
    """Loads an algorithm's networks and parameters from the attributes of the same names."""

    def take(ours: Any, theirs: Any, name: str) -> bool:
        """Whether any of it was taken."""
        if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
            ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
        if isinstance(ours, dict) and isinstance(theirs, dict):
            taken = [take(ours[key], theirs[key], name) for key in ours if key in theirs]
            return any(taken)
        is_learned = isinstance(ours, torch.Tensor) and ours.requires_grad
        if ours is actor or not (is_learned or isinstance(ours, nn.Module)):
            return False
        present = ours if is_learned else ours.state_dict()
        if _shapes(present) != _shapes(from_state(None, theirs, device)):
            log.warning("The %s of %s has another shape, so it starts afresh.", name, source)
            return False
        from_state(ours, theirs, device)
        return True

    attributes = vars(algorithm)
    taken = [take(ours, saved[name], name) for name, ours in attributes.items() if name in saved]
    # A critic's outputs mean nothing without their scale.
    for name, ours in attributes.items() if any(taken) else ():
        theirs: Any = saved[name] if isinstance(saved.get(name), dict) else None
        if isinstance(ours, RewardNormalizer) or (isinstance(ours, ValueNormalizer) and theirs):
            ours._inherit(theirs)


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _shapes(part) for key, part in state.items()}
    return getattr(state, "shape", None)
