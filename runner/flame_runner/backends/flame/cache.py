"""Flame's object cache, which carries whatever is too long for a task."""

import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import flight

MOST_BYTES = 1 << 23
"""What one task moves each way. A longer message takes several, so it never fills the cache."""
_INLINE_BYTES = 1 << 11
"""The session manager keeps every task's input and output until its session is deleted."""
_DELETED_FROM_BYTES = 1 << 20
"""A shorter object just waits to be overwritten by its session's next."""
_SCHEMA = pyarrow.schema([("version", pyarrow.uint64()), ("data", pyarrow.binary())])
_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
_OPTIONS += [("grpc.max_reconnect_backoff_ms", 1000)]


class CacheError(Exception):
    """The cache did not answer, or has lost an object."""


class ObjectCache:
    """Bytes under keys of the form application/session/name.

    flamepy's own functions have no time limit, reach only the cache that the process first used,
    and keep a copy of all that they read. So this makes their Arrow Flight calls itself.
    """

    def __init__(self, endpoint: str, tls: Any, seconds: float) -> None:
        self.endpoint, self._seconds, self._was_there = endpoint, seconds, False
        roots = Path(tls.ca_file).read_bytes() if tls and tls.ca_file else None
        location = endpoint.replace("grpcs://", "grpc+tls://")
        self._client = flight.connect(location, tls_root_certs=roots, generic_options=_OPTIONS)
        self._options = flight.FlightCallOptions(timeout=seconds)

    def speaks_flight(self) -> bool:
        """Flame's cache has a protocol of its own from 0.7 on."""

        def ask() -> bool:
            try:
                self._client.list_actions(self._options)
            except pyarrow.ArrowNotImplementedError:
                return False
            return True

        return bool(self._call(ask))

    def put(self, key: str, data: bytes) -> None:
        def write() -> None:
            descriptor = flight.FlightDescriptor.for_path(key)
            writer, reader = self._client.do_put(descriptor, _SCHEMA, self._options)
            with writer:
                writer.write_batch(pyarrow.record_batch([[0], [data]], schema=_SCHEMA))
                writer.done_writing()
                reader.read()

        self._call(write)

    def get(self, key: str) -> bytes:
        ticket = flight.Ticket(f"{key}:0")
        table = self._call(lambda: self._client.do_get(ticket, self._options).read_all())
        return b"".join(table["data"].to_pylist())

    def delete(self, key: str) -> None:
        """The key may be application/session, or application/*, for all that is under it."""
        action = flight.Action("DELETE", key.encode())
        self._call(lambda: list(self._client.do_action(action, self._options)))

    def close(self) -> None:
        self._client.close()

    def send(self, key: str, value: Any) -> bytes:
        """What a task carries for this value: its pickle, or nothing if that is under `key`."""
        data = pickle.dumps(value, protocol=5)
        if len(data) <= _INLINE_BYTES:
            return data
        self.put(key, data)
        return b""

    def receive(self, key: str, carried: bytes) -> Any:
        data = carried or self.get(key)
        if len(data) >= _DELETED_FROM_BYTES:
            self.delete(key)
        return pickle.loads(data)

    def _call(self, call: Callable[[], Any]) -> Any:
        """Waits for a cache that has answered before, and is now away, as when it restarts."""
        deadline = time.monotonic() + self._seconds
        while True:
            try:
                result, self._was_there = call(), True
                return result
            except pyarrow.ArrowException as error:
                if isinstance(error.__context__, KeyboardInterrupt):  # A writer's exit hides it.
                    raise error.__context__ from None
                is_away = isinstance(error, flight.FlightUnavailableError)
                self._was_there &= not is_away or time.monotonic() < deadline
                if not (is_away and self._was_there):
                    raise self._failure(error) from None
            time.sleep(0.2)

    def _failure(self, error: Exception) -> CacheError:
        if isinstance(error, KeyError):
            return CacheError(
                f"Flame's object cache at {self.endpoint} dropped a message before it was read. "
                "Give it more eviction.max_memory, or a storage folder."
            )
        reason = str(error).partition(". gRPC client debug")[0]
        return CacheError(f"Flame's object cache at {self.endpoint} failed: {reason:.200}")
