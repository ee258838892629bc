"""The executor process: takes calls from its driver, one at a time, until the driver hangs up."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import weakref
from collections import deque
from typing import Any

from flame_runner import blobs, objects
from flame_runner.blobs import Blob, Hold
from flame_runner.channel import Channel, Message
from flame_runner.errors import FlameError, FlameErrorCode
from flame_runner.logs import LogForwarder
from flame_runner.store import Replica
from flame_runner.tasks import ServiceHost


class _Stop(BaseException):
    """Unwinds a running call on SIGTERM, so that its clean-up runs."""


class _Lease:
    """The driver keeps an object alive once for each time that it sent a ref to it here."""

    def __init__(self, key: str, returned: deque[tuple[str, int]]) -> None:
        self.key = key
        self.count = 0
        self._returned = returned

    def __del__(self) -> None:
        self._returned.append((self.key, self.count))


class Driver:
    """The executor's side of the conversation, which is also its object store."""

    def __init__(self, channel: Channel, endpoint: str) -> None:
        self.endpoint = endpoint
        self._channel = channel
        self._leases: weakref.WeakValueDictionary[str, _Lease] = weakref.WeakValueDictionary()
        self._returned: deque[tuple[str, int]] = deque()
        self._replicas: dict[str, Replica] = {}
        self._talking = threading.Lock()
        self._sending = threading.RLock()
        """Any thread may log at any time, even while another waits for the driver's answer."""
        self._logs = LogForwarder(self._send)
        self._calling_process: int | None = None
        self.stopped = False

    def serve(self) -> None:
        host = ServiceHost()
        self._send(Message("hello", (tuple(sys.version_info[:3]), os.getpid())))
        while True:
            self._answer(host, self._receive())
            if self._returned:
                returned = [self._returned.popleft() for _ in range(len(self._returned))]
                self._send(Message("release", tuple(returned)))

    def stop(self, *_: Any) -> None:
        """Handles SIGTERM. Outside a call it raises nothing, which a finalizer would swallow."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.stopped = True
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RD)
        if self._calling_process:
            raise _Stop

    def stop_again(self, unraisable: Any) -> None:
        """As `sys.unraisablehook`, for a stop that a finalizer in the call has swallowed."""
        if unraisable.exc_type is not _Stop:
            sys.__unraisablehook__(unraisable)
            return
        signal.signal(signal.SIGTERM, self.stop)
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()

    def _answer(self, host: ServiceHost, request: Message) -> None:
        if request.kind == "call":
            self._calling_process = os.getpid()
            if self.stopped:  # The request was already on its way.
                raise _Stop
            reply = host.run(request, passing=(_Stop,))
            with self._talking:
                self._calling_process = None
                self._send(reply)
        elif request.kind == "drop":
            host.drop(*request.fields)
        elif request.kind == "logging":
            self._logs.follow(request)

    def hold(self, key: str) -> Hold | None:
        return self._leases.get(key)

    def replica(self, key: str) -> Replica:
        return self._replicas.setdefault(key, Replica())

    def put(self, prefix: str | None, blob: Blob) -> Hold:
        return self._lease(self._ask(Message("put", (prefix,), [blob])).fields[0])

    def write(self, key: str, blob: Blob, append: bool) -> int:
        return int(self._ask(Message("write", (key, append), [blob])).fields[0])

    def fetch(self, key: str, base_version: int, known: int) -> tuple[int, list[Blob]]:
        reply = self._ask(Message("fetch", (key, base_version, known)))
        return reply.fields[0], list(reply.blobs)

    def _ask(self, request: Message) -> Message:
        if self._calling_process == os.getpid():  # A forked child may find the lock held.
            with self._talking:
                if self._calling_process:
                    self._send(request)
                    while (reply := self._receive()).kind == "free":
                        pass
                    if reply.kind == "refusal":
                        raise FlameError(FlameErrorCode(reply.fields[0]), reply.fields[1])
                    return reply
        raise FlameError(
            FlameErrorCode.INVALID_STATE,
            "An executor reaches the object store only during a call, from the call's own "
            "process. Read the object in the call, and hand its value on.",
        )

    def _send(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)

    def _receive(self) -> Message:
        message = self._channel.receive()
        for blob, keys in zip(message.blobs, message.held, strict=True):
            blob.holds = [self._lease(key) for key in keys]
        if message.kind == "free":
            for key in message.fields:
                self._replicas.pop(key, None)
        return message

    def _lease(self, key: str) -> _Lease:
        lease = self._leases.get(key) or self._leases.setdefault(key, _Lease(key, self._returned))
        lease.count += 1
        return lease


def main(descriptor: str, settings: str) -> None:
    endpoint, import_path, blobs.shares_memory = json.loads(settings)
    sys.path[:] = dict.fromkeys([*import_path, *sys.path])
    del sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    driver = Driver(Channel(socket.socket(fileno=int(descriptor))), endpoint)
    objects.use_store(driver)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.signal(signal.SIGTERM, driver.stop)
    sys.unraisablehook = driver.stop_again
    with contextlib.suppress(EOFError, ConnectionError, _Stop):
        driver.serve()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Exit handlers may now run in peace.
    sys.exit(128 + signal.SIGTERM if driver.stopped else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
