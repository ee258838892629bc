"""Builds a run's envs on its device, in the form that suits each kind."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from flame_rl.device.trial import check_same_on_tensors
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.engines import find_engine
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.physics.task import MujocoTask
from flame_rl.envs.spec import EnvSpec, is_brax
from flame_rl.envs.tensors.base import TensorEnvs
from flame_rl.envs.tensors.batched import TensorBatchedEnv
from flame_rl.envs.tensors.foreign import ForeignEnvs
from flame_rl.errors import InputError, is_out_of_memory


def open_envs(
    spec: EnvSpec, info: EnvInfo, size: int, seed: int, device: torch.device, **physics: Any
) -> TensorEnvs:
    """`physics` are for a WarpSimulation."""
    if spec.is_foreign:
        return ForeignEnvs(spec, size, seed, device)
    if is_brax(spec.name):
        from flame_rl.envs.tensors.brax import BraxEnvs

        return BraxEnvs(spec, size, device)
    return TensorBatchedEnv(
        find_engine(spec)[0].batched_env(spec), info, size, seed, device, physics
    )


def as_on_device(spec: EnvSpec, info: EnvInfo, device: Any) -> EnvInfo:
    """What was found on the host, with the engine that trains. Refuses an env that has none."""
    kind, difference = find_engine(spec)
    if spec.is_foreign or is_brax(spec.name):
        engine = info.engine
    elif issubclass(kind, BatchedEngine):
        engine = "MuJoCo Warp" if isinstance(kind.batched_env(spec), MujocoTask) else "torch"
        if engine == "torch" and spec.is_batched:
            check_same_on_tensors(spec, info)
    else:
        raise InputError(
            f'{spec.name} cannot be stepped with engine="device"{difference and f" ({difference})"}'
            ". That takes the class of a BatchedEnv or a MujocoTask, CartPole, Gymnasium's MuJoCo "
            "locomotion, a Brax env, or a function of num_envs that builds envs of tensors. Leave "
            "it out, and device= still moves the learner."
        )
    return dataclasses.replace(info, engine=f"{engine} ({device})", is_on_device=True)


@contextlib.contextmanager
def within_memory(size: int, device: Any) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"{size:,} envs and their rollout do not fit in the memory of {device}. Lower envs or "
            "horizon."
        ) from None
