"""A remote node's side of one executor: sets the job up, and passes bytes to and from its process.

It runs in the node's own Python, so it and all that it imports use only the standard library.
"""

import asyncio
import contextlib
import io
import logging
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any

from flame_runner import processes
from flame_runner.errors import describe_exit
from flame_runner.provision import building, cache, relocation, workspace
from flame_runner.provision.site import Layout, Site

Event = tuple[str, Any]
"""("started", None), ("note", text), ("stdout" | "stderr" | "bytes", data) or ("exit", how)."""

_READ_BYTES = 1 << 20


def unpack(bundle: dict[str, Any]) -> tuple[Path, IO[bytes]]:
    """The job's folder, which its executors on this node share, and a lock that keeps it there."""
    workspace.sweep()
    folder = cache.section("work") / bundle["id"]
    lock = cache.use(folder)
    with cache.alone(folder):
        if not (folder / workspace.COPIED).exists():
            shutil.rmtree(folder, ignore_errors=True)
            (folder / "code").mkdir(parents=True)
            zipfile.ZipFile(io.BytesIO(bundle["own_code"])).extractall(folder / "flame")
            with tarfile.open(fileobj=io.BytesIO(bundle["files"])) as files:
                files.extraction_filter = lambda member, _: member  # It is the driver's own.
                files.extractall(folder)
            relocation.arrange(bundle, folder)
            workspace.mark_copied(folder)
    return folder, lock


class Node(logging.Handler):
    """Hosts one executor after another. As a handler, it sends what we log here to the driver."""

    def __init__(self, bundle: dict[str, Any], folder: Path, lock: IO[bytes]) -> None:
        super().__init__()
        self._bundle = {key: value for key, value in bundle.items() if not isinstance(value, bytes)}
        self._folder, self._locks = folder, [lock]
        self._loop = asyncio.get_running_loop()
        self._events: list[Event] = []
        self._has_events = asyncio.Event()
        self._site: Site | None = None
        self._turn: int | None = None
        logging.getLogger("flame").addHandler(self)
        processes.shield_supervisors()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._tell, "note", record.getMessage())

    async def start(self, turn: int, variables: dict[str, str]) -> None:
        """`turn` tells this executor's messages from late ones for the one before."""
        self._starting = self._loop.create_task(self._start(turn, variables))

    async def send(self, turn: int, pieces: list[bytes | bool]) -> None:
        """Bytes go to the executor. A truth value stops it: at once, or after its clean-up."""
        await asyncio.wait([self._starting])
        for piece in pieces:
            if turn != self._turn:
                return
            if isinstance(piece, bool):
                self._process.stop(at_once=piece)
            else:
                with contextlib.suppress(OSError):  # Its death is reported by the lifeline.
                    await self._loop.sock_sendall(self._socket, piece)

    async def receive(self) -> list[Event]:
        await self._has_events.wait()
        self._has_events.clear()
        events, self._events = self._events, []
        return events

    async def leave(self) -> list[str]:
        """The last to leave removes the job's folder. Returns the last notes."""
        if self._turn is not None:  # Its driver has gone.
            self._process.stop(at_once=False)
        while self._turn is not None:
            await asyncio.sleep(0.01)
        for lock in self._locks:
            lock.close()
        await asyncio.to_thread(workspace.remove, self._folder)
        return [text for kind, text in self._events if kind == "note"]

    def _tell(self, kind: str, content: Any) -> None:
        self._events.append((kind, content))
        self._has_events.set()

    async def _start(self, turn: int, variables: dict[str, str]) -> None:
        try:
            self._site = self._site or await asyncio.to_thread(self._set_up)
            self._process, self._socket = self._site.start_executor(variables, shares_memory=False)
        except Exception as error:
            self._tell("stderr", f"{error}\n".encode())
            self._tell("exit", "could not be set up")
            return
        self._turn = turn
        self._tell("started", None)
        popen = self._process.popen
        self._sources: dict[str, Any] = {
            "stdout": popen.stdout,
            "stderr": popen.stderr,
            "bytes": self._socket,
        }
        for source in self._sources.values():
            os.set_blocking(source.fileno(), False)
            self._loop.add_reader(source, self._read)
        self._loop.add_reader(self._process.lifeline, self._reap)

    def _set_up(self) -> Site:
        bundle, python = self._bundle, Path(sys.executable)
        theirs = bundle["driver_prefix"], bundle["driver_packages"]
        built = theirs != (sys.prefix, building.fingerprint())
        if built:
            python, lock = building.build(*relocation.inputs_of(bundle, self._folder))
            self._locks.append(lock)
        layout = Layout(**bundle["layout"])
        return Site(python, built, self._folder, layout, self._folder / "code")

    def _read(self) -> bool:
        """Output is read after the socket and told before it, so a result follows its prints."""
        found = []
        for kind, source in reversed(self._sources.items()):
            try:
                data = os.read(source.fileno(), _READ_BYTES)
            except BlockingIOError:
                continue
            except ConnectionError:
                data = b""
            if data:
                found.append((kind, data))
            else:
                self._loop.remove_reader(source)
        for kind, data in reversed(found):
            self._tell(kind, data)
        return bool(found)

    def _reap(self) -> None:
        self._loop.remove_reader(self._process.lifeline)
        self._turn, status = None, self._process.wait()
        while self._read():
            pass
        self._loop.remove_writer(self._socket)
        for source in self._sources.values():
            self._loop.remove_reader(source)
            source.close()
        self._tell("exit", describe_exit(status))
