"""What a back end must do: start executors, carry their messages, and report their deaths.

A back end is a class, built as `Backend(job, address, resources)` and registered under the
`flame.backends` entry point. Its methods are called on the dispatch thread.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from flame_runner.channel import Message
from flame_runner.errors import SetupError, suggest
from flame_runner.provision.job import Job


class Events(NamedTuple):
    """How a back end tells of one executor. The callbacks must run on `loop`."""

    loop: asyncio.AbstractEventLoop
    on_message: Callable[[Message], None]
    on_exit: Callable[[str, str], None]
    """Called once and last, with how it ended ("exited with status 1") and its last output."""


class Link(Protocol):
    """One executor. Messages keep their order, and no method blocks."""

    def send(self, message: Message) -> None: ...

    def stop(self, *, at_once: bool) -> None:
        """Ends the executor, at once or after its clean-up. `on_exit` follows either way."""


class Backend(Protocol):
    def default_workers(self) -> int: ...

    def capacity(self, resource: str) -> float:
        """How much of a resource there is in all, free or not."""

    def start(self, name: str, needs: Mapping[str, float], events: Events) -> Link | None:
        """Starts an executor, or returns None while what it needs is taken."""

    def close(self) -> None:
        """Called once every executor has exited."""


def find_backend(name: str) -> Callable[[Job, str | None, Mapping[str, float]], Backend]:
    if name == "local":  # Also where this code runs without being installed.
        from flame_runner.backends.local import LocalBackend

        return LocalBackend
    from importlib.metadata import entry_points

    known = entry_points(group="flame.backends")
    if name not in known.names:
        raise SetupError(f"There is no back end {name!r}. {suggest(name, {'local', *known.names})}")
    return known[name].load()  # type: ignore[no-any-return]
