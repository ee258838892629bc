"""A Flame worker's side of its executors. Like the Node that it drives, it runs on a bare node."""

import asyncio
import os
import socket
import threading
from collections import deque
from pathlib import Path
from typing import IO, Any

import flamepy

from flame_runner.backends.flame.cache import MOST_BYTES, ObjectCache
from flame_runner.errors import SetupError
from flame_runner.node import Event, Node
from flame_runner.provision import cache
from flame_runner.resources import visible_gpus

_BURST_BYTES, _BURST_SECONDS = 1 << 16, 0.002
"""After a read this long, more of the same message is likely, and worth this wait."""


class Worker:
    """Answers the driver's requests, each the name of one of its coroutines with the arguments."""

    def __init__(self, bundle: dict[str, Any], folder: Path, lock: IO[bytes], prefix: str) -> None:
        context, seconds = flamepy.FlameContext(), float(os.environ["FLAME_RL_LEASE"])
        self._cache = ObjectCache(context.cache_endpoint, context.cache_tls, seconds)
        self._prefix = prefix
        self._events: deque[Event] = deque()
        self._sends: asyncio.Queue[tuple[int, list[bytes | bool]]] = asyncio.Queue()
        self._gpus: dict[str, IO[bytes]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        _hide_flames_packages()
        self._run(self._open(bundle, folder, lock))

    def answer(self, body: bytes) -> bytes:
        method, *arguments = self._cache.receive(f"{self._prefix}/request", body)
        result = self._run(getattr(self, method)(*arguments))
        return self._cache.send(f"{self._prefix}/reply", result)

    def close(self) -> None:
        self._run(self.leave())

    async def start(self, turn: int, variables: dict[str, str], gpus: int) -> None:
        if gpus:
            variables |= {"CUDA_VISIBLE_DEVICES": ",".join(self._take_gpus(gpus))}
        await self._node.start(turn, variables)

    async def exchange(self, turn: int, pieces: list[bytes | bool], seconds: float) -> list[Event]:
        """Passes the pieces on. Returns what has happened, once anything has or time is up."""
        self._sends.put_nowait((turn, pieces))
        if not self._events:
            await self._receive(seconds)
        events, size = list[Event](), 0
        while self._events and size < MOST_BYTES:
            events.append(event := self._events.popleft())
            size += (length := len(event[1] or ""))
            if not self._events and length >= _BURST_BYTES:
                await self._receive(_BURST_SECONDS)
        return events

    async def leave(self) -> list[str]:
        notes = await self._node.leave()
        while self._gpus:
            self._gpus.popitem()[1].close()
        return notes

    async def _open(self, bundle: dict[str, Any], folder: Path, lock: IO[bytes]) -> None:
        self._node = Node(bundle, folder, lock)
        self._sender = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        """Apart from the tasks, which must end in time even if the executor reads nothing."""
        while True:
            await self._node.send(*await self._sends.get())

    async def _receive(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                self._events += await self._node.receive()
        except TimeoutError:
            return

    def _run(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _take_gpus(self, count: int) -> list[str]:
        """Flame counts a node's GPUs, but does not say which are whose."""
        for gpu in visible_gpus():
            name = f"{socket.gethostname()}-{gpu}".replace("/", "-")
            if len(self._gpus) < count and (lock := cache.claim(cache.section("gpus") / name)):
                self._gpus[gpu] = lock
        if len(self._gpus) < count:
            raise SetupError(
                f"It needs {count} GPU(s), and finds {len(self._gpus)} that no other executor "
                "holds. Check nvidia-smi and CUDA_VISIBLE_DEVICES for Flame's executor manager."
            )
        return list(self._gpus)


def _hide_flames_packages() -> None:
    """Executors inherit these paths, where flamepy's own cloudpickle would come before theirs."""
    theirs = Path(flamepy.__file__).parents[1]
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = filter(None, os.environ.pop(name, "").split(":"))
        if kept := [entry for entry in entries if not Path(entry).is_relative_to(theirs)]:
            os.environ[name] = ":".join(kept)
    if home := os.environ.get("FLAME_HOME"):  # For its uv.
        os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{home}/bin"
