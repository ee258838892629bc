"""Runs each call as it is submitted, in the caller's own thread, where a debugger can follow."""

import bdb
import threading
from collections.abc import Callable

from flame_runner.callbacks import run_callback
from flame_runner.calls import Call, ExecutorId, Service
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

    def call_back(self, callback: Callable[[], object], call: Call) -> None:
        call.watch(lambda ended: run_callback(callback, ended))

    def cancel(self, call: Call, spare_running: bool = False) -> bool:
        return call.cancel(spare_running)

    def withdraw(self, calls: list[Call], then: Callable[[], None]) -> None:
        """Each call ended as it was submitted."""
        then()

    def remove(self, service: Service) -> None:
        self._host.drop(service.id)

    def close(self) -> None:
        self._host = ServiceHost()
