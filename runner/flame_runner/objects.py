"""Object refs, and the functions that read and write through them in any process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flame_runner import blobs
from flame_runner.blobs import Blob
from flame_runner.errors import FlameError, FlameErrorCode
from flame_runner.store import DRIVER_STORE, Replica, Store

_store: Store = DRIVER_STORE
_reading = threading.RLock()


def use_store(store: Store) -> None:
    """Called once by an executor, to reach its driver's store."""
    global _store
    _store = store


def on_executor() -> bool:
    return _store is not DRIVER_STORE


@dataclass(frozen=True)
class ObjectRef:
    """Names a stored object and keeps it alive. `version` is the one at which the ref was made."""

    endpoint: str
    key: str
    version: int = 0

    def __post_init__(self) -> None:
        self.__dict__["_hold"] = _store.hold(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        if hold := self.__dict__["_hold"]:
            blobs.carry(hold)
        return ObjectRef, (self.endpoint, self.key, self.version)


def store_blob(blob: Blob, prefix: str | None = None) -> ObjectRef:
    hold = _store.put(prefix, blob)
    return ObjectRef(_store.endpoint, hold.key, 1)


def put_object(key_prefix: str, obj: Any) -> ObjectRef:
    """Stores `obj` until the Runner named by the prefix's first part closes and no ref is left."""
    if not isinstance(key_prefix, str) or not key_prefix:
        raise FlameError(
            FlameErrorCode.INVALID_ARGUMENT,
            f"The key prefix must be text such as 'my-runner/shared', not {key_prefix!r:.60}.",
        )
    return store_blob(blobs.dump(obj, "the object"), key_prefix)


def get_object(ref: ObjectRef, deserializer: Callable[[Any, list[Any]], Any] | None = None) -> Any:
    """The latest base, or `deserializer(base, deltas)`. Only what is new is fetched."""
    with _reading:
        replica = _refresh(ref)
        wanted = len(replica.blobs) if deserializer else 1
        replica.values.extend(blob.load() for blob in replica.blobs[len(replica.values) : wanted])
        base, *deltas = replica.values[:wanted]
    return deserializer(base, deltas) if deserializer else base


def copy_object(ref: ObjectRef) -> Any:
    """A copy of the latest base that is the caller's own to change."""
    with _reading:
        return _refresh(ref).blobs[0].load()


def update_object(ref: ObjectRef, obj: Any) -> ObjectRef:
    """Replaces the base and clears the deltas."""
    version = _store.write(_key(ref), blobs.dump(obj, "the object"), append=False)
    return ObjectRef(ref.endpoint, ref.key, version)


def patch_object(ref: ObjectRef, delta: Any) -> ObjectRef:
    """Appends a delta, atomically."""
    version = _store.write(_key(ref), blobs.dump(delta, "the delta"), append=True)
    return ObjectRef(ref.endpoint, ref.key, version)


def _key(ref: object) -> str:
    if not isinstance(ref, ObjectRef):
        raise FlameError(
            FlameErrorCode.INVALID_ARGUMENT,
            f"Expected an ObjectRef, not a {type(ref).__name__}. A ref that is a top-level "
            "argument arrives as its value; put it in a list to keep it a ref.",
        )
    return ref.key


def _refresh(ref: ObjectRef) -> Replica:
    replica = _store.replica(_key(ref))
    base_version, new = _store.fetch(ref.key, replica.base_version, len(replica.blobs))
    if base_version != replica.base_version:
        replica.base_version, replica.blobs, replica.values = base_version, [], []
    replica.blobs.extend(new)
    return replica
