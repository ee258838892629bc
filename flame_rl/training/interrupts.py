"""Holds Ctrl-C and SIGTERM back while the run's state is half changed."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def _terminate(*_: object) -> None:
    raise Terminated


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Lets SIGTERM clean up before it ends the program, unless the program handles it itself."""
    ours = _on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    try:
        if ours:
            signal.signal(signal.SIGTERM, _terminate)
        yield
    except Terminated:
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class InterruptGuard:
    """Within this, a first signal waits for `allowed`, and a second does not wait.

    A handler that the program has set itself is left in place.
    """

    def __enter__(self) -> Self:
        self._waiting: type[KeyboardInterrupt] | None = None
        self._allowed = False
        self._replaced: dict[int, Any] = {}
        if _on_main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (_terminate, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)
        if self._waiting and not kind:
            raise self._waiting

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed = True
        try:
            if waiting := self._waiting:
                self._waiting = None
                raise waiting
            yield
        finally:
            self._allowed = False

    def _handle(self, number: int, _: object) -> None:
        kind = Terminated if number == signal.SIGTERM else KeyboardInterrupt
        # Schedulers send SIGTERM to every process of a job, and wrappers pass it on again.
        if self._allowed or (self._waiting and kind is KeyboardInterrupt):
            self._allowed = False
            raise kind
        self._waiting = kind
