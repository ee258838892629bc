"""Chooses the engine for an env."""

from flame_rl.envs.engine import Engine, EnvOptions
from flame_rl.envs.factory import EnvFactory
from flame_rl.envs.ordinary import OrdinaryEngine


def open_engine(factory: EnvFactory, size: int, options: EnvOptions, seed: int) -> Engine:
    return OrdinaryEngine(factory, size, options, seed)
