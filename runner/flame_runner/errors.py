"""The errors that a Runner raises, and the wording that they share."""

import difflib
import enum
import signal
from collections.abc import Iterable
from typing import Any


class FlameErrorCode(enum.IntEnum):
    """The kinds of error, as Flame numbers them."""

    INVALID_CONFIG = 0
    INVALID_STATE = 1
    INVALID_ARGUMENT = 2
    INTERNAL = 3
    ALREADY_EXISTS = 4
    NOT_FOUND = 5


class FlameError(Exception):
    """The base of every error that flame reports on purpose."""

    def __init__(self, code: FlameErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses have constructors of their own, which must not run again.
        return _rebuild, (type(self), self.message), self.__dict__


def _rebuild(kind: type[FlameError], message: str) -> FlameError:
    error = kind.__new__(kind)
    error.args = (message,)
    return error


class TaskError(FlameError):
    """A call raised. The original exception is the `__cause__`, where it could be unpickled."""

    def __init__(self, message: str, remote_type: str, remote_traceback: str) -> None:
        super().__init__(FlameErrorCode.INTERNAL, message)
        self.remote_type = remote_type
        self.remote_traceback = remote_traceback


class ExecutorLostError(FlameError):
    """An executor died, and its call could not be tried again."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INTERNAL, message)


class CallTimeoutError(FlameError, TimeoutError):
    """A call passed its service's time limit, or a wait passed its own."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INVALID_STATE, message)


class CancelledError(FlameError):
    """A call was cancelled, or its service or Runner was closed first."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INVALID_STATE, message)


class SetupError(FlameError):
    """Executors could not be given their code, packages or resources."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INVALID_CONFIG, message)


def describe_exit(status: int) -> str:
    """Words for a process's return code, which is negative for a signal."""
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    hint = " (often a sign that memory ran out)" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    for near in difflib.get_close_matches(name.lower(), by_lower):
        if _may_be_meant(name.lower(), near):
            return f"Did you mean {by_lower[near]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}."


def _may_be_meant(typed: str, name: str) -> bool:
    """Whether it is a slip for the name or for its start. Unrelated words share letters too."""
    start = name[: len(typed)]
    if difflib.get_close_matches(typed, [name, start], cutoff=0.8):
        return True
    if len(typed) != len(name):
        return False
    wrong_letters = sum(a != b for a, b in zip(typed, name, strict=True))
    return wrong_letters == 1 or sorted(typed) == sorted(name)
