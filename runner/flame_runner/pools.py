"""A Runner's executors: slots, in groups that share a queue, in a pool that keeps them filled."""

import itertools
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator

from flame_runner.backends import Backend, Events, Link
from flame_runner.calls import Call, ExecutorId, Service
from flame_runner.channel import Message
from flame_runner.errors import ExecutorLostError, FlameError, SetupError
from flame_runner.resources import Amounts
from flame_runner.store import BorrowedRefs

REPORT_AFTER_SECONDS = 30.0
_MAX_AFFINITY_KEYS = 10_000


class ExecutorSlot:
    """A place for one executor. A replacement takes over the slot, and the calls bound to it."""

    def __init__(self, group: "ExecutorGroup", name: str) -> None:
        self.group = group
        self.name = name
        self.queue: deque[Call] = deque()
        self.failed_starts = 0
        self.last_bound = 0
        self.keys = 0
        """How many affinity keys are bound to it."""
        self.clear()

    def clear(self) -> None:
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
        self.borrowed = BorrowedRefs()
        self.log_settings: Message | None = None
        """Those that the executor was last sent."""

    @property
    def executor(self) -> ExecutorId | None:
        return ExecutorId(self.name, self.ready_since) if self.ready else None

    def begin_wait(self) -> None:
        """Starts the clock on a call, or on the executor's start."""
        self.busy_since, self.report_after = time.monotonic(), REPORT_AFTER_SECONDS

    def stop(self, *, at_once: bool) -> None:
        if self.link:
            self.ready, self.stopping = False, True
            self.link.stop(at_once=at_once)


class ExecutorGroup:
    """Executors with the same needs. With an `owner`, they serve that service alone."""

    def __init__(
        self, needs: Amounts, names: list[str], owner: Service | None = None, elastic: bool = False
    ) -> None:
        self.needs = needs
        self.owner = owner
        self.services = 0
        """How many open services use it."""
        self.slots = [ExecutorSlot(self, name) for name in names]
        self.queue: deque[Call] = deque()
        self.kept_warm = len(names) if owner else 0
        self.failure: FlameError | None = None
        """Why no call can run here any more."""
        self.may_have_gaps = elastic or bool(needs)
        """Whether a slot may stay empty, so that no call should wait for it."""
        self.starved_since: float | None = None
        self.warned = False
        self._elastic = elastic
        self._bound: dict[Hashable, tuple[ExecutorSlot, float]] = {}
        self._bindings = 0

    def queue_for(self, call: Call) -> deque[Call]:
        """Calls with one affinity key wait for one slot. New keys go round the slots in turn."""
        if isinstance(call.affinity, ExecutorId):
            return next(slot.queue for slot in self.slots if slot.name == call.affinity.name)
        if call.affinity is None or len(self.slots) == 1:
            return self.queue
        slot, since = self._unbind(call.affinity)
        if slot and self._elastic and self._has_executor(slot):
            # An executor that has joined since takes keys over, until it has its share.
            newer = (s for s in self.slots if s.ready_since > since and s.keys < slot.keys)
            if lighter := min(
                filter(self._has_executor, newer), key=lambda s: s.keys, default=None
            ):
                slot, since = lighter, time.monotonic()
        elif not (slot and self._has_executor(slot)):
            filled = filter(self._has_executor, self.slots)
            slot, since = min(filled, key=lambda s: s.last_bound, default=None), time.monotonic()
            if not slot:
                return self.queue
            slot.last_bound = self._bindings = self._bindings + 1
        self._bound[call.affinity] = slot, since
        slot.keys += 1
        if len(self._bound) > _MAX_AFFINITY_KEYS:
            self._unbind(next(iter(self._bound)))
        return slot.queue

    def reroute(self, queue: deque[Call]) -> None:
        """Places a queue's calls afresh, now that an executor has come or gone."""
        for call in [queue.popleft() for _ in range(len(queue))]:
            self.queue_for(call).append(call)

    def rebalance(self) -> None:
        """Gives an executor that has just become ready its share of the calls with affinity."""
        if self.may_have_gaps and sum(slot.ready for slot in self.slots) == 1:
            self.reroute(self.queue)
        elif self._elastic:
            self.reroute(max((slot.queue for slot in self.slots), key=len))

    def demand(self) -> int:
        """How many executors it has use for. Calls that share an affinity key can use only one."""
        busy = sum(1 for slot in self.slots if slot.call or slot.queue)
        movable = sum(min(len(slot.queue), slot.keys - 1) for slot in self.slots if slot.keys)
        return max(self.kept_warm, busy + movable + len(self.queue))

    def take(self, slot: ExecutorSlot) -> Call | None:
        """The next call for a slot. One that still waits for an input holds up those behind it."""
        for queue in (slot.queue, self.queue):
            while queue and queue[0].done:
                queue.popleft()
            if queue and not queue[0].awaited:
                return queue.popleft()
        return None

    def _has_executor(self, slot: ExecutorSlot) -> bool:
        """On a cluster, an executor that is starting may yet wait for room, or install for long."""
        return slot.ready if self._elastic else bool(slot.link) or not self.may_have_gaps

    def _unbind(self, key: Hashable) -> tuple[ExecutorSlot | None, float]:
        slot, since = self._bound.pop(key, (None, 0.0))
        if slot:
            slot.keys -= 1
        return slot, since

    def calls(self) -> Iterator[Call]:
        yield from self.queue
        for slot in self.slots:
            yield from slot.queue
            if slot.call:
                yield slot.call

    def fail(self, error: FlameError) -> None:
        """Ends every call, present and future, and lets the executors go."""
        self.failure = self.failure or error
        for call in list(self.calls()):
            call.finish(self.failure)
        self.queue.clear()
        for slot in self.slots:
            slot.queue.clear()
            slot.stop(at_once=False)


WAIT_SECONDS = 300.0
"""How long calls wait on a cluster that has no room at all, unless FLAME_WAIT_SECONDS is set."""
_SLOW_START_SECONDS = 10.0

log = logging.getLogger("flame")


class ExecutorPool:
    """All of a Runner's executors, kept supplied within what the back end has room for.

    The first group is the shared one. Without a number of `workers`, it grows up to `most`.
    """

    def __init__(
        self,
        backend: Backend,
        workers: int | None,
        most: int,
        events: Callable[[ExecutorSlot], Events],
    ) -> None:
        self._backend, self._events = backend, events
        self._most = most if backend.is_elastic and not workers else 0
        self._patience = _wait_seconds()
        self._numbers = itertools.count(1)
        self.workers = workers or min(backend.default_workers(), most)
        needs = {"cpu": 1.0} if backend.is_elastic else {}
        self.groups = [ExecutorGroup(needs, self._names(self.workers), elastic=backend.is_elastic)]
        self.groups[0].kept_warm = self.workers

    def group_for(self, service: Service) -> ExecutorGroup:
        """Raises if its needs can never be met."""
        # A cluster with no CPUs is a head alone, which says nothing of the nodes that will join.
        is_empty = self._backend.is_elastic and not self._backend.capacity("cpu")
        if not is_empty and (error := self._shortage(service, service.executors or 1)):
            raise error
        needs = service.needs or ({} if service.executors else self.groups[0].needs)
        shared = (group for group in self.groups if not group.owner and group.needs == needs)
        group = None if service.executors else next(shared, None)
        if group is None:
            names = self._names(service.executors or self.workers)
            owner = service if service.executors else None
            self.groups.append(
                group := ExecutorGroup(needs, names, owner, self._backend.is_elastic)
            )
        group.services += 1
        group.kept_warm = max(group.kept_warm, service.warmup)
        self.fill(group)
        return group

    def review(self) -> None:
        """Called often: follows the cluster's size, and gives fixed services room first."""
        self.groups = [group for group in self.groups if not (group.owner and is_gone(group))]
        if self._most and (size := min(self._backend.default_workers(), self._most)) > self.workers:
            self.workers = self.groups[0].kept_warm = size
            for group in self.groups:
                missing = 0 if group.owner else size - len(group.slots)
                group.slots += [ExecutorSlot(group, name) for name in self._names(missing)]
        for group in sorted(self.groups, key=lambda group: group.owner is None):
            self.fill(group)
            if self._backend.is_elastic and not group.failure:
                self._watch_waiting(group)

    def fill(self, group: ExecutorGroup) -> None:
        """Starts the executors that a group lacks, as far as resources allow."""
        vacant = [slot for slot in group.slots if not slot.link]
        if group.failure or not vacant:
            return
        for slot in vacant[: max(0, group.demand() - len(group.slots) + len(vacant))]:
            try:
                slot.link = self._backend.start(slot.name, group.needs, self._events(slot))
            except SetupError as error:
                group.fail(error)
                return
            except OSError as error:
                group.fail(SetupError(f"Cannot start {slot.name}: {error}. Try fewer workers."))
                return
            if not slot.link:
                self._make_room(group)
                return
            slot.begin_wait()

    def _names(self, count: int) -> list[str]:
        return [f"executor {next(self._numbers)}" for _ in range(count)]

    def _shortage(self, service: Service, executors: int) -> SetupError | None:
        """Why the service cannot run while the other fixed services keep what they hold."""
        held: Counter[str] = Counter()
        for group in self.groups:
            if group.owner not in (None, service) and not group.failure:
                held.update({name: n * len(group.slots) for name, n in group.needs.items()})
        for name, amount in service.needs.items():
            total = self._backend.capacity(name)
            if amount * executors > total - held[name] + 1e-9:
                taken = f", of which fixed services hold {held[name]:g}" if held[name] else ""
                return SetupError(
                    f"{service.name} needs {name}={amount * executors:g}, but there is "
                    f"{total:g} in all{taken}. Ask for less, or declare more with "
                    f"Runner(resources={{{name!r}: ...}})."
                )
        if service.needs and not self._backend.has_node_for(service.needs):
            needs = _listed(service.needs)
            return SetupError(f"{service.name} needs {needs}, which no node has. Ask for less.")
        return None

    def _competitors(self, group: ExecutorGroup) -> list[ExecutorGroup]:
        others = (other for other in self.groups if other is not group and not other.owner)
        return [other for other in others if other.needs.keys() & group.needs.keys()]

    def _make_room(self, group: ExecutorGroup) -> None:
        """Retires executors of other groups that hold what this one is waiting for."""
        if not group.owner:
            if not group.queue:
                return
            if error := self._shortage(group.queue[0].service, _placed(group) + 1):
                # On a cluster that has lost its nodes, what is lacking now may come back.
                if not _placed(group) and self._backend.has_node_for(group.needs):
                    while group.queue:
                        group.queue.popleft().finish(error)
                return  # Retiring others would not be enough.
        for other in self._competitors(group):
            other.kept_warm = 0
            for slot in other.slots:
                # One in the cluster's queue goes too, or it would take the room that is made.
                idle = slot.ready or (slot.link and slot.link.is_waiting and not slot.stopping)
                if idle and not slot.call and not slot.queue and not other.queue:
                    slot.stop(at_once=False)

    def _watch_waiting(self, group: ExecutorGroup) -> None:
        """Makes room for executors in a cluster's queue, and does not let calls wait for ever."""
        waiting = any(slot.link and slot.link.is_waiting for slot in group.slots)
        if waiting:
            self._make_room(group)
        calls = waiting and any(not call.done for call in group.calls())
        if not calls or any(map(_placed, [group, *self._competitors(group)])):
            group.starved_since, group.warned = None, False
            return
        group.starved_since = group.starved_since or time.monotonic()
        seconds = time.monotonic() - group.starved_since
        # A place that is slow to open looks the same, so a short wait goes unremarked.
        certain = seconds > _SLOW_START_SECONDS or not self._backend.has_node_for(group.needs)
        wanted = f"an executor ({_listed(group.needs)})" if group.needs else "an executor"
        if certain and not group.warned:
            group.warned = True
            log.warning("The cluster has no room for %s. Waiting %g s.", wanted, self._patience)
        elif certain and seconds > self._patience:
            error = ExecutorLostError(
                f"The cluster had no room for {wanted} for {self._patience:g} s. Add a node, or "
                "free one, or wait longer by setting FLAME_WAIT_SECONDS."
            )
            for call in list(group.calls()):
                call.finish(error)


def is_gone(group: ExecutorGroup) -> bool:
    return bool(group.failure) and not any(slot.link for slot in group.slots)


def _listed(needs: Amounts) -> str:
    return ", ".join(f"{name}={amount:g}" for name, amount in needs.items())


def _placed(group: ExecutorGroup) -> int:
    return sum(1 for slot in group.slots if slot.link and not slot.link.is_waiting)


def _wait_seconds() -> float:
    text = os.environ.get("FLAME_WAIT_SECONDS") or str(WAIT_SECONDS)
    try:
        return float(text)
    except ValueError:
        raise SetupError(f"FLAME_WAIT_SECONDS must be a number, not {text!r}.") from None
