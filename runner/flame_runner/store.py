"""The versioned object store. It lives in the driver, and executors reach it by message."""

import functools
import threading
import uuid
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from flame_runner.blobs import Blob, Hold
from flame_runner.channel import Message
from flame_runner.errors import FlameError, FlameErrorCode


@dataclass
class Replica:
    """What one process has fetched of an object so far, and the values it has unpickled."""

    base_version: int = 0
    blobs: list[Blob] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)


class Store(Protocol):
    """What the object functions need, in the driver or on an executor."""

    endpoint: str

    def hold(self, key: str) -> Hold | None: ...

    def replica(self, key: str) -> Replica: ...

    def put(self, prefix: str | None, blob: Blob) -> Hold:
        """Stores a new object. One with a prefix stays without refs, until its Runner closes."""

    def write(self, key: str, blob: Blob, append: bool) -> int:
        """Appends a delta or replaces the base, and returns the new version."""

    def fetch(self, key: str, base_version: int, known: int) -> tuple[int, list[Blob]]:
        """The base's version, and the blobs that a reader with `known` of that version lacks."""


class Entry:
    """A stored object: its base, then its deltas. Refs hold it, and it goes with the last."""

    def __init__(self, key: str, base: Blob) -> None:
        self.key = key
        self.blobs = [base]
        self.base_version = 1
        self.readers: dict[int, deque[str]] = {}
        """For each executor that has a replica, its list of replicas to drop."""

    @functools.cached_property
    def replica(self) -> Replica:
        """Made on demand: the garbage collector's time grows with each container that is kept."""
        return Replica()

    def __del__(self) -> None:
        for freed in self.readers.values():
            freed.append(self.key)


class DriverStore:
    """One per process, so that a ref works with every Runner in it."""

    def __init__(self) -> None:
        self.endpoint = f"flame://{uuid.uuid4().hex[:12]}"
        self._entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._named: dict[str, list[Entry]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def hold(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def entry(self, key: str) -> Entry:
        if (entry := self._entries.get(key)) is None:
            raise FlameError(
                FlameErrorCode.NOT_FOUND,
                f"There is no object {key!r}: it was freed, or belongs to another program. "
                "Keep its ObjectRef for as long as you need it.",
            )
        return entry

    def replica(self, key: str) -> Replica:
        return self.entry(key).replica

    def put(self, prefix: str | None, blob: Blob) -> Entry:
        entry = Entry(f"{prefix or 'unnamed'}/{uuid.uuid4().hex}", blob)
        with self._lock:
            self._entries[entry.key] = entry
            if prefix:
                self._named.setdefault(prefix.split("/")[0], []).append(entry)
        return entry

    def write(self, key: str, blob: Blob, append: bool) -> int:
        entry = self.entry(key)
        with self._lock:
            version = entry.base_version + len(entry.blobs)
            if append:
                entry.blobs.append(blob)
            else:
                entry.base_version, entry.blobs = version, [blob]
        return version

    def fetch(self, key: str, base_version: int, known: int) -> tuple[int, list[Blob]]:
        entry = self.entry(key)
        with self._lock:
            skipped = known if base_version == entry.base_version else 0
            return entry.base_version, entry.blobs[skipped:]

    def release_named(self, runner_name: str) -> None:
        """Leaves the objects under a Runner's name to their refs."""
        with self._lock:
            self._named.pop(runner_name, None)


DRIVER_STORE = DriverStore()


class BorrowedRefs:
    """The stored objects that one executor refers to. Each lives until its ref is returned."""

    def __init__(self) -> None:
        self.freed: deque[str] = deque()
        """Objects that are gone, whose replicas the executor can drop."""
        self._holds: dict[str, Hold] = {}
        self._counts: Counter[str] = Counter()

    def sending(self, message: Message) -> Message:
        for blob in message.blobs:
            self._lend(blob.holds)
        return message

    def received(self, message: Message) -> None:
        """Makes the blobs that came from the executor keep their objects alive."""
        for blob, keys in zip(message.blobs, message.held, strict=True):
            if keys:
                blob.holds = [entry for key in keys if (entry := DRIVER_STORE.hold(key))]

    def release(self, returned: Iterable[tuple[str, int]]) -> None:
        for key, count in returned:
            self._counts[key] -= count
            if self._counts[key] <= 0:
                del self._counts[key]
                self._holds.pop(key, None)

    def answer(self, request: Message) -> Message:
        """Serves a "put", "write" or "fetch"."""
        try:
            if request.kind == "put":
                entry = DRIVER_STORE.put(request.fields[0], request.blobs[0])
                self._lend([entry])
                return Message("answer", (entry.key,))
            if request.kind == "write":
                key, append = request.fields
                return Message("answer", (DRIVER_STORE.write(key, request.blobs[0], append),))
            DRIVER_STORE.entry(request.fields[0]).readers[id(self.freed)] = self.freed
            base_version, blobs = DRIVER_STORE.fetch(*request.fields)
            return self.sending(Message("answer", (base_version,), blobs))
        except FlameError as error:
            return Message("refusal", (int(error.code), error.message))

    def _lend(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            self._holds[hold.key] = hold
            self._counts[hold.key] += 1
