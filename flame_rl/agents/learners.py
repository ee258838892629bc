"""Where a policy's learner works: in the driver, or on an executor of its own.

A call to an executor names the learner's last known state and every update since. An executor that
has kept up does only the last. Its replacement does them all again, and arrives at the same bits.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flame_rl.rollout.heads import Weights
from flame_rl.training.collection import results_of
from flame_rl.training.learner import Learner, Recipe
from flame_runner.objects import ObjectRef, copy_object
from flame_sdk import ResourceRequirement, Runner

_LONGEST_LOG = 32
_numbers = itertools.count()


class LearnerPool:
    """Executors that serve learners and nothing else. Each learner keeps to one of them."""

    def __init__(self, runner: Runner, executors: int, gpu: float) -> None:
        self._runner, self.put = runner, runner.put_object
        needs = ResourceRequirement(gpu=gpu)
        self.service = runner.service(LearnerService(), False, warmup=executors, resreq=needs)
        self.keys: set[int] = set()
        """Of the learners that are still wanted."""

    def submit(self, key: int, *arguments: Any) -> Callable[[], Any]:
        call = set(self.keys), key, *arguments
        future = self._runner.submit(self.service, call, affinity=key, label="an update")
        return lambda: results_of(self._runner, [future])[0]


class LocalLearner:
    """A learner in the driver."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self.weights = learner, learner.weights

    def begin(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Starts a method of the learner. What it returns waits for the result."""
        result = getattr(self._learner, method)(*arguments)
        self.weights = self._learner.weights
        return lambda: result

    def state(self) -> dict[str, Any]:
        return self._learner.state()


class RemoteLearner(LocalLearner):
    """It starts as a copy of `learner`."""

    def __init__(self, learner: Learner, recipe: Recipe, pool: LearnerPool) -> None:
        self._pool, self._key, self._recipe = pool, next(_numbers), pool.put(recipe)
        self._done = 0
        self._rebase(learner.weights, learner.state())
        pool.keys.add(self._key)

    def __del__(self) -> None:
        self._pool.keys.discard(self._key)

    def begin(self, method: str, *arguments: Any) -> Callable[[], Any]:
        self._log.append(self._pool.put((method, arguments)))
        self._done += 1
        return self._ask(with_state=len(self._log) >= _LONGEST_LOG)

    def state(self) -> dict[str, Any]:
        if self._log:
            self._ask(with_state=True)()
        return copy_object(self._base)["learner"]  # type: ignore[no-any-return]

    def _ask(self, with_state: bool) -> Callable[[], Any]:
        refs = [self._recipe, self._base, *self._log]
        wait = self._pool.submit(self._key, self._done, refs, with_state)

        def finish() -> Any:
            result, self.weights, state = wait()
            if with_state:
                self._rebase(self.weights, state)
            return result

        return finish

    def _rebase(self, weights: Weights, state: dict[str, Any]) -> None:
        self.weights, self._base = weights, self._pool.put({"weights": weights, "learner": state})
        self._log: list[ObjectRef] = []


@dataclass
class LearnerService:
    """The service on a learners' executor."""

    _kept: dict[int, tuple[Learner, int]] = dataclasses.field(default_factory=dict)

    def __call__(
        self, live: set[int], key: int, goal: int, refs: Sequence[ObjectRef], with_state: bool
    ) -> tuple[Any, Weights, dict[str, Any] | None]:
        """Brings a learner to the end of its log, which is its update number `goal`."""
        recipe, base, *log = refs
        self._kept = {other: kept for other, kept in self._kept.items() if other in live}
        learner, done = self._kept.pop(key, (None, -1))
        if not (learner and goal - len(log) <= done <= goal):
            learner, done = copy_object(recipe).build(), goal - len(log)
            learner.restore(copy_object(base))
        result = None
        for entry in log[len(log) - (goal - done) :]:
            method, arguments = copy_object(entry)
            result = getattr(learner, method)(*arguments)
        self._kept[key] = learner, goal
        return result, learner.weights, learner.state() if with_state else None
