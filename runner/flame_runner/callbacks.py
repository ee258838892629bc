"""Runs a program's callbacks for calls that have ended, where they cannot hold up dispatch."""

import logging
import queue
import threading
from collections.abc import Callable

from flame_runner.calls import Call

log = logging.getLogger("flame")


def run_callback(
    callback: Callable[[], object], call: Call, caught: type[BaseException] = Exception
) -> None:
    try:
        callback()
    except caught:
        log.exception("A callback of %s raised. The call's own outcome stands.", call.label)


class CallbackThread:
    """Runs callbacks one at a time, as their calls end. It lives while any has yet to run."""

    def __init__(self) -> None:
        self._due: queue.SimpleQueue[tuple[Callable[[], object], Call]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._outstanding = 0
        self._thread: threading.Thread | None = None

    def add(self, callback: Callable[[], object], call: Call) -> None:
        with self._lock:
            if self._thread is None:  # Now, since none can be started when Python is exiting.
                thread = threading.Thread(target=self._run, name="flame-callbacks", daemon=True)
                thread.start()
                self._thread = thread
            self._outstanding += 1
        call.watch(lambda ended: self._due.put((callback, ended)))

    def join(self) -> None:
        """Once every call has ended, waits for the callbacks, unless this is one of them."""
        thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        while True:
            # Even a SystemExit must not keep the other callbacks from running.
            run_callback(*self._due.get(), caught=BaseException)
            with self._lock:
                self._outstanding -= 1
                if not self._outstanding:
                    self._thread = None
                    return
