"""Wrappers that normalize by running statistics, which each env would keep for itself.

No policy could be saved with those, so a run takes such a wrapper off and does its work.
"""

import contextlib
from typing import Any, NamedTuple

import gymnasium

from flame_rl.envs.wrappers import layers_of

_OBSERVATIONS, _REWARDS = "obs_rms", "return_rms"
"""The attributes that hold the statistics, in Gymnasium's wrappers and those modelled on them."""
_REMOVED = "_flame_removed_normalizers"
_INDIFFERENT = {
    *("ClipAction", "RescaleAction", "TransformAction", "TimeLimit", "OrderEnforcing"),
    *("PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "HumanRendering"),
    *("RenderCollection", "NormalizeObservation", "NormalizeReward"),
}
"""Gymnasium's wrappers that do the same, whatever the scale of observations and rewards."""


class Normalizer(NamedTuple):
    """A wrapper with running statistics."""

    name: str
    is_of_observations: bool
    is_removed: bool


def without_normalizers(env: Any) -> Any:
    """Takes off those of Gymnasium's whose scale no wrapper around them can depend on."""
    removed: list[Normalizer] = []
    outer: list[Any] = []
    for layer in layers_of(env):
        kind = _statistics_in(layer)
        if kind and _is_gymnasiums(layer) and all(_is_indifferent(x, kind) for x in outer):
            removed.append(Normalizer(type(layer).__name__, kind == _OBSERVATIONS, True))
            if outer:
                outer[-1].env = layer.env
            else:
                env = layer.env
        else:
            outer.append(layer)
    if isinstance(vector := outer[-1], gymnasium.vector.SyncVectorEnv):
        vector.envs = [without_normalizers(each) for each in vector.envs]
    if removed:
        setattr(env, _REMOVED, removed)
    return env


def normalizers_of(env: Any) -> list[Normalizer]:
    """Those that it has or had. For a vector env, also those of the first of its envs."""
    found = []
    for layer in (layers := layers_of(env)):
        found += getattr(layer, "__dict__", {}).get(_REMOVED, [])
        if kind := _statistics_in(layer):
            found.append(Normalizer(type(layer).__name__, kind == _OBSERVATIONS, False))
    if isinstance(layers[-1], gymnasium.vector.SyncVectorEnv):
        found += normalizers_of(layers[-1].envs[0])
    elif isinstance(layers[-1], gymnasium.vector.AsyncVectorEnv):
        with contextlib.closing(layers[-1].env_fns[0]()) as single:
            found += normalizers_of(single)
    return found


def _statistics_in(layer: Any) -> str | None:
    """Statistics that are frozen are as good as constants."""
    attributes = getattr(layer, "__dict__", ())
    kind = next((name for name in (_OBSERVATIONS, _REWARDS) if name in attributes), None)
    return kind if kind and getattr(layer, "update_running_mean", True) else None


def _is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


def _is_indifferent(layer: Any, kind: str) -> bool:
    other = gymnasium.RewardWrapper if kind == _OBSERVATIONS else gymnasium.ObservationWrapper
    is_known = _is_gymnasiums(layer) and type(layer).__name__ in _INDIFFERENT
    is_known = is_known and kind not in vars(layer)
    return is_known or isinstance(layer, gymnasium.ActionWrapper | other)
