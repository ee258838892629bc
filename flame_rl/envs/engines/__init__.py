"""The registry of batched engines, which step a whole group of one kind of env in array operations.

To add one, write its class in this package and name it in `ENGINES`. It extends `Engine`, or `Game`
for many agents. Its class method `reproduces(spec)` says whether it would do just as that env does.
"""

from typing import Any

from flame_rl import imports
from flame_rl.envs.engine import Engine
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.spec import EnvSpec
from flame_rl.envs.vector_engine import VectorEngine
from flame_rl.errors import InputError

ENGINES = {
    "brax:": "brax:BraxEngine",
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": "cartpole:CartPoleEngine",
    "gymnasium.envs.mujoco.": "mujoco:MujocoEngine",
    "mpe2.simple_spread_v4:parallel_env": "spread:SpreadEngine",
}
"""By the start of `EnvSpec.entry_point`. Each is imported only for an env of its own."""


def find_engine(spec: EnvSpec) -> Any:
    """The class of the batched engine that may stand in for this env, or None."""
    kind = _candidate(spec)
    return kind if kind and not (issubclass(kind, Engine) and kind.difference(spec)) else None


def why_no_engine(spec: EnvSpec) -> str:
    """How the engine that is meant for this env was seen to differ from it, or ""."""
    kind = _candidate(spec)
    return kind.difference(spec) if kind and issubclass(kind, Engine) else ""


def _candidate(spec: EnvSpec) -> Any:
    if spec.engine not in ("auto", "gymnasium", "vector"):
        raise InputError(f'engine must be "auto", "gymnasium" or "vector", not {spec.engine!r}.')
    if spec.engine != "auto" or spec.needs_subprocess or spec.is_wrapped:
        return None
    for prefix, path in ENGINES.items():
        if spec.entry_point.startswith(prefix):
            kind = imports.find(f"{__name__}.{path}")
            # Batched engines give no masks, so nothing of that key is lost.
            has_infos = getattr(kind, "gives_infos", False) or {*spec.info_keys} <= {"action_mask"}
            return kind if has_infos and kind.reproduces(spec) else None
    return None


def open_engine(spec: EnvSpec, size: int, seed: int) -> Engine:
    """An engine with `size` slots. Raises ManyAgentsError for a PettingZoo env."""
    if spec.engine == "vector":
        return VectorEngine(spec, size, seed)
    kind = find_engine(spec)
    is_batched = kind and issubclass(kind, Engine)
    return kind(spec, size) if is_batched else GymnasiumEngine(spec, size, seed)
