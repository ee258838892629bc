"""Passes what an executor prints on to the driver's own streams, line by line."""

import contextlib
import sys
from collections import deque

_LONGEST_LINE = 1 << 16


def write_marked(executor: str, stream_name: str, lines: list[str]) -> None:
    """Writes lines to the driver's "stdout" or "stderr", each after its executor's name."""
    # Looked up each time: notebooks and progress displays swap the streams.
    stream = getattr(sys, stream_name)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Closed, or None.
        stream.write("".join(f"[{executor}] {line}\n" for line in lines))
        stream.flush()


class OutputRelay:
    """One stream of one executor. `tail` keeps the last lines, for an account of its death."""

    def __init__(self, executor: str, stream: str, tail: deque[str]) -> None:
        self._executor = executor
        self._stream = stream
        self._tail = tail
        self._partial = b""

    def feed(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        self._write(lines)
        if len(self._partial) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._partial:
            self._write([self._partial])
            self._partial = b""

    def _write(self, lines: list[bytes]) -> None:
        texts = [line.decode(errors="replace") for line in lines]
        self._tail.extend(texts)
        write_marked(self._executor, self._stream, texts)
