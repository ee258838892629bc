"""The algorithms by name, and the protocol that they and a user's own follow."""

from typing import TYPE_CHECKING, Any, Protocol

from flame_rl.errors import InputError
from flame_rl.naming import imports
from flame_sdk.internal import suggest

if TYPE_CHECKING:
    from flame_rl.algorithms.task import Task

ALGORITHMS = {
    "reinforce": "flame_rl.algorithms.reinforce:Reinforce",
    "ppo": "flame_rl.algorithms.ppo:PPO",
    "dqn": "flame_rl.algorithms.dqn:DQN",
    "sac": "flame_rl.algorithms.sac:SAC",
    "crossq": "flame_rl.algorithms.crossq:CrossQ",
    "flashsac": "flame_rl.algorithms.flashsac:FlashSAC",
    "r2d2": "flame_rl.algorithms.dqn:DQN",
    "rnnsac": "flame_rl.algorithms.sac:SAC",
    "bc": "flame_rl.algorithms.bc:BC",
    "iql": "flame_rl.algorithms.iql:IQL",
    "distill": "flame_rl.algorithms.distill:Distill",
    "es": "flame_rl.algorithms.es:ES",
    "ars": "flame_rl.algorithms.ars:ARS",
    "pgpe": "flame_rl.algorithms.pgpe:PGPE",
}
"""A name that shares a class with another has a preset in that class's settings."""

_NOT_BUILT_IN = {
    "her": "Use sac, crossq or dqn, with her=true.",
    "a2c": "A2C is a case of ppo: set epochs=1, lam=1, decay_lr=false, and minibatch to envs times "
    "horizon. examples/a2c has it as an algorithm of its own.",
    "td3": "Use sac, or copy examples/td3/td3.py and name it as td3:TD3.",
    "ddpg": "Use sac, or its successor TD3: copy examples/td3/td3.py and name it as td3:TD3.",
    "maskableppo": "Use ppo, which obeys action masks.",
    "recurrentppo": "Use ppo with memory=lstm.",
}


class Algorithm(Protocol):
    """What the training loop needs of an algorithm.

    Every attribute with `state_dict` and `load_state_dict` is checkpointed, as is every number,
    tensor and array.
    """

    Settings: Any
    """A frozen dataclass that extends `flame_rl.Settings`."""

    def __init__(self, settings: Any, task: "Task") -> None:
        """Must make one policy network through `task`: that one collects and is saved."""

    def update(self, experience: Any, progress: float) -> dict[str, float]:
        """Learns from one iteration, and returns its metrics. `progress` goes from 0 to 1."""


def name_of(algorithm: Any) -> str:
    """The name under which a run records it. This imports nothing, so a typo is met at once."""
    if isinstance(algorithm, type):
        path = imports.path_of(algorithm)
        return next((name for name, ours in ALGORITHMS.items() if ours == path), path)
    if not isinstance(algorithm, str):
        raise InputError(f"An algorithm is a name, module:Class or a class, not {algorithm!r:.60}.")
    if ":" not in algorithm and algorithm.lower() not in ALGORITHMS:
        hint = _NOT_BUILT_IN.get(algorithm.lower()) or suggest(algorithm, ALGORITHMS)
        raise InputError(f"There is no algorithm {algorithm!r}. {hint}")
    return algorithm if ":" in algorithm else algorithm.lower()


def find_algorithm(algorithm: Any) -> type[Algorithm]:
    from flame_rl.algorithms.settings import Settings

    name = name_of(algorithm)
    found = algorithm if isinstance(algorithm, type) else imports.find(ALGORITHMS.get(name, name))
    settings = getattr(found, "Settings", None)
    if not (
        hasattr(found, "update") and isinstance(settings, type) and issubclass(settings, Settings)
    ):
        raise InputError(
            f"{algorithm} is not an algorithm. Give it a nested class Settings, which extends "
            "flame_rl.Settings, and the methods __init__(settings, task) and "
            "update(experience, progress)."
        )
    return found
