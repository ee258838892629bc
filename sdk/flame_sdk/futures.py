"""The results of calls that may not have ended yet."""

import contextlib
import functools
import numbers
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NoReturn, Protocol

from flame_runner.callbacks import run_callback
from flame_runner.calls import Call, ExecutorId, Service
from flame_runner.errors import CallTimeoutError, FlameError, FlameErrorCode
from flame_runner.objects import ObjectRef, store_blob


class Dispatch(Protocol):
    """What takes a Runner's calls: executors, or the calling process."""

    @property
    def workers(self) -> int: ...
    def add(self, service: Service) -> None: ...
    def ready(self, service: Service) -> list[ExecutorId]: ...
    def submit(self, call: Call) -> None: ...
    def call_back(self, callback: Callable[[], object], call: Call) -> None: ...
    def cancel(self, call: Call, spare_running: bool = False) -> bool: ...
    def withdraw(self, calls: list[Call], then: Callable[[], None]) -> None: ...
    def remove(self, service: Service) -> None: ...
    def close(self) -> None: ...


class ObjectFuture:
    """A call's result. As a top-level argument of another call, it arrives as its value."""

    __slots__ = ("_call", "_dispatch", "_ref")

    def __init__(self, call: Call, dispatch: Dispatch) -> None:
        self._call = call
        self._dispatch = dispatch
        self._ref: ObjectRef | None = None

    def get(self, timeout: float | None = None) -> Any:
        """The value, or the call's error. If `timeout` passes first, the call continues."""
        self.wait(timeout)
        return self._call.value()

    def wait(self, timeout: float | None = None) -> None:
        """Returns when the call has succeeded, and raises if it has failed."""
        timeout = as_seconds(timeout)
        if not self._call.done:
            ended: queue.SimpleQueue[Call] = queue.SimpleQueue()
            self._call.watch(ended.put)
            try:
                ended.get(timeout=timeout)
            except queue.Empty:
                self._call.unwatch(ended.put)
                raise _too_slow(self._call.label, timeout) from None
        self._call.blob()

    def ref(self) -> ObjectRef:
        """Waits, and returns a ref to the value without unpickling it."""
        self.wait()
        self._ref = self._ref or store_blob(self._call.blob())
        return self._ref

    def done(self) -> bool:
        return self._call.done

    def cancel(self) -> bool:
        """Ends the call, stopping its executor if it is running. False if that is too late.

        A running call on a service that keeps state is never stopped: the state would be lost.
        """
        return self._dispatch.cancel(self._call)

    def add_done_callback(self, fn: "Callable[[ObjectFuture], object]") -> None:
        """Calls `fn(future)` once, when the call ends in any way. What it raises is logged.

        If the call has ended, that is now and in this thread. Otherwise it is on a thread where
        the Runner's callbacks take turns, and `fn` may submit calls and wait for them.
        """
        if not callable(fn):
            raise TypeError(f"A callback must be a function that takes the future, not {fn!r:.80}.")
        callback = functools.partial(fn, self)
        if self._call.done:
            run_callback(callback, self._call)
        else:
            self._dispatch.call_back(callback, self._call)

    def __await__(self) -> Generator[Any, None, Any]:
        """As `get`, for asyncio. Cancelling the task cancels the call, unless that has started."""
        import asyncio  # It is slow to import, and executors import this module too.

        if not self._call.done:
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: Call) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(ended.set)

            self._call.watch(wake)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self._call.unwatch(wake)
                self._dispatch.cancel(self._call, spare_running=True)
                raise
        return self._call.value()

    def __repr__(self) -> str:
        state = "failed" if self._call.error else "done" if self._call.done else "pending"
        return f"<ObjectFuture of {self._call.label}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a future can only be a top-level argument; nest its .ref() instead")


class ObjectFutureIterator(Iterator[ObjectFuture]):
    """Yields futures as they end, whether with a value or an error."""

    def __init__(self, futures: Iterable[ObjectFuture], timeout: float | None = None) -> None:
        self._ended: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._pending = {future._call: future for future in as_list(futures)}
        self._timeout = timeout = as_seconds(timeout)
        self._deadline = None if timeout is None else time.monotonic() + timeout
        put = self._ended.put
        for call in self._pending:
            call.watch(put)

    def __next__(self) -> ObjectFuture:
        if not self._pending:
            raise StopIteration
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        try:
            return self._pending.pop(self._ended.get(timeout=left))
        except queue.Empty:
            for call in self._pending:
                call.unwatch(self._ended.put)
            first, more = next(iter(self._pending)).label, len(self._pending) - 1
            raise _too_slow(first + f" and {more} more" * bool(more), self._timeout) from None


def as_list(futures: Iterable[ObjectFuture]) -> list[ObjectFuture]:
    given = list(futures) if isinstance(futures, Iterable) else None
    if given is None or not all(isinstance(future, ObjectFuture) for future in given):
        raise FlameError(
            FlameErrorCode.INVALID_ARGUMENT,
            f"Expected a list of futures, not {futures!r:.80}. "
            "For one future, call its .get(); for an ObjectRef, get_object(ref).",
        )
    return given


def as_seconds(timeout: Any) -> float | None:
    """A timeout as a lock takes it. One too long for that, such as `math.inf`, is none at all."""
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real) or timeout != timeout:
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    return max(float(timeout), 0) if timeout < threading.TIMEOUT_MAX / 2 else None


def _too_slow(label: str, timeout: float | None) -> CallTimeoutError:
    return CallTimeoutError(f"{label} did not end within {timeout:g} s. Wait again, or cancel it.")
