"""What the evolution strategies share: their settings, and a generation's results."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from flame_rl.algorithms.settings import MemorySettings, Scale, Settings, setting
from flame_rl.connectors import NormalizeObservations, ObservationConnector
from flame_rl.errors import InputError
from flame_rl.policy.spec import PolicySpec
from flame_rl.policy.torch_networks import to_tensors
from flame_rl.spaces import Array

_UNUSED = "Does not apply."


@dataclass(frozen=True, kw_only=True)
class PopulationSettings(MemorySettings):
    """The settings of an evolution strategy. Its `update` is given a Generation."""

    envs: int = 64
    horizon: int = setting(0, _UNUSED)
    episodes_per_iteration: int = setting(Settings.episodes_per_iteration, _UNUSED)
    critic_keys: tuple[str, ...] = setting((), _UNUSED)
    hidden: tuple[int, ...] = ()
    population: int = setting(64, "Candidates in a generation, in mirrored pairs.", 2, 2**20)
    episodes_per_candidate: int = setting(
        1, "Episodes that each one's fitness is the mean of.", 1, alias="n_eval_episodes"
    )
    survival_bonus: float = setting(0.0, "What the env pays for each step, to take off fitness.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population % 2:
            raise InputError(
                f"Candidates come in pairs, so make population even: {self.population}."
            )
        if self.horizon or self.episodes_per_iteration != Settings.episodes_per_iteration:
            raise InputError(
                "Evolution strategies take neither horizon nor episodes_per_iteration. Use "
                "population and episodes_per_candidate."
            )
        if self.critic_keys:
            raise InputError("Evolution strategies have no critic. For critic_keys, use HideKeys.")

    def scaled(self, scale: Scale) -> dict[str, Any]:
        """Whole mirrored pairs for each executor, and with an engine, enough to batch."""
        pairs = scale.at_least(max(self.population // 2, 4 * scale.executors * scale.has_engine))
        pairs = self.population // 2 if "population" in scale.given else pairs
        return {"groups": scale.executors, "population": 2 * pairs, "envs": 2 * pairs}


@dataclass(frozen=True)
class Generation:
    """The results of one generation of mirrored candidates."""

    fitness: Array
    """[directions, 2]: of the candidates a step along each direction, and a step against it."""
    noise: Array
    """[directions, weights]: the directions."""

    def combine(self, shares: Array, like: Tensor, power: int = 1) -> Tensor:
        """The sum [weights] of a power of each direction, times its share [directions]."""
        total = shares.astype(np.float32) @ self.noise**power
        return to_tensors(total, like.device)  # type: ignore[no-any-return]

    def metrics(self) -> dict[str, Any]:
        return {"fitness_max": float(self.fitness.max()), "fitness_std": float(self.fitness.std())}


def check_evolvable(spec: PolicySpec) -> None:
    if spec.network.needs_torch:
        raise InputError(
            "Evolution strategies run the built-in linear, MLP and recurrent policies, so they "
            "take neither network= nor images. Use ppo for those."
        )
    pipelines = spec.pipelines
    mergeable = ObservationConnector.update, NormalizeObservations.update
    learning = [c for c in pipelines.env_to_policy if type(c).update not in mergeable]
    for connector in [*learning, *pipelines.learner]:
        raise InputError(
            f"{connector!r} needs episodes, and evolution strategies get back only returns. Do "
            "its work in an env wrapper."
        )
