"""The driver's end of one executor on Ray."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from flame_runner.backends import Events
from flame_runner.backends.output import OutputRelay
from flame_runner.backends.ray import connection
from flame_runner.blobs import Blob
from flame_runner.channel import Decoder, Message, bare_frame, blob_frame
from flame_runner.errors import SetupError
from flame_runner.supervisor import GRACE_SECONDS

SHARED_FROM_BYTES = 1 << 13
"""A stored object of this size goes through Ray's object store, and so once to each node."""

_turns = itertools.count()
log = logging.getLogger("flame")


@dataclass
class ExecutorActor:
    """The Ray actor that hosts an executor. It outlives a crash, so the next starts quickly."""

    handle: Any
    needs: dict[str, float]
    due: float
    """The time from which, if it has no node, it counts as waiting for room."""
    node: str = ""
    """Known once Ray has placed it."""

    def call(self, method: str, *arguments: Any) -> Any:
        connection.require()
        return getattr(self.handle, method).remote(*arguments)

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self.handle)


class RayLink:
    """Ray keeps no order among an async actor's calls, so one send is in flight at a time."""

    def __init__(
        self,
        name: str,
        actor: ExecutorActor,
        bundle: Any,
        variables: dict[str, str],
        events: Events,
        on_end: Callable[[ExecutorActor, bool], None],
    ) -> None:
        self.actor, self._events, self._on_end = actor, events, on_end
        self._turn = next(_turns)
        self._outgoing: list[Any] = []
        self._has_outgoing = asyncio.Event()
        self._started = False
        self._decoder = Decoder()
        self._tail: deque[str] = deque(maxlen=30)
        self._relays = {
            stream: OutputRelay(name, stream, self._tail) for stream in ("stdout", "stderr")
        }
        self._task = events.loop.create_task(self._live(bundle, variables))
        self._task.add_done_callback(self._end)

    @property
    def is_waiting(self) -> bool:
        return not self.actor.node and time.monotonic() >= self.actor.due

    @property
    def is_live(self) -> bool:
        return not self._task.done()

    def send(self, message: Message) -> None:
        # An answer holds stored objects, which other executors are likely to ask for too.
        carry = _shared if message.kind == "answer" else blob_frame
        self._queue(*map(carry, message.blobs), bare_frame(message))

    def stop(self, *, at_once: bool) -> None:
        self._queue(at_once)
        # A node that has been cut off would not answer until Ray gives it up for dead.
        self._events.loop.call_later(GRACE_SECONDS * 3 if self._started else 0, self._task.cancel)

    def abandon(self) -> None:
        """From any thread: gives up waiting for an answer that can no longer come."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._events.loop.call_soon_threadsafe(self._task.cancel)

    def _queue(self, *pieces: Any) -> None:
        self._outgoing += pieces
        self._has_outgoing.set()

    async def _live(self, bundle: Any, variables: dict[str, str]) -> str:
        """Returns how the executor ended."""
        actor = self.actor
        if not actor.node:
            actor.node = await actor.call("locate")
            await actor.call("board", bundle)
        await actor.call("ask", "start", self._turn, variables)
        sending = asyncio.create_task(self._send_all())
        sending.add_done_callback(self._on_sending_ended)
        try:
            while True:
                for kind, content in await actor.call("ask", "receive"):
                    if kind == "exit":
                        return str(content)
                    self._handle(kind, content)
        finally:
            sending.cancel()

    async def _send_all(self) -> None:
        while await self._has_outgoing.wait():
            self._has_outgoing.clear()
            pieces, self._outgoing = self._outgoing, []
            await self.actor.call("send", self._turn, pieces)

    def _on_sending_ended(self, sending: "asyncio.Task[None]") -> None:
        if not sending.cancelled() and sending.exception():  # Nobody knows what has arrived.
            self._task.cancel()

    def _handle(self, kind: str, content: Any) -> None:
        if kind == "started":
            self._started = True
        elif kind == "note":
            log.warning("On %s: %s", self.actor.node, content)
        elif kind in self._relays:
            self._relays[kind].feed(content)
        else:
            self._decoder.feed(content)
            while message := self._decoder.take():
                if message.kind in ("result", "error"):
                    self._flush_output()
                self._events.on_message(message)

    def _flush_output(self) -> None:
        for relay in self._relays.values():
            relay.flush()

    def _end(self, task: "asyncio.Task[str]") -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, RayTaskError):
            how = "failed"
            self._tail.append(str(error.cause))
        elif task.cancelled() or isinstance(error, RayError | SetupError):
            how = "was killed or cut off, with its node or its Ray worker"
            self._tail.append(str(error or ""))
        else:  # Even after a fault of ours the exit is told, or the Runner could never close.
            how = f"failed with {error!r}" if error else task.result()
        self._flush_output()
        self._on_end(self.actor, not task.cancelled() and not error)
        where = f"on {self.actor.node} " if self.actor.node else ""
        self._events.on_exit(where + how, "\n".join(self._tail))


def _shared(blob: Blob) -> Any:
    if blob.size < SHARED_FROM_BYTES or not ray.is_initialized():
        return blob_frame(blob)
    session = ray.get_runtime_context().get_worker_id()  # A ref ends with its connection.
    if not blob.carried or blob.carried[0] != session:
        blob.carried = session, ray.put(blob_frame(blob))
    return blob.carried[1]
