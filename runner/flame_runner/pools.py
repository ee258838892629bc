"""Executors as the dispatcher sees them: seats, in pools that share a queue."""

from collections import deque
from collections.abc import Hashable, Iterator

from flame_runner.backends import Link
from flame_runner.calls import Call, Service
from flame_runner.errors import FlameError
from flame_runner.loans import Loans
from flame_runner.resources import Amounts

_MAX_AFFINITY_KEYS = 10_000


class Seat:
    """A place for one executor. A replacement takes over the seat, and the calls bound to it."""

    def __init__(self, pool: "Pool", name: str) -> None:
        self.pool = pool
        self.name = name
        self.queue: deque[Call] = deque()
        self.failed_starts = 0
        self.last_bound = 0
        self.vacate()

    def vacate(self) -> None:
        self.link: Link | None = None
        self.ready = False
        """Whether the executor has greeted the driver, and has not been told to stop since."""
        self.stopping = False
        self.call: Call | None = None
        self.busy_since = 0.0
        self.report_after = 0.0
        self.services: set[int] = set()
        self.closed_services: list[int] = []
        self.loans = Loans()

    def stop(self, *, at_once: bool) -> None:
        if self.link:
            self.ready, self.stopping = False, True
            self.link.stop(at_once=at_once)


class Pool:
    """Executors with the same needs. With an `owner`, they serve that service alone."""

    def __init__(self, needs: Amounts, names: list[str], owner: Service | None = None) -> None:
        self.needs = needs
        self.owner = owner
        self.seats = [Seat(self, name) for name in names]
        self.queue: deque[Call] = deque()
        self.kept_warm = len(names) if owner or not needs else 0
        self.failure: FlameError | None = None
        """Why no call can run here any more."""
        self._bound: dict[Hashable, Seat] = {}
        self._bindings = 0

    def queue_for(self, call: Call) -> deque[Call]:
        """Calls with one affinity key wait for one seat. New keys go round the seats in turn."""
        if call.affinity is None or len(self.seats) == 1:
            return self.queue
        seat = self._bound.pop(call.affinity, None)
        if seat is None or (self.needs and not seat.link):
            seats = [s for s in self.seats if s.link or not self.needs]
            if not seats:
                return self.queue
            seat = min(seats, key=lambda s: s.last_bound)
            seat.last_bound = self._bindings = self._bindings + 1
        self._bound[call.affinity] = seat
        if len(self._bound) > _MAX_AFFINITY_KEYS:
            del self._bound[next(iter(self._bound))]
        return seat.queue

    def take(self, seat: Seat) -> Call | None:
        """The next call for a seat. One that still waits for an input holds up those behind it."""
        for queue in (seat.queue, self.queue):
            while queue and queue[0].done:
                queue.popleft()
            if queue and all(source.done for source in queue[0].inputs.values()):
                return queue.popleft()
        return None

    def calls(self) -> Iterator[Call]:
        yield from self.queue
        for seat in self.seats:
            yield from seat.queue
            if seat.call:
                yield seat.call

    def fail(self, error: FlameError) -> None:
        """Ends every call, present and future, and lets the executors go."""
        self.failure = self.failure or error
        for call in list(self.calls()):
            call.finish(self.failure)
        self.queue.clear()
        for seat in self.seats:
            seat.queue.clear()
            seat.stop(at_once=False)
