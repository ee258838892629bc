"""A service and a call, as the driver records them."""

import copy
import itertools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flame_runner.blobs import Blob
from flame_runner.channel import Message
from flame_runner.errors import CancelledError, FlameError, FlameErrorCode, TaskError
from flame_runner.resources import Amounts

_finishing = threading.Lock()
_call_ids = itertools.count()


class ExecutorId(NamedTuple):
    """One executor's process. As an affinity, the call runs there once, or ends as lost."""

    name: str
    ready_since: float


@dataclass(eq=False)
class Service:
    """A pickled function, class or instance, with the options that it is run under."""

    name: str
    blob: Blob
    needs: Amounts
    executors: int | None
    """How many executors are its alone. None means that it scales over all of them."""
    stateful: bool
    """Whether calls must keep their order, and fail for good once an executor is lost."""
    warmup: int
    timeout: float | None
    retries: int
    id: int = field(default_factory=itertools.count().__next__)
    calls: "dict[Call, None]" = field(default_factory=dict, repr=False)
    """Those that have not ended, in order."""

    def end_calls(self, error: FlameError) -> None:
        for call in list(self.calls):
            call.finish(error)


class Call:
    """One call and, once it has ended, its outcome. The first outcome stands."""

    __slots__ = (
        "_watchers",
        "affinity",
        "arguments",
        "attempts",
        "awaited",
        "cause",
        "error",
        "id",
        "inputs",
        "label",
        "method",
        "result",
        "running",
        "service",
    )

    def __init__(
        self,
        service: Service,
        method: str | None,
        arguments: Blob,
        inputs: "dict[int | str, Call]",
        affinity: Hashable = None,
        label: str | None = None,
    ) -> None:
        self.service = service
        self.method = method
        self.arguments: Blob | None = arguments
        self.inputs = inputs
        """The calls whose results are arguments, by position or keyword."""
        self.awaited = 0
        """How many of those the dispatcher has yet to see end."""
        self.id = next(_call_ids)
        self.affinity = affinity
        self.label = label or (f"{service.name}.{method}" if method else service.name)
        self.attempts = 0
        self.running = False
        self.result: Blob | None = None
        self.error: FlameError | None = None
        self.cause: Blob | None = None
        self._watchers: dict[Callable[[Call], Any], None] | None = {}
        service.calls[self] = None

    @property
    def done(self) -> bool:
        return self._watchers is None

    def watch(self, watcher: "Callable[[Call], Any]") -> None:
        """Calls `watcher` when this ends, at once if it has. A watcher must not block."""
        with _finishing:
            if self._watchers is not None:
                self._watchers[watcher] = None
                return
        watcher(self)

    def unwatch(self, watcher: "Callable[[Call], Any]") -> None:
        with _finishing:
            if self._watchers:
                self._watchers.pop(watcher, None)

    def start(self, with_service: bool) -> Message | None:
        """The request that runs this call. None if it has ended, as it does if an input failed."""
        for source in self.inputs.values():
            if source.error:
                self.finish(source.error, source.cause)
        with _finishing:
            if self.arguments is None:
                return None
            self.running = True
            self.attempts += 1
            inputs = self.inputs
            blobs = [self.arguments, *(s.result for s in inputs.values() if s.result)]
        if with_service:
            blobs.append(self.service.blob)
        return Message("call", (self.id, self.service.id, self.method, tuple(inputs)), blobs)

    def finish(self, outcome: Blob | FlameError, cause: Blob | None = None) -> bool:
        return self._finish(outcome, cause, spare_running=False)

    def cancel(self, spare_running: bool) -> bool:
        """Ends the call. A running one is always spared where a service's state would be lost."""
        error = CancelledError(f"{self.label} was cancelled.")
        return self._finish(error, None, spare_running or self.service.stateful)

    def answer(self, reply: Message, where: str, explain: Callable[[str], str] = str) -> None:
        """Ends the call with an executor's reply. `explain` may reword the traceback."""
        if reply.kind == "result":
            self.finish(reply.blobs[0])
            return
        _, summary, kind, trace = reply.fields
        trace = explain(trace)
        error = TaskError(f"{self.label} {summary}\n\nIn {where}:\n{trace}", kind, trace)
        self.finish(error, *reply.blobs)

    def blob(self) -> Blob:
        """The pickled result of a call that has ended. Raises its error if it failed."""
        if self.result is not None:
            return self.result
        assert self.error is not None
        try:
            cause = self.cause.load() if self.cause else None
        except Exception:
            cause = None  # The message already has its type, text and traceback.
        # A copy, since raising ties an exception to the caller's frames.
        raise copy.copy(self.error) from cause

    def value(self) -> Any:
        blob = self.blob()
        try:
            return blob.load()
        except Exception as error:
            raise FlameError(
                FlameErrorCode.INTERNAL,
                f"The result of {self.label} cannot be unpickled here: {error!r}. Return plain "
                "values, or make what they need importable in the driver too.",
            ) from error

    def _finish(self, outcome: Blob | FlameError, cause: Blob | None, spare_running: bool) -> bool:
        with _finishing:
            watchers = self._watchers
            if watchers is None or (spare_running and self.running):
                return False
            if isinstance(outcome, Blob):
                self.result = outcome
            else:
                self.error, self.cause = outcome, cause
            self.arguments, self.inputs, self._watchers = None, {}, None
            del self.service.calls[self]
        for watcher in watchers:
            watcher(self)
        return True
