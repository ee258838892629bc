"""Looks through an env's wrappers: for a method to call, and for state that a run cannot keep."""

import copy
from typing import Any

import gymnasium

from flame_rl.envs.games import Game
from flame_rl.errors import InputError
from flame_sdk.internal import suggest

_STATISTICS = {
    "obs_rms": (
        "{} normalizes observations by statistics that each env keeps for itself. They are not "
        "saved, so the saved policy will score otherwise than in training. Remove that wrapper, "
        "and set normalize_observations=true, which is saved with the policy."
    ),
    "return_rms": (
        "{} normalizes rewards by statistics that each env keeps for itself. They are not saved, "
        "and returns are reported as it scales them. Remove that wrapper: PPO and DQN scale "
        "returns themselves, and the connector ScaleRewards does so for any algorithm."
    ),
}
"""By the attribute that holds them, in Gymnasium's wrappers and in those modelled on them."""


def layers_of(env: Any) -> list[Any]:
    """The env and all that it wraps, outermost first."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | Game) or _wraps(layers[-1]):
        layers.append(layers[-1].env)
    inner = getattr(layers[-1], "unwrapped", layers[-1])
    return layers if inner is layers[-1] else [*layers, inner]


def _wraps(env: Any) -> bool:
    """As PettingZoo's and Gym's wrappers do."""
    inner = getattr(env, "__dict__", {}).get("env")
    return inner is not None and getattr(env, "unwrapped", env) is getattr(inner, "unwrapped", None)


def call_method(env: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a method of the env, or of the outermost of its wrappers that has it."""
    for layer in (layers := layers_of(env)):
        if name in dir(layer):
            return getattr(layer, name)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    known = [key for key in dir(layers[-1]) if key[0] != "_"]
    raise InputError(f"{type(layers[-1]).__name__} has no method {name!r}. {suggest(name, known)}")


def unsaved_state(env: Any) -> list[str]:
    """A warning for each wrapper that learns running statistics."""
    return [
        warning.format(type(layer).__name__)
        for layer in layers_of(env)
        for name, warning in _STATISTICS.items()
        if name in getattr(layer, "__dict__", ()) and getattr(layer, "update_running_mean", True)
    ]
