"""The driver's side of shards. It keeps their states as of the last whole iteration."""

import dataclasses
import functools
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.settings import Settings
from flame_rl.device.collector import DeviceCollector
from flame_rl.errors import InputError
from flame_rl.policy.distributions import Weights
from flame_rl.rollout.request import SOLE_POLICY, ActingPolicies, RolloutResult, RolloutState
from flame_rl.shards.exchange import PeerLost
from flame_rl.shards.host import ShardJob, ShardParts, ShardReport, unpacked
from flame_rl.shards.placement import Placement
from flame_rl.shards.replica import Replica, ShardUpdate
from flame_rl.spaces import Array
from flame_rl.training.learner import PolicyLearner, steps_of
from flame_rl.training.parsing import parse
from flame_rl.training.protocols import RolloutPlan, Update
from flame_rl.training.run_envs import RunEnvs
from flame_rl.training.source import RolloutSource
from flame_sdk import ExecutorLostError

_PATIENCE_SECONDS = 30.0
_ATTEMPTS = 6

log = logging.getLogger("flame")


class ShardedLearner(PolicyLearner):
    """Stands in for the replicas, and takes no update itself.

    Attributes:
        states: Each shard's pickled weights and state.
        build_replica: Makes that of an index, on an executor.
        latest: The executors' reports of the iteration that `learn` is next called for.
    """

    def __init__(self, algorithm: type[Algorithm], settings: Settings, *rest: Any, count: int):
        on_cpu: Any = *rest[:-1], "cpu"  # The last is the shards' device.
        super().__init__(algorithm, settings, *on_cpu)
        # A teacher's file may be on this machine alone.
        teachers = {
            name: teacher._stored
            for teacher in self._task._teachers
            for name, value in vars(settings).items()
            if value is teacher._given
        }
        portable = dataclasses.replace(settings, **teachers)  # type: ignore[arg-type]
        self.build_replica = functools.partial(_build_replica, (algorithm, portable, *rest))
        self.states: list[bytes] = [b""] * count
        self.latest: Sequence[ShardReport] = ()

    def start(self, init: Path | None) -> None:
        super().start(init)
        first = pickle.dumps({"weights": self.weights, "learner": super().state_dict()}, 5)
        self.states = [first] * len(self.states)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        learner = dict(checkpoint["learner"])
        others = learner.pop("shards")
        first = pickle.dumps({"weights": self.weights, "learner": learner}, 5)
        self.states = [pickle.dumps(own, 5) if own else first for own in others]

    def values(self, observations: Any) -> Array:
        """Its own networks first catch up with the shards'."""
        super().restore(pickle.loads(self.states[0]))
        return super().values(observations)

    def state_dict(self) -> dict[str, Any]:
        first = self.states[0]
        others = [None if own is first else pickle.loads(own) for own in self.states]
        return pickle.loads(first)["learner"] | {"shards": others}  # type: ignore[no-any-return]

    def learn(
        self, results: list[RolloutResult], acting: ActingPolicies, iteration: int, progress: float
    ) -> Update:
        updates = [update for report in self.latest for update in report.updates]
        self.weights, first = cast(Weights, self.latest[0].weights), cast(bytes, updates[0].state)
        self.states, self.latest = [update.state or first for update in updates], ()
        steps = steps_of(results, SOLE_POLICY)
        return _pooled_metrics(updates), [steps[0]] if steps else []


class ShardSource(RolloutSource):
    """One call to each executor collects an iteration and learns from it."""

    def __init__(
        self,
        envs: RunEnvs,
        settings: Settings,
        learner: ShardedLearner,
        returns_steps: bool,
        build_collector: Callable[[], DeviceCollector] | None,
    ) -> None:
        super().__init__(envs, settings)
        self._learner, self._returns_steps, count = learner, returns_steps, len(learner.states)
        if envs.scarce("train"):
            raise InputError(
                "shards cannot take a run of one env, or an env that calls env_index(). Leave "
                "shards out: groups spreads the envs over executors."
            )
        if self.groups < count:
            raise InputError(
                f"shards={count} needs a group of envs for each, and there are {self.groups}. "
                "Lower shards, or raise groups, envs and any episodes_per_iteration."
            )
        self._groups_of = np.array_split(np.arange(self.groups), count)
        name = "FLAME_SHARD_SECONDS"
        patience = parse(name, os.environ.get(name) or _PATIENCE_SECONDS, float, 0.1, 1e5)
        envs.provide_torch()
        parts = ShardParts(learner.build_replica, build_collector)
        self._placement = Placement(envs.executors, parts, count, patience)

    def submit(self, plan: RolloutPlan, iteration: int) -> None:
        """Each shard acts with the weights that it has."""
        self._prepare(plan._replace(acting=ActingPolicies({})), iteration)
        self._iteration, self._progress = iteration, plan.progress

    def result(self) -> list[RolloutResult]:
        label = f"iteration {self._iteration + 1}"
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                reports = self._iterate(label, in_full=self._placement.renew())
                self._learner.latest = reports if all(reports) else self._iterate(label, True)
                break
            except PeerLost as lost:
                if attempt == _ATTEMPTS:
                    raise ExecutorLostError(
                        f"The shards failed {attempt} times in {label}; the last time, {lost}. Run "
                        "it with workers=0 to see the fault in this process."
                    ) from None
                log.warning("In %s of the shards, %s; trying it again.", label, lost)
                self._placement.patience *= 2  # It may only have been slow.
        return [result for report in self._learner.latest for result in report.results]

    def state_dict(self) -> dict[int, RolloutState]:
        self._unpack_states()
        return super().state_dict()

    def _unpack_states(self) -> None:
        self._states = {group: unpacked(state) for group, state in self._states.items()}

    def _state_to_send(self, group: int) -> None:
        """An executor that has kept up has its own."""

    def _iterate(self, label: str, in_full: bool) -> list[ShardReport]:
        requests = self._requests
        if in_full:
            self._unpack_states()
            requests = [*map(self._in_full, requests)]
        jobs = [
            ShardJob(
                {index: [requests[group] for group in self._groups_of[index]] for index in own},
                {index: self._learner.states[index] for index in own} if in_full else None,
                self._iteration,
                self._progress,
                self._returns_steps,
                self._placement.patience,
            )
            for own in self._placement.shards
        ]
        return self._placement.call(label, "iterate", [(job,) for job in jobs])


def _build_replica(arguments: tuple[Any, ...], index: int) -> Replica:
    """Shards are dealt in turn to the GPUs that their executor sees."""
    *rest, device = arguments
    if str(device) == "cuda" and torch.cuda.is_available():
        device = f"cuda:{index % torch.cuda.device_count()}"
    return Replica(*rest, device)


def _pooled_metrics(updates: Sequence[ShardUpdate]) -> dict[str, Any]:
    """A number's mean over the shards that give it, by their steps. Of the rest, the first's."""
    pooled = {}
    for name in dict.fromkeys(name for update in updates for name in update.metrics):
        giving = [update for update in updates if name in update.metrics]
        values = [update.metrics[name] for update in giving]
        pooled[name] = values[0]
        if all(map(_is_scalar, values)) and values.count(values[0]) < len(values):
            total = sum(float(x) * update.steps for x, update in zip(values, giving, strict=True))
            pooled[name] = total / sum(update.steps for update in giving)
    return pooled


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()
