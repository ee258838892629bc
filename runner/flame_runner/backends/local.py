"""Executors as processes on this machine, each joined to the driver by a socket pair."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from typing import IO

from flame_runner.backends import Events, executor_variables
from flame_runner.backends.ledger import ResourceLedger
from flame_runner.channel import Channel, Message
from flame_runner.errors import SetupError, describe_exit
from flame_runner.output import OutputRelay
from flame_runner.provision.job import Job
from flame_runner.provision.launch import Launch
from flame_runner.resources import Amounts, usable_cores


class LocalBackend:
    """The back end that starts executors on this machine."""

    is_elastic = False

    def __init__(self, job: Job, address: str | None, resources: Amounts) -> None:
        if address:
            raise SetupError(f"The local back end takes no address, but was given {address!r}.")
        self._ledger = ResourceLedger(resources)
        self._launch = Launch(job)

    def default_workers(self) -> int:
        return usable_cores()

    def capacity(self, resource: str) -> float:
        return self._ledger.capacity(resource)

    def has_node_for(self, needs: Amounts) -> bool:
        return True  # There is one, so its capacity says all.

    def start(self, name: str, needs: Amounts, events: Events) -> "LocalLink | None":
        if (gpus := self._ledger.take(needs)) is None:
            return None
        variables = executor_variables(name, needs)
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return LocalLink(
            name, self._launch, variables, events, lambda: self._ledger.give_back(needs, gpus)
        )

    def close(self) -> None:
        self._launch.close()


class LocalLink:
    """The driver's end of one local executor."""

    is_waiting = False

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
        self._process, ours = launch.site.start_executor(variables, shares_memory=True)
        self._channel = Channel(ours)
        self._tail: deque[str] = deque(maxlen=30)
        self._relays: dict[IO[bytes], OutputRelay] = {}
        for stream in ("stdout", "stderr"):
            pipe = getattr(self._process.popen, stream)
            os.set_blocking(pipe.fileno(), False)
            self._relays[pipe] = OutputRelay(name, stream, self._tail)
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

    def _read(self) -> bool:
        """Whether a message had come."""
        try:
            message: Message | None = self._channel.receive()
        except BlockingIOError:
            return False
        except (EOFError, ConnectionError):
            self._events.loop.remove_reader(self._channel.connection)
            return False
        while message:
            if message.kind in ("result", "error"):
                self._flush_output()
            self._events.on_message(message)
            message = self._channel.take()
        return True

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
        while self._read():  # Its last log records may say why it died.
            pass
        self._flush_output()
        loop.remove_reader(self._channel.connection)
        loop.remove_writer(self._channel.connection)
        self._channel.close()
        for pipe in self._relays:
            loop.remove_reader(pipe)
            pipe.close()
        self._give_back()
        self._events.on_exit(describe_exit(status), "\n".join(self._tail))
