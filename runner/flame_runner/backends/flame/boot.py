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
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import flamepy
import grpc
from pyarrow import flight

BOUND = 4
"""The state of a worker that has entered its session."""
SURPLUS = "The session has a worker already."


class Service(flamepy.FlameService):  # type: ignore[misc]
    """Answers each task once. Flame may run one again, here or on a worker that never saw ours."""

    def __init__(self, own_id: str) -> None:
        self._id, self._session = own_id, ""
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
        if ranks and min(ranks)[1] != self._id:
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
        with self._lock:
            worker, self._worker = self._worker, None
            self._number = -1
            if worker:
                with contextlib.suppress(Exception):  # Else Flame would ask again for ever.
                    worker.close()
            session, self._session = self._session, ""
        if session:  # If its driver has died, Flame would go on giving it workers.
            closing = threading.Thread(target=close_session, args=[session], daemon=True)
            closing.start()
            closing.join(2)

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


def close_session(name: str) -> None:
    with contextlib.suppress(flamepy.FlameError):
        flamepy.close_session(name)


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
            service.on_session_leave()
            os._exit(0)
        if time.monotonic() - service.last_heard > 2 * lease:
            service.on_session_leave()


if __name__ == "__main__":
    endpoint = os.environ["FLAME_INSTANCE_ENDPOINT"]
    service = Service(Path(endpoint).stem)
    given = int(os.environ["FLAME_RL_MANAGER"]), float(os.environ["FLAME_RL_LEASE"])
    threading.Thread(target=watch, args=(service, *given), daemon=True).start()
    hidden = os.environ["FLAME_INSTANCE_ENDPOINT"] = endpoint[:-1] + "~"  # Its length is limited.
    threading.Thread(target=publish, args=(hidden, endpoint), daemon=True).start()
    flamepy.run(service)
