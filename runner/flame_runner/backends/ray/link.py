"""The driver's end of one executor on Ray."""

import asyncio
import time
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from flame_runner.backends.ray import connection
from flame_runner.backends.remote import Host, RemoteLink
from flame_runner.blobs import Blob
from flame_runner.channel import blob_frame
from flame_runner.errors import SetupError

SHARED_FROM_BYTES = 1 << 13
"""A stored object of this size goes through Ray's object store, and so once to each node."""


class ExecutorActor(Host):
    """The Ray actor that hosts an executor. An autoscaler sees one that waits for room."""

    def __init__(self, handle: Any, needs: dict[str, float], bundle: Any) -> None:
        super().__init__(needs)
        self._handle, self.bundle = handle, bundle

    @property
    def is_waiting(self) -> bool:
        return not self.node and time.monotonic() >= self.due

    def call(self, method: str, *arguments: Any) -> Any:
        connection.require()
        return getattr(self._handle, method).remote(*arguments)

    def leave(self) -> Future[list[str]]:
        return self.call("ask", "leave").future()  # type: ignore[no-any-return]

    def release(self) -> None:
        if ray.is_initialized():
            ray.kill(self._handle)


class RayLink(RemoteLink[ExecutorActor]):
    """Ray keeps no order among an async actor's calls, so one send is in flight at a time."""

    async def _live(self, variables: dict[str, str]) -> str:
        actor = self.host
        if not actor.node:
            actor.node = await actor.call("locate")
            await actor.call("board", actor.bundle)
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
            pieces = [self._outgoing.popleft() for _ in range(len(self._outgoing))]
            await self.host.call("send", self._turn, pieces)

    def _on_sending_ended(self, sending: "asyncio.Task[None]") -> None:
        if not sending.cancelled() and sending.exception():  # Nobody knows what has arrived.
            self._task.cancel()

    def _explain(self, error: BaseException | None) -> tuple[str, str] | None:
        if isinstance(error, RayTaskError):
            return "failed", str(error.cause)
        if isinstance(error, RayError | SetupError | None):
            return "was killed or cut off, with its node or its Ray worker", str(error or "")
        return None

    def _shared(self, blob: Blob) -> Any:
        if blob.size < SHARED_FROM_BYTES or not ray.is_initialized():
            return blob_frame(blob)
        session = ray.get_runtime_context().get_worker_id()  # A ref ends with its connection.
        if not blob.carried or blob.carried[0] != session:
            blob.carried = session, ray.put(blob_frame(blob))
        return blob.carried[1]
