"""Learners that work on executors of their own, side by side.

A call to an executor names the learner's last known state and every update since. An executor that
has kept up does only the last. Its replacement does them all again, and arrives at the same bits.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flame_rl.policy.distributions import Weights
from flame_rl.training.learner import PolicyLearner
from flame_rl.training.run_envs import RunEnvs
from flame_sdk import ObjectRef, ResourceRequirement
from flame_sdk.internal import copy_object

_LONGEST_LOG = 32
_numbers = itertools.count()


class LearnerExecutors:
    """Executors that serve learners and nothing else. Each learner keeps to one of them."""

    def __init__(self, envs: RunEnvs, executors: int, gpu: float) -> None:
        envs.provide_torch()
        workers = self._workers = envs.executors
        self.put = workers.runner.put_object
        needs = ResourceRequirement(gpu=gpu)
        self._service = workers.runner.service(LearnerService(), False, executors, needs)
        workers.services.append(self._service)
        self.keys: set[int] = set()
        """Of the learners that are still wanted."""

    def submit(self, key: int, *arguments: Any) -> Callable[[], Any]:
        call = set(self.keys), key, *arguments
        future = self._workers.runner.submit(self._service, call, affinity=key, label="an update")
        return lambda: self._workers.get([future])[0]


class RemoteLearner:
    """A learner on an executor. It starts as a copy of `learner`, which `build` remakes there."""

    def __init__(
        self,
        learner: PolicyLearner,
        build: Callable[[], PolicyLearner],
        executors: LearnerExecutors,
    ) -> None:
        self._executors, self._key, self._build = executors, next(_numbers), executors.put(build)
        self._done = 0
        self._base: ObjectRef
        self._rebase(learner.weights, learner.state_dict())
        executors.keys.add(self._key)

    def __del__(self) -> None:
        self._executors.keys.discard(self._key)

    def begin(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Starts a method of the learner. What it returns waits for the result."""
        self._log.append(self._executors.put((method, arguments)))
        self._done += 1
        return self._ask(with_state=len(self._log) >= _LONGEST_LOG)

    def state_dict(self) -> dict[str, Any]:
        if self._log:
            self._ask(with_state=True)()
        return copy_object(self._base)["learner"]  # type: ignore[no-any-return]

    def _ask(self, with_state: bool) -> Callable[[], Any]:
        refs = [self._build, self._base, *self._log]
        wait = self._executors.submit(self._key, self._done, refs, with_state)

        def finish() -> Any:
            result, self.weights, state = wait()
            if with_state:
                self._rebase(self.weights, state)
            return result

        return finish

    def _rebase(self, weights: Weights, state: dict[str, Any]) -> None:
        self.weights = weights
        self._base = self._executors.put({"weights": weights, "learner": state})
        self._log: list[ObjectRef] = []


@dataclass
class LearnerService:
    """The service on a learners' executor."""

    _kept: dict[int, tuple[PolicyLearner, int]] = dataclasses.field(default_factory=dict)

    def __call__(
        self, live: set[int], key: int, goal: int, refs: Sequence[ObjectRef], with_state: bool
    ) -> tuple[Any, Weights, dict[str, Any] | None]:
        """Brings a learner to the end of its log, which is its update number `goal`."""
        build, base, *log = refs
        self._kept = {other: kept for other, kept in self._kept.items() if other in live}
        learner, done = self._kept.pop(key, (None, -1))
        if not (learner and goal - len(log) <= done <= goal):
            learner, done = copy_object(build)(), goal - len(log)
            learner.restore(copy_object(base))
        result = None
        for entry in log[len(log) - (goal - done) :]:
            method, arguments = copy_object(entry)
            result = getattr(learner, method)(*arguments)
        self._kept[key] = learner, goal
        return result, learner.weights, learner.state_dict() if with_state else None
