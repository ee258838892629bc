"""Tries a batched engine against the real env, on the same seeds and random actions."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from flame_rl.envs.engine import Engine
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.spec import EnvSpec
from flame_rl.spaces import trees

_SLOT = np.arange(1)


def first_difference(spec: EnvSpec, build: Callable[[], Engine], steps: int = 50) -> str:
    """Words for it, or "". Observations must have the same bits. `build` gives one slot."""
    with contextlib.closing(GymnasiumEngine(spec, 1, 0)) as real:
        try:
            return _compare(build(), real, steps)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return f"the engine cannot run it ({error!s:.100})"


def _compare(ours: Engine, real: Engine, steps: int) -> str:
    space = copy.deepcopy(real.action_space)
    space.seed(0)
    actions = real.actions.zeros(1)
    ours.cap = real.cap = steps // 2
    ours.reset(_SLOT, _SLOT)  # An episode that must leave nothing behind.
    ours.step(_SLOT, real.actions.placeholder)
    has_ended = True
    for step in range(steps):
        seen: list[dict[str, Any]] = []
        real.actions.write(actions, 0, space.sample())
        for engine in (ours, real):
            if has_ended:
                observations, infos = engine.reset(_SLOT, _SLOT + step)
            else:
                observations, infos, rewards, *ending = engine.step(_SLOT, actions)[:5]
                infos = {"reward": rewards, **infos, "ending": np.concatenate(ending)}
            seen.append(dict(trees.named_leaves(observations, "observation")) | infos)
        for name in seen[0] | seen[1]:
            one, other = (np.asarray(each.get(name, np.nan), float) for each in seen)
            slack = 0 if name.startswith("observation") else 1e-6
            if one.shape != other.shape or not np.allclose(one, other, slack, slack):
                return f"its {name} differs at {real.moment(0)}"
        has_ended = bool(np.any(seen[1].get("ending", False)))
    return ""
