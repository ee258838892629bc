"""Runs the shards of one process in turns, each from one exchange to its next.

They are threads, since an exchange may lie inside a compiled step or a backward pass, whose state
belongs to the thread. Only one runs at a time.
"""

import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from flame_rl.nn.collectives import Contribution, Round, Shard, acting_as
from flame_rl.policy.torch_networks import repeatable_convolutions
from flame_rl.seeding import isolated, keeping_generators

Result = TypeVar("Result")


def run_in_lockstep(
    functions: Mapping[int, Callable[[], Result]],
    count: int,
    threads: int,
    all_gather: Callable[[list[Contribution]], list[Contribution]],
) -> list[Result]:
    """Calls each function as the shard of that index, of `count` in all processes.

    The last exchange of each must have a topic of its own, so that they end together.

    Args:
        threads: Those of torch and BLAS that the functions set. The count is the whole process's.
    """
    if len(functions) == 1:
        ((index, function),) = functions.items()
        with acting_as(Shard(index, count, lambda own: Round(all_gather([own])))):
            return [function()]
    with isolated(0, threads), repeatable_convolutions():
        shards = [_ShardThread(function, index, count) for index, function in functions.items()]
        try:
            answers = [thread.resume(None) for thread in shards]
            while isinstance(answers[0], Contribution):
                done = Round(all_gather(answers))
                answers = [thread.resume(done) for thread in shards]
            return [answer.value for answer in answers]
        finally:
            for thread in shards:
                thread.end()


class _Returned(NamedTuple):
    value: Any


class _Abandoned(BaseException):
    """Unwinds a shard whose update will not be finished."""


class _ShardThread:
    """A function that runs only during `resume`."""

    def __init__(self, function: Callable[[], Any], index: int, count: int) -> None:
        self._inbox, self._outbox = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        run = functools.partial(self._run, function, Shard(index, count, self._exchange))
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[run], name=f"shard {index}", daemon=True
        )
        self._thread.start()

    def resume(self, done: Round | None) -> Any:
        """Its next Contribution, or what it has returned."""
        self._inbox.put(done)
        if isinstance(answer := self._outbox.get(), BaseException):
            raise answer
        return answer

    def end(self) -> None:
        self._inbox.put(_Abandoned())
        self._thread.join()

    def _run(self, function: Callable[[], Any], shard: Shard) -> None:
        try:
            self._wait()
            with acting_as(shard):
                self._outbox.put(_Returned(function()))
        except BaseException as error:
            self._outbox.put(error)

    def _exchange(self, own: Contribution) -> Round:
        with keeping_generators():
            self._outbox.put(own)
            return self._wait()

    def _wait(self) -> Round:
        if isinstance(done := self._inbox.get(), _Abandoned):
            self._inbox.put(done)  # For any exchange that is met while unwinding.
            raise done
        return done  # type: ignore[no-any-return]
