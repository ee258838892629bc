"""Runs each call as it is submitted, in the caller's own thread, where a debugger can follow."""

import bdb
import threading

from flame_runner.calls import Call, ExecutorId, Service
from flame_runner.errors import CancelledError
from flame_runner.tasks import ServiceHost


class InlineDispatcher:
    """Pickles all that a Dispatcher would, so that calls behave as they do on executors."""

    workers = 0

    def __init__(self) -> None:
        self._host = ServiceHost()
        self._running = threading.RLock()

    def add(self, service: Service) -> None:
        """Nothing is reserved: there are no executors."""

    def ready(self, service: Service) -> list[ExecutorId]:
        return [ExecutorId("this process", 0.0)]

    def submit(self, call: Call) -> None:
        for source in call.inputs.values():
            ended = threading.Event()
            source.watch(lambda _, ended=ended: ended.set())  # type: ignore[misc]
            ended.wait()
        with self._running:
            if request := call.start(with_service=True):
                reply = self._host.run(request, passing=(KeyboardInterrupt, bdb.BdbQuit))
                call.answer(reply, "this process")

    def cancel(self, call: Call) -> bool:
        return call.cancel(CancelledError(f"{call.label} was cancelled."))

    def remove(self, service: Service) -> None:
        self._host.drop(service.id)

    def close(self) -> None:
        self._host = ServiceHost()
