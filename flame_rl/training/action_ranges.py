"""Chooses the setting `action_range`, so that an action keeps its meaning whatever its unit."""

from typing import Any

import numpy as np

from flame_rl.connectors.actions import natural_ranges
from flame_rl.data.recordings import RecordingChecker
from flame_rl.envs.info import EnvInfo
from flame_rl.errors import InputError
from flame_rl.spaces import ActionLayout, Array, as_tree, leaves
from flame_rl.storage import policies
from flame_rl.storage.data_spec import DataSpec

_STDS = 2
"""How far a range that is fitted to data reaches from their mean."""


def choose(env: EnvInfo, start: dict[str, Any] | None, data: DataSpec | None) -> Array | None:
    """[values, 2], or None for the env's own. `start` describes the policy in `init`."""
    own = natural_ranges(env.action_space)
    if start:
        ranges = _inherited(env, own, start)
    elif data and not ActionLayout(env.action_space).bounded.all():
        ranges = _fitted(env, own, data)
    else:
        return None
    return None if np.array_equal(ranges, own) else ranges


def _inherited(env: EnvInfo, own: Array, start: dict[str, Any]) -> Array:
    theirs = policies.action_ranges(start)
    if theirs is None or theirs.shape != own.shape:  # The learner says how else they differ.
        return own
    is_wider = (own[:, 0] < theirs[:, 0]) | (own[:, 1] > theirs[:, 1])
    was_bounded = ActionLayout(policies.spaces_of(start).action_space).bounded
    is_bounded = ActionLayout(env.action_space).bounded
    has_tanh = start["network"]["head"] in ("squashed", "deterministic")
    has_same_bounds = np.array_equal(natural_ranges(policies.spaces_of(start).action_space), own)
    out_of_reach = (is_wider & is_bounded).any() and not has_same_bounds
    if has_tanh and (out_of_reach or (was_bounded != is_bounded).any()):
        raise InputError(
            f"The policy in init acts through tanh, within {theirs.tolist()!s:.80}, and this env's "
            f"bounds are those of {env.action_space!s:.80}. If only the unit differs, set "
            "action_range=[], which stretches its actions to the new bounds. To keep their values "
            "and reach the rest, collect its episodes on this env, clone them with bc and "
            "actor=sac, and start from that."
        )
    return theirs


def _fitted(env: EnvInfo, own: Array, data: DataSpec) -> Array:
    """A value that lacks a bound takes its range from the recorded actions."""
    checker = RecordingChecker(env.observation_space, env.action_space)
    is_box = [hasattr(leaf, "low") for leaf in leaves(as_tree(env.action_space))]
    episodes = []
    for recording in data.recordings():
        columns = leaves(checker.batch(recording, ()).table["actions"])
        boxes = [x[:-1].reshape(len(x) - 1, -1) for x, b in zip(columns, is_box, strict=True) if b]
        episodes.append(np.hstack(boxes))
    actions = np.concatenate(episodes)
    mean, std = actions.mean(axis=0, dtype=np.float64), actions.std(axis=0, dtype=np.float64)
    radius = np.where(np.ptp(actions, axis=0) > 0, _STDS * std, np.where(mean, abs(mean), 1.0))
    fitted = np.stack([mean - radius, mean + radius], axis=1)
    return np.where(ActionLayout(env.action_space).bounded[:, None], own, fitted)
