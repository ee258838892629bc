"""The versioned object store. It lives in the driver, and executors reach it by message."""

import functools
import threading
import uuid
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from flame_runner.blobs import Blob, Hold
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
