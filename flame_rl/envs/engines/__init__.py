"""Chooses the engine for an env. Those in this package each stand in for certain stock envs.

To add one, write its class here and name it in `ENGINES`. It extends `Engine`, or `Game` for many
agents. Its class methods `reproduces` and `difference` say whether it does just as an env does.
"""

from typing import Any

from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.engine import Engine
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.spec import EnvSpec
from flame_rl.envs.vector_engine import VectorEngine
from flame_rl.errors import InputError
from flame_rl.naming import imports

ENGINES = {
    "brax:": "brax:BraxEngine",
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": "cartpole:CartPoleEngine",
    "gymnasium.envs.mujoco.": "mujoco:MujocoEngine",
    "mpe2.simple_spread_v4:parallel_env": "spread:SpreadEngine",
}
"""By the start of `EnvSpec.entry_point`. Each is imported only for an env of its own."""


def find_engine(spec: EnvSpec) -> tuple[Any, str]:
    """The class that steps this env, and how any stand-in that was ruled out differs from it."""
    if spec.engine not in ("auto", "gymnasium", "vector"):
        raise InputError(
            f'engine must be "auto", "gymnasium", "vector" or "device", not {spec.engine!r}.'
        )
    if spec.engine == "vector":
        return VectorEngine, ""
    if spec.engine == "gymnasium" or spec.needs_subprocess or spec.is_wrapped:
        return GymnasiumEngine, ""
    if spec.is_batched:
        return BatchedEngine, ""
    for prefix, path in ENGINES.items():
        if spec.entry_point.startswith(prefix):
            kind = imports.find(f"{__name__}.{path}")
            # Batched engines give no masks, so nothing of that key is lost.
            has_infos = getattr(kind, "gives_infos", False) or {*spec.info_keys} <= {"action_mask"}
            if has_infos and kind.reproduces(spec):
                difference = kind.difference(spec) if issubclass(kind, Engine) else ""
                return GymnasiumEngine if difference else kind, difference
    return GymnasiumEngine, ""


def open_engine(spec: EnvSpec, size: int, seed: int) -> Engine:
    """An engine with `size` slots. It refuses a PettingZoo env."""
    kind, _ = find_engine(spec)
    return kind(spec, size, seed) if issubclass(kind, Engine) else GymnasiumEngine(spec, size, seed)
