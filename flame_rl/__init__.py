"""Distributed reinforcement learning from one plain `collect_episode`.

Names are imported when first used, so that neither executors nor `flame --help` load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from flame_runner import __version__

if TYPE_CHECKING:
    from flame_rl import connectors
    from flame_rl.algorithms.experience import Experience
    from flame_rl.algorithms.settings import Settings
    from flame_rl.algorithms.task import Task
    from flame_rl.envs.vector import VectorEnv
    from flame_rl.episodes.episode import Episode
    from flame_rl.rollout.policy import Policy
    from flame_rl.storage.datasets import load_episodes
    from flame_rl.storage.policies import load_policy
    from flame_rl.training.playing import Evaluation, collect, evaluate
    from flame_rl.training.run import Run
    from flame_rl.training.start import resume, train

__all__ = [
    "Episode",
    "Evaluation",
    "Experience",
    "Policy",
    "Run",
    "Settings",
    "Task",
    "VectorEnv",
    "__version__",
    "collect",
    "connectors",
    "evaluate",
    "load_episodes",
    "load_policy",
    "resume",
    "train",
]

_HOMES = {
    "Episode": "episodes.episode",
    "Evaluation": "training.playing",
    "Experience": "algorithms.experience",
    "Policy": "rollout.policy",
    "Run": "training.run",
    "Settings": "algorithms.settings",
    "Task": "algorithms.task",
    "VectorEnv": "envs.vector",
    "collect": "training.playing",
    "evaluate": "training.playing",
    "load_episodes": "storage.datasets",
    "load_policy": "storage.policies",
    "resume": "training.start",
    "train": "training.start",
}


def __getattr__(name: str) -> Any:
    if name == "connectors":
        return importlib.import_module("flame_rl.connectors")
    if name not in _HOMES:
        raise AttributeError(f"module 'flame_rl' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"flame_rl.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
