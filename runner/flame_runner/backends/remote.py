"""The driver's end of an executor on a cluster, whichever engine carries its bytes.

Dispatcher ⇄ RemoteLink ⇄ Host ⇄ (Ray or Flame) ⇄ Node ⇄ executor process
"""

import asyncio
import contextlib
import itertools
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from flame_runner.backends import Events
from flame_runner.blobs import Blob
from flame_runner.channel import Decoder, Message, bare_frame, blob_frame
from flame_runner.output import OutputRelay
from flame_runner.supervisor import GRACE_SECONDS

_turns = itertools.count()
log = logging.getLogger("flame")


class Host(ABC):
    """What the engine runs on a node for us. It outlives an executor, so the next starts soon."""

    def __init__(self, needs: dict[str, float]) -> None:
        self.needs = needs
        self.node = ""
        """Known once the engine has placed it."""
        self.due = 0.0
        """The time from which, if it has no node, it counts as waiting for room."""

    @property
    @abstractmethod
    def is_waiting(self) -> bool: ...

    @abstractmethod
    def leave(self) -> Future[list[str]]:
        """Has the node tidy up. The result is its last notes."""

    @abstractmethod
    def release(self) -> None:
        """Gives its room back to the cluster, without waiting."""


HostT = TypeVar("HostT", bound=Host)


class RemoteLink(ABC, Generic[HostT]):
    """One executor's turn on a host. `on_end` is told whether the host is still sound."""

    def __init__(
        self,
        name: str,
        host: HostT,
        variables: dict[str, str],
        events: Events,
        on_end: Callable[[bool], None],
    ) -> None:
        self.host, self._events, self._on_end = host, events, on_end
        self._turn = next(_turns)
        self._outgoing: deque[Any] = deque()
        self._has_outgoing = asyncio.Event()
        self._started = False
        self._decoder = Decoder()
        self._tail: deque[str] = deque(maxlen=30)
        self._relays = {
            stream: OutputRelay(name, stream, self._tail) for stream in ("stdout", "stderr")
        }
        self._task = events.loop.create_task(self._live(variables))
        self._task.add_done_callback(self._end)

    @property
    def is_waiting(self) -> bool:
        return self.host.is_waiting

    @property
    def is_live(self) -> bool:
        return not self._task.done()

    def send(self, message: Message) -> None:
        # An answer holds stored objects, which other executors are likely to ask for too.
        carry = self._shared if message.kind == "answer" else blob_frame
        self._queue(*map(carry, message.blobs), bare_frame(message))

    def stop(self, *, at_once: bool) -> None:
        self._queue(at_once)
        # A node that has been cut off would not answer until the engine gives it up for dead.
        self._events.loop.call_later(GRACE_SECONDS * 3 if self._started else 0, self._task.cancel)

    def abandon(self) -> None:
        """From any thread: gives up waiting for an answer that can no longer come."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._events.loop.call_soon_threadsafe(self._task.cancel)

    @abstractmethod
    async def _live(self, variables: dict[str, str]) -> str:
        """Starts the executor, sends `_outgoing` and handles events. Returns how it ended."""

    @abstractmethod
    def _explain(self, error: BaseException | None) -> tuple[str, str] | None:
        """How the executor ended and why, for an error of the engine's. None is a cancellation."""

    def _shared(self, blob: Blob) -> Any:
        return blob_frame(blob)

    def _queue(self, *pieces: Any) -> None:
        self._outgoing += pieces
        self._has_outgoing.set()

    def _handle(self, kind: str, content: Any) -> None:
        if kind == "started":
            self._started = True
        elif kind == "note":
            log.warning("On %s: %s", self.host.node, content)
        elif kind in self._relays:
            self._relays[kind].feed(content)
        else:
            self._decoder.feed(content)
            while message := self._decoder.take():
                self._deliver(message)

    def _deliver(self, message: Message) -> None:
        if message.kind in ("result", "error"):
            self._flush_output()
        self._events.on_message(message)

    def _flush_output(self) -> None:
        for relay in self._relays.values():
            relay.flush()

    def _end(self, task: "asyncio.Task[str]") -> None:
        error = None if task.cancelled() else task.exception()
        if is_sound := not task.cancelled() and not error:
            how = task.result()
        else:  # Even after a fault of ours the exit is told, or the Runner could never close.
            how, why = self._explain(error) or (f"failed with {error!r}", "")
            self._tail.append(why)
        self._flush_output()
        self._on_end(is_sound)
        where = f"on {self.host.node} " if self.host.node else ""
        self._events.on_exit(where + how, "\n".join(self._tail))
