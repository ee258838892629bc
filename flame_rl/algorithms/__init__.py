"""The algorithms by name, and the protocol that they and a user's own follow."""

from typing import TYPE_CHECKING, Any, Protocol

from flame_rl import import_paths
from flame_rl.errors import InputError
from flame_runner.errors import suggest

if TYPE_CHECKING:
    from flame_rl.algorithms.experience import Experience
    from flame_rl.algorithms.task import Task

ALGORITHMS = {
    "reinforce": "flame_rl.algorithms.reinforce:Reinforce",
    "ppo": "flame_rl.algorithms.ppo:PPO",
    "dqn": "flame_rl.algorithms.dqn:DQN",
    "sac": "flame_rl.algorithms.sac:SAC",
    "r2d2": "flame_rl.algorithms.dqn:R2D2",
    "rnnsac": "flame_rl.algorithms.sac:RNNSAC",
    "es": "flame_rl.algorithms.es:ES",
    "ars": "flame_rl.algorithms.ars:ARS",
    "pgpe": "flame_rl.algorithms.pgpe:PGPE",
}


class Algorithm(Protocol):
    """Every attribute with `state_dict` and `load_state_dict` is checkpointed, as is every number,
    tensor and array."""

    Settings: Any
    """A frozen dataclass that extends `flame_rl.Settings`."""

    def __init__(self, settings: Any, task: "Task") -> None:
        """Must call `task.make_actor()`: that network is the one that collects and is saved."""

    def update(self, experience: "Experience", progress: float) -> dict[str, float]:
        """Learns from one iteration, and returns its metrics. `progress` goes from 0 to 1."""


def name_of(algorithm: Any) -> str:
    """The name under which a run records it. This imports nothing, so a typo is met at once."""
    if isinstance(algorithm, type):
        path = import_paths.path_of(algorithm)
        return next((name for name, ours in ALGORITHMS.items() if ours == path), path)
    if not isinstance(algorithm, str):
        raise InputError(f"An algorithm is a name, module:Class or a class, not {algorithm!r:.60}.")
    if ":" not in algorithm and algorithm.lower() not in ALGORITHMS:
        raise InputError(f"There is no algorithm {algorithm!r}. {suggest(algorithm, ALGORITHMS)}")
    return algorithm if ":" in algorithm else algorithm.lower()


def find_algorithm(algorithm: Any) -> type[Algorithm]:
    from flame_rl.algorithms.settings import Settings

    found = algorithm
    if not isinstance(found, type):
        found = import_paths.find(ALGORITHMS.get(name_of(algorithm), algorithm))
    settings = getattr(found, "Settings", None)
    if not (
        hasattr(found, "update") and isinstance(settings, type) and issubclass(settings, Settings)
    ):
        raise InputError(
            f"{algorithm} is not an algorithm. Give it a nested class Settings, which extends "
            "flame_rl.Settings, and the methods __init__(settings, task) and "
            "update(experience, progress)."
        )
    return found  # type: ignore[no-any-return]
