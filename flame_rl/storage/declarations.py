"""What a dataset declares about the units of its env, and how that can differ from a run's."""

from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.envs.info import EnvInfo
from flame_rl.spaces import as_tree, has_bounds, trees


def declare(env: EnvInfo) -> dict[str, Any]:
    """For a manifest."""
    normalizers = [each.name for each in env.normalizers if not each.is_removed]
    return {"bounds": {} if env.agents else bounds_of(env), "normalizers": normalizers}


def bounds_of(env: Any) -> dict[str, list[str]]:
    """For each Box of its two spaces: those of every value, or just one if they are all alike."""
    found = {}
    for kind in ("observation", "action"):
        for name, box in trees.named_leaves(as_tree(getattr(env, f"{kind}_space")), kind):
            if isinstance(box, spaces.Box) and box.low.size:
                pairs = np.stack([box.low.ravel(), box.high.ravel()], axis=1).astype(float)
                pairs[~has_bounds(box).ravel()] = -np.inf, np.inf
                pairs = pairs[:1] if (pairs == pairs[0]).all() else pairs
                found[name] = [f"{low:.5g} to {high:.5g}" for low, high in pairs]
    return found


def difference(declared: dict[str, Any], env: EnvInfo) -> str | None:
    """Words for the first sign that the data is in other units than the env's."""
    if (theirs := declared.get("normalizers")) and theirs != declare(env)["normalizers"]:
        return f"it was recorded under {theirs[0]}"
    ours = bounds_of(env)
    for name, bounds in declared.get("bounds", {}).items():
        if ours.get(name, bounds) != bounds:
            there, here = (", ".join(x) for x in (bounds, ours[name]))
            return f"its {name} has the bounds {there:.100}, and the env's has {here:.100}"
    return None
