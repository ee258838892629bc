"""Messages over a Unix socket pair, with shared memory passed as descriptors."""

import array
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from flame_runner.blobs import Blob
from flame_runner.segments import Segment, descriptors_are_scarce

_LENGTH = struct.Struct("<Q")
_EMPTY_FRAME = memoryview(_LENGTH.pack(0))
_READ_BYTES = 1 << 16
_ANCILLARY_BYTES = socket.CMSG_SPACE(64)


class Message(NamedTuple):
    """`fields` are plain built-in values, so that reading a message runs no user code."""

    kind: str
    fields: tuple[Any, ...] = ()
    blobs: Sequence[Blob] = ()
    held: Sequence[Sequence[str]] = ()
    """On arrival: for each blob, the keys of the stored objects that it refers to."""


class Channel:
    """Frames messages on a socket, blocking or not. Each descriptor rides on an empty frame."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._outgoing: deque[tuple[memoryview, Segment | None]] = deque()
        self._incoming = bytearray()
        self._descriptors: deque[int] = deque()

    def send(self, message: Message) -> bool:
        """Queues a message and flushes."""
        contents: list[tuple[bool, Sequence[Any]]] = []
        for blob in message.blobs:
            if isinstance(blob.parts, Segment):
                self._outgoing.append((_EMPTY_FRAME, blob.parts))
                contents.append((True, blob.parts.sizes))
            else:
                contents.append((False, blob.parts))
        held = [[hold.key for hold in blob.holds] for blob in message.blobs]
        body = pickle.dumps((message.kind, message.fields, contents, held), protocol=5)
        self._outgoing.append((memoryview(_LENGTH.pack(len(body)) + body), None))
        return self.flush()

    def flush(self) -> bool:
        """Sends what is queued. False means that a non-blocking socket is full for now."""
        while self._outgoing:
            data, segment = self._outgoing[0]
            try:
                if segment is None:
                    sent = self.connection.send(data)
                else:
                    sent = socket.send_fds(self.connection, [data], [segment.descriptor])
            except BlockingIOError:
                return False
            if sent < len(data):
                self._outgoing[0] = data[sent:], None
            else:
                self._outgoing.popleft()
        return True

    def receive(self) -> Message:
        """The next message. Raises EOFError at the end, and BlockingIOError if it has not come."""
        while (message := self.buffered()) is None:
            data, ancillary, _, _ = self.connection.recvmsg(_READ_BYTES, _ANCILLARY_BYTES)
            for _, _, descriptors in ancillary:
                for descriptor in array.array("i", descriptors):
                    os.set_inheritable(descriptor, False)
                    self._descriptors.append(descriptor)
            if not data:
                raise EOFError
            self._incoming += data
        return message

    def buffered(self) -> Message | None:
        """The next message, if all of it has already been read from the socket."""
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            body = self._incoming[_LENGTH.size : end]
            del self._incoming[:end]
            if body:
                kind, fields, contents, held = pickle.loads(body)
                return Message(kind, fields, [self._blob(*content) for content in contents], held)
        return None

    def close(self) -> None:
        self.connection.close()
        self._outgoing.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _blob(self, shared: bool, content: Sequence[Any]) -> Blob:
        if not shared:
            return Blob(content)
        segment = Segment(self._descriptors.popleft(), content)
        return Blob(segment.copy() if descriptors_are_scarce() else segment)
