"""What an iteration collects, and who learns from it. The training loop is the same for all."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flame_rl.algorithms.generation import Generation, PopulationSettings
from flame_rl.envs.engine import EnvCall
from flame_rl.episodes.batch import Batch
from flame_rl.episodes.episode import Episode
from flame_rl.rollout import population
from flame_rl.rollout.orders import Order, Result
from flame_rl.rollout.policy import Policy
from flame_rl.seeding import Purpose
from flame_rl.storage import policies
from flame_rl.training.collection import Collection
from flame_rl.training.learner import Learner
from flame_rl.training.schedule import Schedule
from flame_sdk import ObjectRef

Update = tuple[dict[str, Any], Sequence[Episode]]
"""An update's metrics, and the episodes that callbacks see."""


class Course(abc.ABC):
    def __init__(self, schedule: Schedule, collection: Collection) -> None:
        self.schedule, self._collection = schedule, collection

    @abc.abstractmethod
    def assignments(
        self, iteration: int, calls: Sequence[EnvCall]
    ) -> tuple[list[Order], ObjectRef]:
        """An order for each group, and the parcel that they share."""

    @abc.abstractmethod
    def episodes(
        self,
        env: str,
        calls: Sequence[EnvCall],
        count: int,
        purpose: Purpose,
        cap: int,
        **how: Any,
    ) -> Iterator[Result]:
        """Whole episodes of the present policy, as `Collection.episodes` plays them."""

    @abc.abstractmethod
    def is_repeatable(self) -> bool:
        """Whether the env does the same twice, from one seed."""

    @abc.abstractmethod
    def learn(self, results: list[Result], iteration: int, progress: float) -> Update: ...

    @abc.abstractmethod
    def stored(self) -> dict[str, Any]:
        """What a policy file holds. Nothing in it is changed afterwards."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint needs besides."""

    @abc.abstractmethod
    def policy(self) -> Policy: ...

    def reports(self) -> dict[str, bytes]:
        """More files for the run folder, by name."""
        return {}


class Solo(Course):
    """One policy, which learns from its steps."""

    def __init__(self, schedule: Schedule, collection: Collection, learner: Learner) -> None:
        super().__init__(schedule, collection)
        self._learner, self._described = learner, policies.describe(learner.blueprint)

    def assignments(
        self, iteration: int, calls: Sequence[EnvCall]
    ) -> tuple[list[Order], ObjectRef]:
        return self.schedule.orders(iteration), self._parcel(calls)

    def episodes(
        self,
        env: str,
        calls: Sequence[EnvCall],
        count: int,
        purpose: Purpose,
        cap: int,
        **how: Any,
    ) -> Iterator[Result]:
        return self._collection.episodes(env, self._parcel(calls), count, purpose, cap, **how)

    def is_repeatable(self) -> bool:
        return self._collection.repeats(self._parcel(()))

    def learn(self, results: list[Result], iteration: int, progress: float) -> Update:
        batch = Batch.join([result.batch for result in results if result.batch is not None])
        return self._learner.update(batch, iteration, progress) if len(batch) else {}, batch

    def stored(self) -> dict[str, Any]:
        return {"blueprint": self._described, "weights": self._learner.weights}

    def state(self) -> dict[str, Any]:
        return self._learner.state()

    def policy(self) -> Policy:
        return Policy(self._learner.blueprint, self._learner.weights)

    def _parcel(self, calls: Sequence[EnvCall]) -> ObjectRef:
        return self._collection.parcel(self._learner.blueprint, self._learner.weights, calls)


class Evolution(Solo):
    """One policy, which learns from the returns of candidates about it."""

    def learn(self, results: list[Result], iteration: int, progress: float) -> Update:
        settings = self.schedule.settings
        assert isinstance(settings, PopulationSettings)
        scores = [result.returns - settings.survival_bonus * result.lengths for result in results]
        fitness = np.concatenate(scores).reshape(settings.population // 2, 2, -1).mean(axis=2)
        directions, size = range(len(fitness)), self._learner.actor_size
        noise = population.noise(self.schedule.seed, iteration - 1, directions, size)
        moments = [result.moments for result in results]
        return self._learner.evolve(Generation(fitness, noise), moments, iteration, progress), []
