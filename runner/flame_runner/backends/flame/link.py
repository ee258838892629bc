"""The driver's end of one executor on Flame."""

import asyncio
import contextlib
import math

from flame_runner.backends.flame.cache import MOST_BYTES, CacheError
from flame_runner.backends.flame.session import Session, WorkerLost
from flame_runner.backends.remote import RemoteLink
from flame_runner.channel import Message
from flame_runner.errors import SetupError

_POLL_SECONDS = 1.0
"""The longest that a task waits for the executor, and so holds up an order to stop it."""
_UNANSWERED = ("drop", "free", "release")


class FlameLink(RemoteLink[Session]):
    """A task waits on the worker only while the executor owes a message: it holds up the next."""

    _is_owed = True

    def send(self, message: Message) -> None:
        self._is_owed |= message.kind not in _UNANSWERED
        super().send(message)

    def stop(self, *, at_once: bool) -> None:
        self._is_owed = True
        super().stop(at_once=at_once)

    async def _live(self, variables: dict[str, str]) -> str:
        session, idle_seconds = self.host, _POLL_SECONDS / 2
        if not session.node:
            await asyncio.wrap_future(session.open())
        gpus = math.ceil(session.needs.get("gpu", 0))
        await asyncio.wrap_future(session.ask("start", self._turn, variables, gpus))
        while True:
            if self._is_owed or self._outgoing:
                idle_seconds = _POLL_SECONDS / 2
            else:  # A task now and then renews the lease, and brings output or news of a death.
                self._has_outgoing.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(idle_seconds):
                        await self._has_outgoing.wait()
                idle_seconds = min(2 * idle_seconds, session.application.lease / 6)
            pieces = self._take_pieces()
            seconds = _POLL_SECONDS if self._is_owed and not self._outgoing else 0
            exchange = session.ask("exchange", self._turn, pieces, seconds)
            for kind, content in await asyncio.wrap_future(exchange):
                if kind == "exit":
                    return str(content)
                self._handle(kind, content)

    def _take_pieces(self) -> list[bytes | bool]:
        pieces, room = list[bytes | bool](), MOST_BYTES
        while self._outgoing and room:
            piece = self._outgoing.popleft()
            if not isinstance(piece, bool):
                if len(piece) > room:
                    self._outgoing.appendleft(memoryview(piece)[room:])
                piece = bytes(piece[:room])
                room -= len(piece)
            pieces.append(piece)
        return pieces

    def _deliver(self, message: Message) -> None:
        self._is_owed &= message.kind in _UNANSWERED
        super()._deliver(message)

    def _explain(self, error: BaseException | None) -> tuple[str, str] | None:
        if isinstance(error, SetupError | CacheError):
            return "could not be set up", str(error)
        if isinstance(error, WorkerLost | None):
            return f"was killed or cut off ({error or 'it did not answer'})", ""
        return None
