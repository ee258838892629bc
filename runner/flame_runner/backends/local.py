"""Executors as processes on this machine, each joined to the driver by a socket pair."""

import contextlib
import json
import os
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from typing import IO

from flame_runner.backends import Events
from flame_runner.backends.ledger import Ledger
from flame_runner.backends.output import Relay
from flame_runner.channel import Channel, Message
from flame_runner.errors import SetupError, describe_exit
from flame_runner.processes import KeptProcess
from flame_runner.provision.job import Job
from flame_runner.provision.launch import Launch
from flame_runner.resources import Amounts, usable_cores
from flame_runner.store import DRIVER_STORE

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


class LocalBackend:
    def __init__(self, job: Job, address: str | None, resources: Amounts) -> None:
        if address:
            raise SetupError(f"The local back end takes no address, but was given {address!r}.")
        self._ledger = Ledger(resources)
        self._launch = Launch(job)

    def default_workers(self) -> int:
        return usable_cores()

    def capacity(self, resource: str) -> float:
        return self._ledger.capacity(resource)

    def start(self, name: str, needs: Amounts, events: Events) -> "LocalLink | None":
        if (gpus := self._ledger.take(needs)) is None:
            return None
        # Libraries take their own variable before OMP_NUM_THREADS, so the user's must fill those.
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, int(needs.get("cpu", 1))))
        variables = dict.fromkeys(THREAD_VARIABLES, threads) | self._launch.variables
        variables |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "FLAME_EXECUTOR": name}
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return LocalLink(
            name, self._launch, variables, events, lambda: self._ledger.give_back(needs, gpus)
        )

    def close(self) -> None:
        self._launch.close()


class LocalLink:
    def __init__(
        self,
        name: str,
        launch: Launch,
        variables: dict[str, str],
        events: Events,
        give_back: Callable[[], None],
    ) -> None:
        self._events = events
        self._give_back = give_back
        ours, theirs = socket.socketpair()
        settings = json.dumps([DRIVER_STORE.endpoint, launch.import_path])
        with theirs:
            self._process = KeptProcess(
                launch.command("-P", "-m", "flame_runner.executor", str(theirs.fileno()), settings),
                pass_fds=[theirs.fileno()],
                cwd=launch.working_folder,
                env=variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        ours.setblocking(False)
        self._channel = Channel(ours)
        self._tail: deque[str] = deque(maxlen=30)
        self._relays: dict[IO[bytes], Relay] = {}
        for stream in ("stdout", "stderr"):
            pipe = getattr(self._process.popen, stream)
            os.set_blocking(pipe.fileno(), False)
            self._relays[pipe] = Relay(name, stream, self._tail)
            events.loop.add_reader(pipe, self._relay, pipe)
        events.loop.add_reader(ours, self._read)
        events.loop.add_reader(self._process.lifeline, self._reap)

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):  # Its death is reported by the lifeline.
            if not self._channel.send(message):
                self._events.loop.add_writer(self._channel.connection, self._write)

    def stop(self, *, at_once: bool) -> None:
        self._process.stop(at_once=at_once)

    def _write(self) -> None:
        with contextlib.suppress(ConnectionError):
            if not self._channel.flush():
                return
        self._events.loop.remove_writer(self._channel.connection)

    def _read(self) -> None:
        try:
            message: Message | None = self._channel.receive()
        except BlockingIOError:
            return
        except (EOFError, ConnectionError):
            self._events.loop.remove_reader(self._channel.connection)
            return
        while message:
            if message.kind in ("result", "error"):
                self._flush_output()
            self._events.on_message(message)
            message = self._channel.buffered()

    def _relay(self, pipe: IO[bytes]) -> None:
        try:
            data = os.read(pipe.fileno(), 1 << 16)  # As much as a pipe holds.
        except BlockingIOError:
            return
        if data:
            self._relays[pipe].feed(data)
        else:
            self._events.loop.remove_reader(pipe)

    def _flush_output(self) -> None:
        """What a call printed is shown before the call is seen to end."""
        for pipe, relay in self._relays.items():
            self._relay(pipe)
            relay.flush()

    def _reap(self) -> None:
        loop = self._events.loop
        loop.remove_reader(self._process.lifeline)
        status = self._process.wait()
        self._read()
        self._flush_output()
        loop.remove_reader(self._channel.connection)
        loop.remove_writer(self._channel.connection)
        self._channel.close()
        for pipe in self._relays:
            loop.remove_reader(pipe)
            pipe.close()
        self._give_back()
        self._events.on_exit(describe_exit(status), "\n".join(self._tail))
