"""Where a policy's learner works: in the driver, or on an executor of its own.

A call to an executor names the learner's last known state and every update since. An executor that
has kept up does only the last. Its replacement does them all again, and arrives at the same bits.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.settings import Settings
from flame_rl.algorithms.task import Task
from flame_rl.rollout.heads import Weights
from flame_rl.rollout.orders import Probe
from flame_rl.training.learner import Learner
from flame_runner.objects import ObjectRef, copy_object

_LONGEST_LOG = 32
_numbers = itertools.count()


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build a learner, anywhere."""

    algorithm: type[Algorithm]
    settings: Settings
    probe: Probe
    device: Any
    network: Any
    connectors: Any
    seed: int

    def build(self) -> Learner:
        task = Task(self.probe, self.settings, self.device, self.network, self.connectors)
        return Learner(self.algorithm, self.settings, task, self.seed)


class Desk:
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


class RemoteDesk(Desk):
    """It starts as a copy of `learner`. `office` is a `collection.Office` that serves a Host."""

    def __init__(self, learner: Learner, recipe: Recipe, office: Any) -> None:
        self._office, self._key, self._recipe = office, next(_numbers), office.put(recipe)
        self._done = 0
        self._rebase(learner.weights, learner.state())
        office.keys.add(self._key)

    def __del__(self) -> None:
        self._office.keys.discard(self._key)

    def begin(self, method: str, *arguments: Any) -> Callable[[], Any]:
        self._log.append(self._office.put((method, arguments)))
        self._done += 1
        return self._ask(with_state=len(self._log) >= _LONGEST_LOG)

    def state(self) -> dict[str, Any]:
        if self._log:
            self._ask(with_state=True)()
        return copy_object(self._base)["learner"]  # type: ignore[no-any-return]

    def _ask(self, with_state: bool) -> Callable[[], Any]:
        refs = [self._recipe, self._base, *self._log]
        wait = self._office.submit(self._key, self._done, refs, with_state)

        def finish() -> Any:
            result, self.weights, state = wait()
            if with_state:
                self._rebase(self.weights, state)
            return result

        return finish

    def _rebase(self, weights: Weights, state: dict[str, Any]) -> None:
        self.weights, self._base = weights, self._office.put({"weights": weights, "learner": state})
        self._log: list[ObjectRef] = []


@dataclass
class Host:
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
