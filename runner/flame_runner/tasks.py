"""Runs one call, on an executor or in the driver, and words its failure."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from flame_runner import blobs
from flame_runner.blobs import Blob
from flame_runner.channel import Message
from flame_runner.objects import ObjectRef, copy_object


class ForkGuard:
    """A process that is forked inside this `with` block exits where it leaves the block.

    Otherwise it would go on as a second copy of its parent, and answer the parent's requests.
    """

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if os.getpid() == self._pid:
            return
        code = error.code if isinstance(error, SystemExit) else error
        try:
            if isinstance(code, BaseException):
                traceback.print_exception(code)
            elif not isinstance(code, int | None):
                print(code, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code & 255 if isinstance(code, int) else int(code is not None))


class ServiceHost:
    """Holds the services that one process has been sent, and runs calls on them."""

    def __init__(self) -> None:
        self._sent: dict[int, Blob] = {}
        self._built: dict[int, Any] = {}

    def drop(self, service: int) -> None:
        self._sent.pop(service, None)
        self._built.pop(service, None)

    def run(self, request: Message, passing: tuple[type[BaseException], ...]) -> Message:
        """Answers a "call" with a "result" or an "error" that names it. Only `passing` is raised.

        The request's blobs are the arguments, the value of each future among them, and the
        service itself if this is its first call here.
        """
        call, service, method, positions = request.fields
        if len(request.blobs) > 1 + len(positions):
            self._sent[service] = request.blobs[-1]
        doing = "could not be unpickled:"
        try:
            with ForkGuard():
                if service not in self._built:
                    target = self._sent[service].load()
                    doing = "could not be built:"
                    self._built[service] = target() if isinstance(target, type) else target
                target = self._built[service]
                doing = "could not unpickle its arguments:"
                args, kwargs = _arguments(request.blobs, positions)
                doing = "raised"
                result = (getattr(target, method) if method else target)(*args, **kwargs)
            doing = "could not return its result:"
            return Message("result", (call,), [blobs.dump(result, "the result")])
        except passing:
            raise
        except BaseException as error:
            return _failure(call, doing, error)


def _arguments(
    sent: Sequence[Blob], positions: Sequence[int | str]
) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = sent[0].load()
    args = [copy_object(value) if isinstance(value, ObjectRef) else value for value in args]
    for name, value in kwargs.items():
        if isinstance(value, ObjectRef):
            kwargs[name] = copy_object(value)
    for position, blob in zip(positions, sent[1:], strict=False):
        if isinstance(position, int):
            args[position] = blob.load()
        else:
            kwargs[position] = blob.load()
    return args, kwargs


def _failure(call: int, doing: str, error: BaseException) -> Message:
    report = traceback.TracebackException.from_exception(error)
    here = os.path.dirname(__file__) + os.sep
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(here)]
    kind = type(error).__qualname__
    try:
        summary = f"{doing} {kind}: {error}".removesuffix(": ")
    except Exception:
        summary = f"{doing} {kind}"
    try:
        pickled = [blobs.dump(error, "the exception")]
    except Exception:
        pickled = []
    return Message("error", (call, summary, kind, "".join(report.format()).rstrip()), pickled)
