"""The program of a Flame worker. It travels as text, to nodes that have only Python and flamepy.

A task's input is its number, a newline and a body. Task 0 is answered with the worker's Python
version, in JSON. Only then does the next bring flame-rl's code, whose Worker takes all the rest.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import flamepy
import grpc
from flamepy.proto.types_pb2 import TaskResult
from pyarrow import flight

BOUND, UNBINDING = 4, 5
"""The states of a worker that has entered its session, and of one that is leaving it."""
SURPLUS = "The session has a worker already."
TASK_RUNS = "running tasks"
"""In Flame's refusal to close a session."""
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 1000)]


class Service(flamepy.FlameService):  # type: ignore[misc]
    """Answers each task once. Flame may run one again, here or on a worker that never saw ours."""

    def __init__(self, endpoint: Path) -> None:
        self.id, self.endpoint, self._session = endpoint.stem, endpoint, ""
        self.has_left = threading.Event()
        self._lock = threading.Lock()
        self._number, self._output = -1, b""
        self._worker: Any = None
        self.last_heard = time.monotonic()

    def on_session_enter(self, context: Any) -> None:
        """Flame's drf policy binds idle workers past `max_instances`. Such a one refuses."""
        bound = (x for x in flamepy.list_executors() if x.status.session_id == context.session_id)
        ranks = [
            (each.status.state != BOUND, each.metadata.id)
            for each in bound
            if each.status.state <= BOUND
        ]
        if ranks and min(ranks)[1] != self.id:
            raise RuntimeError(SURPLUS)
        self._session = context.session_id

    def on_task_invoke(self, context: Any) -> bytes:
        heading, _, body = context.input.partition(b"\n")
        with self._lock:
            self.last_heard, self._session = time.monotonic(), context.session_id
            if int(heading) > self._number + 1:
                raise RuntimeError("Flame has replaced the worker")
            if int(heading) == self._number + 1:
                self._output = self._answer(int(heading), body, context.session_id)
                self._number += 1
            return self._output

    def on_session_leave(self) -> None:
        self.endpoint.unlink(missing_ok=True)  # The next worker may be given this name.
        self.end_session(has_manager=True)
        self.has_left.set()

    def end_session(self, *, has_manager: bool) -> None:
        """Ends the executor, and closes the session."""
        with self._lock:
            worker, self._worker = self._worker, None
            self._number = -1
            if worker:
                with contextlib.suppress(Exception):  # Else Flame would ask again for ever.
                    worker.close()
            session, self._session = self._session, ""
        if session:  # If its driver has died, Flame would go on giving it workers.
            closing = threading.Thread(target=self._close, args=[session, has_manager], daemon=True)
            closing.start()
            closing.join(2)

    def _close(self, session: str, has_manager: bool) -> None:
        endpoint = flamepy.FlameContext().endpoint
        while True:
            try:
                flamepy.close_session(session)
                return
            except flamepy.FlameError as error:
                if has_manager or TASK_RUNS not in error.message:
                    return
            fail_task(endpoint, self.id, "its executor manager has died")
            time.sleep(0.05)

    def _answer(self, number: int, body: bytes, session: str) -> bytes:
        if number == 0:
            greeting = {"node": socket.gethostname(), "python": sys.version_info[:2]}
            return json.dumps(greeting).encode()
        if not self._worker:
            try:
                self._worker = board(body.decode(), session)
            except Exception as error:
                return f"{type(error).__name__}: {error}".encode()
            return b"boarded"
        return self._worker.answer(body)  # type: ignore[no-any-return]


def fail_task(endpoint: str, worker: str, reason: str) -> None:
    """Ends a worker's running task. A manager that has restarted never would."""
    result = TaskResult(return_code=-1, message=reason)
    _report(endpoint, "CompleteTask", worker.encode(), result.SerializeToString())


def unbind(endpoint: str, worker: str) -> None:
    """Has Flame tell a worker's executor manager, once more, to free it."""
    _report(endpoint, "UnbindExecutor", worker.encode())


def _report(endpoint: str, call: str, *fields: bytes) -> None:
    """Makes a call in place of an executor manager, if Flame can be reached.

    Managers report to the port after that of `endpoint`. flamepy lacks their protocol, so the
    request is encoded here: each field is its number and type, a length under 128, and its bytes.
    """
    request = b""
    for number, field in enumerate(fields, start=1):
        request += bytes([number << 3 | 2, len(field)]) + field
    url = urlsplit(endpoint)
    host = url.netloc.removesuffix(f":{url.port}")
    target = f"{host}:{(url.port or 8080) + 1}"
    with (
        open_channel(target, url.scheme == "https", flamepy.FlameContext().tls) as channel,
        contextlib.suppress(grpc.RpcError),
    ):
        channel.unary_unary(f"/flame.v1.Backend/{call}")(request, timeout=1)


def open_channel(target: str, is_secure: bool, tls: Any) -> Any:
    """A gRPC channel to HOST:PORT of the session manager."""
    if not is_secure:
        return grpc.insecure_channel(target, _OPTIONS)
    roots = Path(tls.ca_file).read_bytes() if tls and tls.ca_file else None
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), _OPTIONS)


def board(key: str, session: str) -> Any:
    """Imports enough from the job's archive to unpack it, and then the rest from the files."""

    def load(path: Path, module: str) -> Any:
        for name in [name for name in sys.modules if name.startswith("flame_runner")]:
            del sys.modules[name]
        sys.path.insert(0, str(path))
        try:
            return importlib.import_module(f"flame_runner.{module}")
        finally:
            sys.path.remove(str(path))

    bundle = pickle.loads(download(key))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "job.zip")
        path.write_bytes(bundle["own_code"])
        folder, lock = load(path, "node").unpack(bundle)
    prefix = f"{key.partition('/')[0]}/{session}"
    return load(folder / "flame", "backends.flame.worker").Worker(bundle, folder, lock, prefix)


def download(key: str) -> bytes:
    context = flamepy.FlameContext()
    tls, location = context.cache_tls, context.cache_endpoint.replace("grpcs://", "grpc+tls://")
    roots = Path(tls.ca_file).read_bytes() if tls and tls.ca_file else None
    with flight.connect(location, tls_root_certs=roots) as cache:
        return b"".join(cache.do_get(flight.Ticket(f"{key}:0")).read_all()["data"].to_pylist())


def publish(hidden: str, endpoint: str) -> None:
    """Flame connects as soon as the socket's file exists, so that must already be listening."""
    while not os.path.exists(hidden):
        time.sleep(0.005)
    with grpc.insecure_channel(f"unix://{hidden}") as channel:
        grpc.channel_ready_future(channel).result()
    os.replace(hidden, endpoint)


def watch(service: Service, manager: int, lease: float) -> None:
    """Flame ends a worker that gets no tasks, unless its manager has died or been cut off."""
    while True:
        time.sleep(0.5)
        try:
            os.kill(manager, 0)
        except ProcessLookupError:
            # The next manager would take this socket for that of its own worker, and fail to bind.
            service.endpoint.unlink(missing_ok=True)
            service.end_session(has_manager=False)
            os._exit(0)
        if time.monotonic() - service.last_heard > 2 * lease:
            service.end_session(has_manager=True)


def end_after_leaving(service: Service) -> None:
    """Flame ends a worker that has left, unless its session manager has restarted meanwhile."""
    service.has_left.wait()
    while True:
        time.sleep(1)
        with contextlib.suppress(flamepy.FlameError):
            own = [each for each in flamepy.list_executors() if each.metadata.id == service.id]
            if not own or own[0].status.state != UNBINDING:  # Until then it may be asked again.
                os.killpg(0, signal.SIGTERM)  # With the shell that would start it again.


if __name__ == "__main__":
    os.getcwd()  # Fails if Flame has given this worker up. Its socket's name is then another's.
    endpoint = os.environ["FLAME_INSTANCE_ENDPOINT"]
    service = Service(Path(endpoint))
    manager, lease = int(os.environ["FLAME_RL_MANAGER"]), float(os.environ["FLAME_RL_LEASE"])
    threading.Thread(target=watch, args=(service, manager, lease), daemon=True).start()
    threading.Thread(target=end_after_leaving, args=[service], daemon=True).start()
    hidden = os.environ["FLAME_INSTANCE_ENDPOINT"] = endpoint[:-1] + "~"  # Its length is limited.
    threading.Thread(target=publish, args=(hidden, endpoint), daemon=True).start()
    flamepy.run(service)
