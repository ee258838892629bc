"""The driver's account of the stored objects that one executor refers to or has copied."""

from collections import Counter, deque
from collections.abc import Iterable

from flame_runner.blobs import Hold
from flame_runner.channel import Message
from flame_runner.errors import FlameError
from flame_runner.store import DRIVER_STORE


class Loans:
    """Each ref sent to an executor keeps its object alive, until it is returned or this goes."""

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
