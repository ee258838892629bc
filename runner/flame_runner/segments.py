"""Shared memory that has no name: it passes between processes as a file descriptor.

The kernel frees it with its last holder, so it cannot leak, no other user can open it, and the
size of /dev/shm does not matter.
"""

import mmap
import os
import resource
import tempfile
import weakref
from collections.abc import Sequence

_ALIGNMENT = 64
_holding_descriptors: "weakref.WeakSet[object]" = weakref.WeakSet()


def descriptors_are_scarce() -> bool:
    """Whether new data should be copied instead, to leave descriptors for the program itself."""
    return len(_holding_descriptors) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def unnamed_file() -> int:
    """The descriptor of a new, empty one."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("flame")
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


class Segment:
    """Several buffers, written once and laid end to end."""

    def __init__(self, descriptor: int, sizes: Sequence[int]) -> None:
        self.descriptor = descriptor
        self.sizes = tuple(sizes)
        weakref.finalize(self, os.close, descriptor).atexit = False
        _holding_descriptors.add(self)

    @classmethod
    def write(cls, buffers: Sequence[memoryview]) -> "Segment":
        descriptor = unnamed_file()
        segment = cls(descriptor, [len(buffer) for buffer in buffers])
        *offsets, end = segment._offsets()
        os.ftruncate(descriptor, end)
        for offset, buffer in zip(offsets, buffers, strict=True):
            done = 0
            while done < len(buffer):
                done += os.pwrite(descriptor, buffer[done:], offset + done)
        return segment

    def map(self) -> list[memoryview]:
        """The buffers, copy on write: the reader may change them, and nobody else sees it."""
        *offsets, end = self._offsets()
        mapping = mmap.mmap(self.descriptor, end, access=mmap.ACCESS_COPY)
        _holding_descriptors.add(mapping)
        view = memoryview(mapping)
        return [view[at : at + size] for at, size in zip(offsets, self.sizes, strict=True)]

    def copy(self) -> list[bytes]:
        """The buffers, in memory that needs no descriptor."""
        return [bytes(buffer) for buffer in self.map()]

    def _offsets(self) -> list[int]:
        offsets = [0]
        for size in self.sizes:
            offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
        return offsets
