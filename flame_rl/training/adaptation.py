"""The defaults that follow an env's time limit and joints, and give way to what a user chose."""

import contextlib
from collections.abc import Set
from typing import Any

from flame_rl.algorithms.settings import Settings, preset
from flame_rl.envs.info import EnvInfo
from flame_rl.errors import InputError
from flame_rl.spaces import ActionLayout
from flame_rl.spaces.images import has_image
from flame_rl.training.config import RunConfig

_MANY_JOINTS = 8
_ENDS_STEERING = {"lr", "decay_lr", "clip"}
_LONG_LIMIT = 400
"""From here on, no default `gamma` looks further than half an episode ahead."""


def adaptive_defaults(
    config: RunConfig, kind: type[Settings], env: EnvInfo, spaces: tuple[Any, Any]
) -> dict[str, Any]:
    """Batched envs and games get none, since they have defaults of their own."""
    chosen = _of_a_subclass(kind, spaces) | config.settings
    is_plain = not (env.is_batched or env.is_on_device or env.agents)
    found: dict[str, Any] = {}
    if hasattr(kind, "adapt_gamma"):
        has_gamma = "gamma" in chosen or chosen.get("her")
        limit = chosen.get("max_episode_steps") or env.limit
        found["adapt_gamma"] = is_plain and not has_gamma and limit < _LONG_LIMIT
    if hasattr(kind, "many_joints"):
        is_mlp = not has_image(spaces[0]) and chosen.get("memory", "none") == "none"
        has_many = ActionLayout(env.action_space).continuous >= _MANY_JOINTS
        if chosen.get("many_joints", is_plain and is_mlp and has_many):
            found |= {"many_joints": True} | _many_joints(kind, chosen)
    return {name: value for name, value in found.items() if name not in chosen}


def displaced_by(given: Set[str], kind: type[Settings], stored: dict[str, Any]) -> set[str]:
    """The settings of a run's file that gave way to these, had that run been given them."""
    found = {"adapt_gamma"} if "gamma" in given else set()
    if stored.get("many_joints"):
        ours = preset(kind, "many_joints")
        ours["hidden"] = list(ours.get("hidden", ()))  # As TOML has it.
        kept = {name for name, value in ours.items() if stored.get(name) == value}
        if "many_joints" in given:
            found |= kept
        if given & _ENDS_STEERING:
            found |= kept & {"desired_kl"}
    return found


def _many_joints(kind: type[Settings], chosen: dict[str, Any]) -> dict[str, Any]:
    found = preset(kind, "many_joints")
    if chosen.keys() & _ENDS_STEERING or chosen.get("epochs") == 1:
        found.pop("desired_kl", None)
    if chosen.get("log_std_init") is not None:
        found.pop("log_std", None)
    return found


def _of_a_subclass(kind: type[Settings], spaces: tuple[Any, Any]) -> dict[str, Any]:
    """The defaults that a user's class has, where they are not those of the class it extends."""
    base = next(each for each in kind.__mro__ if each.__module__.startswith("flame_rl."))
    own = kind.__mro__[: kind.__mro__.index(base)]
    fields = {k: x for each in reversed(own) for k, x in vars(each).items()}
    inherited: dict[str, Any] = {}
    with contextlib.suppress(InputError):  # A subclass may accept spaces that its base refuses.
        inherited = base.defaults(*spaces)  # type: ignore[attr-defined]
    return fields | {k: x for k, x in kind.defaults(*spaces).items() if inherited.get(k) != x}
