"""Chooses the engine for an env: a batched one wherever it would do just as the env does."""

import contextlib
import sys
from collections.abc import Iterator

import gymnasium
import numpy as np

from flame_rl import extras
from flame_rl.envs.engine import Engine, EnvOptions
from flame_rl.envs.engines import cartpole, spread
from flame_rl.envs.engines.locomotion import TASKS, Locomotion
from flame_rl.envs.factory import EnvFactory, brax_task
from flame_rl.envs.ordinary import OrdinaryEngine
from flame_rl.errors import InputError

REPRODUCED_VERSIONS = ("1.2", "1.3", "1.4")
"""The versions of Gymnasium that the batched engines have been compared with."""
_MUJOCO = "gymnasium.envs.mujoco."


def open_engine(factory: EnvFactory, size: int, options: EnvOptions, seed: int) -> Engine:
    if options.engine not in ("auto", "gymnasium"):
        raise InputError(f'engine must be "auto" or "gymnasium", not {options.engine!r}.')
    if (name := brax_task(factory.name)) and _needs_no_envs(options):
        extras.require("brax", factory.name, "brax")
        from flame_rl.envs.engines.jitted import BraxEngine

        return BraxEngine(factory.name, size, name, factory.kwargs)
    entry, task = _identify(factory)
    with _without_deprecations() if task else contextlib.nullcontext():
        if not (task or entry == cartpole.ENTRY_POINT) or not _may_batch(factory, options):
            return OrdinaryEngine(factory, size, options, seed)
        assert factory.spec
        limit = factory.spec.max_episode_steps or 0
        template = factory().unwrapped
    template.close()
    if not task:
        return cartpole.CartPoleEngine(factory.name, size, template, limit)
    from flame_rl.envs.engines.physics import MujocoEngine

    return MujocoEngine(factory.name, size, template, limit, task)


def open_twin(
    factory: EnvFactory, engine: OrdinaryEngine, episodes: int, options: EnvOptions
) -> Engine | None:
    """A batched engine that gives, bit for bit, all that `engine`'s envs would, `info` included."""
    untouched = [env for slot, env in enumerate(engine.envs) if slot not in engine.handled]
    if engine.calls or not untouched or not _may_batch(factory, options):
        return None
    entry, task = _identify(factory)
    template = untouched[0].unwrapped
    if entry == cartpole.ENTRY_POINT:  # A slot costs nothing, so each episode gets one.
        return cartpole.CartPoleEngine(factory.name, episodes, template, engine.limit)
    # NumPy 1 promotes scalars and arrays differently, which would change the rewards' last bits.
    if not (task and task.is_planar) or np.__version__.startswith("1."):
        return None
    from flame_rl.envs.engines.physics import MujocoEngine

    return MujocoEngine(factory.name, len(engine.envs), template, engine.limit, task).as_twin()


def game_engine(factory: EnvFactory, options: EnvOptions) -> type[spread.Spread] | None:
    """The batched form of an env of many agents, if it has one."""
    if factory.name != spread.NAME or factory.kwargs or not _needs_no_envs(options):
        return None
    return spread.Spread if spread.is_reproduced() else None


def _identify(factory: EnvFactory) -> tuple[str, Locomotion | None]:
    entry = str(factory.spec.entry_point) if factory.spec else ""
    return entry, TASKS.get(entry.removeprefix(_MUJOCO)) if entry.startswith(_MUJOCO) else None


def _may_batch(factory: EnvFactory, options: EnvOptions) -> bool:
    is_reproduced = ".".join(gymnasium.__version__.split(".")[:2]) in REPRODUCED_VERSIONS
    return factory.is_plain and is_reproduced and _needs_no_envs(options)


def _needs_no_envs(options: EnvOptions) -> bool:
    # Batched envs give no masks, so none of that key is lost.
    wants_infos = set(options.info_keys) - {"action_mask"}
    return options.engine == "auto" and not (
        wants_infos or options.step_timeout or options.env_retries
    )


@contextlib.contextmanager
def _without_deprecations() -> Iterator[None]:
    """MuJoCo objects to Gymnasium's own model files, for each env, and in a log file too."""
    import mujoco

    def show(message: str) -> None:
        if "deprecated" not in message:
            print(f"MuJoCo: {message}", file=sys.stderr)

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(show)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
