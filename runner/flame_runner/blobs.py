"""Values as they travel: pickled with cloudpickle, with large arrays in shared memory."""

import contextlib
import io
import marshal
import pickle
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import cloudpickle

from flame_runner.errors import FlameError, FlameErrorCode
from flame_runner.segments import Segment, descriptors_are_scarce
from flame_runner.unpicklable import locate

SHARED_FROM_BYTES = 1 << 19
shares_memory = True
"""False in an executor whose driver may be on another machine."""
_pickling = threading.local()


class Hold(Protocol):
    """Keeps a stored object alive for as long as it is itself alive."""

    key: str


class Blob:
    """A value frozen when it was pickled: the pickle, then its out-of-band buffers."""

    __slots__ = ("carried", "holds", "parts")

    def __init__(self, parts: Sequence[bytes] | Segment, holds: Sequence[Hold] = ()) -> None:
        self.parts = parts
        self.holds = holds
        self.carried: Any = None
        """A back end's own copy of it, which lasts as long."""

    @property
    def size(self) -> int:
        return sum(self.parts.sizes if isinstance(self.parts, Segment) else map(len, self.parts))

    def load(self) -> Any:
        """A new copy of the value, whose arrays may be written."""
        parts = self.parts
        if isinstance(parts, Segment):
            if not descriptors_are_scarce():
                pickled, *buffers = parts.map()
                return pickle.loads(pickled, buffers=buffers)
            parts = parts.copy()
        return pickle.loads(parts[0], buffers=map(bytearray, parts[1:]))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file name from code, and with it the source from tracebacks.
        if type(value) is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def carry(hold: Hold) -> None:
    """Makes the blob that is being pickled keep a stored object alive."""
    if (holds := getattr(_pickling, "holds", None)) is not None:
        holds.append(hold)


def dumps(value: Any, name: str, on_buffer: Callable[[Any], None] | None = None) -> bytes:
    """Pickles `value`. If that fails, the error gives the path from `name` to the part at fault."""
    file = io.BytesIO()
    try:
        _Pickler(file, protocol=5, buffer_callback=on_buffer).dump(value)
    except Exception as error:
        raise FlameError(
            FlameErrorCode.INVALID_ARGUMENT,
            f"Cannot pickle {locate(value, name)}: {error}. "
            "Leave it out, or create it in the process that uses it.",
        ) from error
    return file.getvalue()


def dump(value: Any, name: str) -> Blob:
    """As `dumps`, with arrays kept out of the pickle and stored objects kept alive."""
    buffers: list[pickle.PickleBuffer] = []
    holds: list[Hold] = []
    outer, _pickling.holds = getattr(_pickling, "holds", None), holds
    try:
        pickled = dumps(value, name, buffers.append)
    finally:
        _pickling.holds = outer
    if not buffers and len(pickled) < SHARED_FROM_BYTES:
        return Blob((pickled,), holds or ())
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    if sum(map(len, parts)) >= SHARED_FROM_BYTES and shares_memory and not descriptors_are_scarce():
        with contextlib.suppress(OSError):  # Without shared memory, the socket carries it.
            return Blob(Segment.write(parts), holds)
    return Blob([bytes(part) for part in parts], holds)
