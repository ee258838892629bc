"""Distributed reinforcement learning from one plain `collect_episode`.

Names are imported when first used, so that neither executors nor `flame --help` load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from flame_rl.errors import ContractError, InputError
from flame_sdk import ExecutorLostError, FlameError, SetupError, TaskError
from flame_sdk.internal import __version__

if TYPE_CHECKING:
    from flame_rl import connectors
    from flame_rl.algorithms.api import Experience, Settings, Task
    from flame_rl.api import check, collect, evaluate, make_env, resume, to_minari, train
    from flame_rl.conversion.sb3 import from_sb3
    from flame_rl.data.episode import Episode
    from flame_rl.envs.batched import BatchedEnv
    from flame_rl.envs.indices import env_index
    from flame_rl.envs.physics.task import MujocoTask
    from flame_rl.envs.vector import VectorEnv
    from flame_rl.experiments.comparison import Comparison, compare
    from flame_rl.experiments.sweeps import Sweep, sweep
    from flame_rl.export import to_onnx
    from flame_rl.launch.checking import CheckReport
    from flame_rl.policy.policy import Policy
    from flame_rl.storage.datasets import load_episodes
    from flame_rl.storage.policies import load_policy, save_policy
    from flame_rl.training.evaluation import Evaluation
    from flame_rl.training.run import Run

__all__ = [
    "BatchedEnv",
    "CheckReport",
    "Comparison",
    "ContractError",
    "Episode",
    "Evaluation",
    "ExecutorLostError",
    "Experience",
    "FlameError",
    "InputError",
    "MujocoTask",
    "Policy",
    "Run",
    "Settings",
    "SetupError",
    "Sweep",
    "Task",
    "TaskError",
    "VectorEnv",
    "__version__",
    "check",
    "collect",
    "compare",
    "connectors",
    "env_index",
    "evaluate",
    "from_sb3",
    "load_episodes",
    "load_policy",
    "make_env",
    "resume",
    "save_policy",
    "sweep",
    "to_minari",
    "to_onnx",
    "train",
]

_FUNCTIONS = ("check", "collect", "evaluate", "make_env", "resume", "to_minari", "train")
_HOMES = dict.fromkeys(_FUNCTIONS, "api") | {
    "BatchedEnv": "envs.batched",
    "CheckReport": "launch.checking",
    "Comparison": "experiments.comparison",
    "Episode": "data.episode",
    "Evaluation": "training.evaluation",
    "Experience": "algorithms.experience",
    "MujocoTask": "envs.physics.task",
    "Policy": "policy.policy",
    "Run": "training.run",
    "Settings": "algorithms.settings",
    "Sweep": "experiments.sweeps",
    "Task": "algorithms.task",
    "VectorEnv": "envs.vector",
    "compare": "experiments.comparison",
    "env_index": "envs.indices",
    "from_sb3": "conversion.sb3",
    "load_episodes": "storage.datasets",
    "load_policy": "storage.policies",
    "save_policy": "storage.policies",
    "sweep": "experiments.sweeps",
    "to_onnx": "export",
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
