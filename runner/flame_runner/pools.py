"""Executors as the dispatcher sees them: seats, in pools that share a queue."""

import time
from collections import deque
from collections.abc import Hashable, Iterator

from flame_runner.backends import Link
from flame_runner.calls import Call, Service
from flame_runner.errors import FlameError
from flame_runner.loans import Loans
from flame_runner.resources import Amounts

REPORT_AFTER_SECONDS = 30.0
_MAX_AFFINITY_KEYS = 10_000


class Seat:
    """A place for one executor. A replacement takes over the seat, and the calls bound to it."""

    def __init__(self, pool: "Pool", name: str) -> None:
        self.pool = pool
        self.name = name
        self.queue: deque[Call] = deque()
        self.failed_starts = 0
        self.last_bound = 0
        self.keys = 0
        """How many affinity keys are bound to it."""
        self.vacate()

    def vacate(self) -> None:
        self.link: Link | None = None
        self.ready = False
        """Whether the executor has greeted the driver, and has not been told to stop since."""
        self.stopping = False
        self.ready_since = 0.0
        self.call: Call | None = None
        self.busy_since = 0.0
        self.report_after = 0.0
        self.services: set[int] = set()
        self.closed_services: list[int] = []
        self.loans = Loans()

    def begin_wait(self) -> None:
        """Starts the clock on a call, or on the executor's start."""
        self.busy_since, self.report_after = time.monotonic(), REPORT_AFTER_SECONDS

    def stop(self, *, at_once: bool) -> None:
        if self.link:
            self.ready, self.stopping = False, True
            self.link.stop(at_once=at_once)


class Pool:
    """Executors with the same needs. With an `owner`, they serve that service alone."""

    def __init__(
        self, needs: Amounts, names: list[str], owner: Service | None = None, elastic: bool = False
    ) -> None:
        self.needs = needs
        self.owner = owner
        self.services = 0
        """How many open services use it."""
        self.seats = [Seat(self, name) for name in names]
        self.queue: deque[Call] = deque()
        self.kept_warm = len(names) if owner else 0
        self.failure: FlameError | None = None
        """Why no call can run here any more."""
        self.may_have_gaps = elastic or bool(needs)
        """Whether a seat may stay empty, so that no call should wait for it."""
        self.starved_since: float | None = None
        self.warned = False
        self._elastic = elastic
        self._bound: dict[Hashable, tuple[Seat, float]] = {}
        self._bindings = 0

    def queue_for(self, call: Call) -> deque[Call]:
        """Calls with one affinity key wait for one seat. New keys go round the seats in turn."""
        if call.affinity is None or len(self.seats) == 1:
            return self.queue
        seat, since = self._unbind(call.affinity)
        if seat and self._elastic and self._is_manned(seat):
            # An executor that has joined since takes keys over, until it has its share.
            newer = (s for s in self.seats if s.ready_since > since and s.keys < seat.keys)
            if lighter := min(filter(self._is_manned, newer), key=lambda s: s.keys, default=None):
                seat, since = lighter, time.monotonic()
        elif not (seat and self._is_manned(seat)):
            manned = filter(self._is_manned, self.seats)
            seat, since = min(manned, key=lambda s: s.last_bound, default=None), time.monotonic()
            if not seat:
                return self.queue
            seat.last_bound = self._bindings = self._bindings + 1
        self._bound[call.affinity] = seat, since
        seat.keys += 1
        if len(self._bound) > _MAX_AFFINITY_KEYS:
            self._unbind(next(iter(self._bound)))
        return seat.queue

    def reroute(self, queue: deque[Call]) -> None:
        """Places a queue's calls afresh, now that an executor has come or gone."""
        for call in [queue.popleft() for _ in range(len(queue))]:
            self.queue_for(call).append(call)

    def welcome(self) -> None:
        """Gives an executor that has just become ready its share of the calls with affinity."""
        if self.may_have_gaps and sum(seat.ready for seat in self.seats) == 1:
            self.reroute(self.queue)
        elif self._elastic:
            self.reroute(max((seat.queue for seat in self.seats), key=len))

    def demand(self) -> int:
        """How many executors it has use for. Calls that share an affinity key can use only one."""
        busy = sum(1 for seat in self.seats if seat.call or seat.queue)
        movable = sum(min(len(seat.queue), seat.keys - 1) for seat in self.seats if seat.keys)
        return max(self.kept_warm, busy + movable + len(self.queue))

    def take(self, seat: Seat) -> Call | None:
        """The next call for a seat. One that still waits for an input holds up those behind it."""
        for queue in (seat.queue, self.queue):
            while queue and queue[0].done:
                queue.popleft()
            if queue and not queue[0].awaited:
                return queue.popleft()
        return None

    def _is_manned(self, seat: Seat) -> bool:
        """On a cluster, an executor that is starting may yet wait for room, or install for long."""
        return seat.ready if self._elastic else bool(seat.link) or not self.may_have_gaps

    def _unbind(self, key: Hashable) -> tuple[Seat | None, float]:
        seat, since = self._bound.pop(key, (None, 0.0))
        if seat:
            seat.keys -= 1
        return seat, since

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
