"""Messages as a stream of bytes, and over a Unix socket pair that also passes shared memory."""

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


class Decoder:
    """Reads frames: each a length and a pickle.

    A blob's parts are inside its message, or come ahead of it: in shared memory, whose descriptor
    rides on an empty frame, or as a frame of their own.
    """

    def __init__(self) -> None:
        self.descriptors: deque[int] = deque()
        self._incoming = bytearray()
        self._ahead: deque[list[bytes]] = deque()

    def feed(self, data: bytes) -> None:
        self._incoming += data

    def take(self) -> Message | None:
        """The next message, if all of it has come."""
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            body = self._incoming[_LENGTH.size : end]
            del self._incoming[:end]
            if not body:
                continue
            if isinstance(frame := pickle.loads(body), list):
                self._ahead.append(frame)
                continue
            kind, fields, contents, held = frame
            return Message(kind, fields, [self._blob(*content) for content in contents], held)
        return None

    def _blob(self, shared: bool, content: Sequence[Any] | None) -> Blob:
        if content is None:
            return Blob(self._ahead.popleft())
        if not shared:
            return Blob(content)
        segment = Segment(self.descriptors.popleft(), content)
        return Blob(segment.copy() if descriptors_are_scarce() else segment)


def blob_frame(blob: Blob) -> bytes:
    """A blob for another machine. It goes ahead of `bare_frame(message)`."""
    parts = blob.parts.map() if isinstance(blob.parts, Segment) else blob.parts
    return _frame([pickle.PickleBuffer(memoryview(part).toreadonly()) for part in parts])


def bare_frame(message: Message) -> bytes:
    return _message_frame(message, [(False, None)] * len(message.blobs))


def _message_frame(message: Message, contents: Sequence[tuple[bool, Any]]) -> bytes:
    held = [[hold.key for hold in blob.holds] for blob in message.blobs]
    return _frame((message.kind, message.fields, contents, held))


def _frame(content: Any) -> bytes:
    body = pickle.dumps(content, protocol=5)
    return _LENGTH.pack(len(body)) + body


class Channel(Decoder):
    """Sends and receives messages on a socket, blocking or not."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.connection = connection
        self._outgoing: deque[tuple[memoryview, Segment | None, list[int]]] = deque()
        """Data, the memory whose descriptor rides on it, and once sent, how much of it went."""
        self._is_flushing = False

    def send(self, message: Message) -> bool:
        """Queues a message and flushes."""
        contents: list[tuple[bool, Sequence[Any]]] = []
        for blob in message.blobs:
            if isinstance(blob.parts, Segment):
                self._outgoing.append((_EMPTY_FRAME, blob.parts, []))
                contents.append((True, blob.parts.sizes))
            else:
                contents.append((False, blob.parts))
        self._outgoing.append((memoryview(_message_frame(message, contents)), None, []))
        return self.flush()

    def flush(self) -> bool:
        """Sends what is queued. False means that a non-blocking socket is full for now."""
        if self._is_flushing:  # A signal handler or a finalizer has logged, amid a flush.
            return True
        try:
            self._is_flushing = True
            while self._outgoing:
                self._send_some()
        except BlockingIOError:
            return False
        finally:
            self._is_flushing = False
        return True

    def receive(self) -> Message:
        """The next message. Raises EOFError at the end, and BlockingIOError if it has not come."""
        while (message := self.take()) is None:
            data, ancillary, _, _ = self.connection.recvmsg(_READ_BYTES, _ANCILLARY_BYTES)
            for _, _, descriptors in ancillary:
                for descriptor in array.array("i", descriptors):
                    os.set_inheritable(descriptor, False)
                    self.descriptors.append(descriptor)
            if not data:
                raise EOFError
            self.feed(data)
        return message

    def close(self) -> None:
        self.connection.close()
        self._outgoing.clear()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _send_some(self) -> None:
        data, segment, sent = self._outgoing[0]
        if not sent and segment is not None:
            sent.append(socket.send_fds(self.connection, [data], [segment.descriptor]))
        elif not sent:
            # No bytecode runs between sending and noting it. A signal handler that raised there,
            # as a cancellation's does, would have these bytes sent twice.
            sent.extend(map(self.connection.send, [data]))
        if sent[0] < len(data):
            self._outgoing[0] = data[sent[0] :], None, []
        else:
            self._outgoing.popleft()
