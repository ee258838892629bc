"""Keeps pools supplied with executors, within what the back end has room for."""

import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable

from flame_runner.backends import Backend, Events
from flame_runner.calls import Service
from flame_runner.errors import ExecutorLostError, SetupError
from flame_runner.pools import Pool, Seat
from flame_runner.resources import Amounts

WAIT_SECONDS = 300.0
"""How long calls wait on a cluster that has no room at all, unless FLAME_WAIT_SECONDS is set."""
_SLOW_START_SECONDS = 10.0

log = logging.getLogger("flame")


class Staff:
    """The first pool is the shared one. Without a number of `workers`, it grows up to `most`."""

    def __init__(
        self, backend: Backend, workers: int | None, most: int, events: Callable[[Seat], Events]
    ) -> None:
        self._backend, self._events = backend, events
        self._most = most if backend.is_elastic and not workers else 0
        self._patience = _wait_seconds()
        self._numbers = itertools.count(1)
        self.workers = workers or min(backend.default_workers(), most)
        needs = {"cpu": 1.0} if backend.is_elastic else {}
        self.pools = [Pool(needs, self._names(self.workers), elastic=backend.is_elastic)]
        self.pools[0].kept_warm = self.workers

    def pool_for(self, service: Service) -> Pool:
        """Raises if its needs can never be met."""
        # A cluster with no CPUs is a head alone, which says nothing of the nodes that will join.
        is_empty = self._backend.is_elastic and not self._backend.capacity("cpu")
        if not is_empty and (error := self._shortage(service, service.executors or 1)):
            raise error
        needs = service.needs or ({} if service.executors else self.pools[0].needs)
        shared = (pool for pool in self.pools if not pool.owner and pool.needs == needs)
        pool = None if service.executors else next(shared, None)
        if pool is None:
            names = self._names(service.executors or self.workers)
            owner = service if service.executors else None
            self.pools.append(pool := Pool(needs, names, owner, self._backend.is_elastic))
        pool.services += 1
        pool.kept_warm = max(pool.kept_warm, service.warmup)
        self.fill(pool)
        return pool

    def review(self) -> None:
        """Called often: follows the cluster's size, and gives fixed services room first."""
        self.pools = [pool for pool in self.pools if not (pool.owner and is_gone(pool))]
        if self._most and (size := min(self._backend.default_workers(), self._most)) > self.workers:
            self.workers = self.pools[0].kept_warm = size
            for pool in self.pools:
                missing = 0 if pool.owner else size - len(pool.seats)
                pool.seats += [Seat(pool, name) for name in self._names(missing)]
        for pool in sorted(self.pools, key=lambda pool: pool.owner is None):
            self.fill(pool)
            if self._backend.is_elastic and not pool.failure:
                self._watch_waiting(pool)

    def fill(self, pool: Pool) -> None:
        """Starts the executors that a pool lacks, as far as resources allow."""
        vacant = [seat for seat in pool.seats if not seat.link]
        if pool.failure or not vacant:
            return
        for seat in vacant[: max(0, pool.demand() - len(pool.seats) + len(vacant))]:
            try:
                seat.link = self._backend.start(seat.name, pool.needs, self._events(seat))
            except SetupError as error:
                pool.fail(error)
                return
            except OSError as error:
                pool.fail(SetupError(f"Cannot start {seat.name}: {error}. Try fewer workers."))
                return
            if not seat.link:
                self._make_room(pool)
                return
            seat.begin_wait()

    def _names(self, count: int) -> list[str]:
        return [f"executor {next(self._numbers)}" for _ in range(count)]

    def _shortage(self, service: Service, executors: int) -> SetupError | None:
        """Why the service cannot run while the other fixed services keep what they hold."""
        held: Counter[str] = Counter()
        for pool in self.pools:
            if pool.owner not in (None, service) and not pool.failure:
                held.update({name: n * len(pool.seats) for name, n in pool.needs.items()})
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

    def _rivals(self, pool: Pool) -> list[Pool]:
        others = (other for other in self.pools if other is not pool and not other.owner)
        return [other for other in others if other.needs.keys() & pool.needs.keys()]

    def _make_room(self, pool: Pool) -> None:
        """Retires executors of other pools that hold what this one is waiting for."""
        if not pool.owner:
            if not pool.queue:
                return
            if error := self._shortage(pool.queue[0].service, _placed(pool) + 1):
                # On a cluster that has lost its nodes, what is lacking now may come back.
                if not _placed(pool) and self._backend.has_node_for(pool.needs):
                    while pool.queue:
                        pool.queue.popleft().finish(error)
                return  # Retiring others would not be enough.
        for other in self._rivals(pool):
            other.kept_warm = 0
            for seat in other.seats:
                # One in the cluster's queue goes too, or it would take the room that is made.
                idle = seat.ready or (seat.link and seat.link.is_waiting and not seat.stopping)
                if idle and not seat.call and not seat.queue and not other.queue:
                    seat.stop(at_once=False)

    def _watch_waiting(self, pool: Pool) -> None:
        """Makes room for executors in a cluster's queue, and does not let calls wait for ever."""
        waiting = any(seat.link and seat.link.is_waiting for seat in pool.seats)
        if waiting:
            self._make_room(pool)
        calls = waiting and any(not call.done for call in pool.calls())
        if not calls or any(map(_placed, [pool, *self._rivals(pool)])):
            pool.starved_since, pool.warned = None, False
            return
        pool.starved_since = pool.starved_since or time.monotonic()
        seconds = time.monotonic() - pool.starved_since
        # A place that is slow to open looks the same, so a short wait goes unremarked.
        certain = seconds > _SLOW_START_SECONDS or not self._backend.has_node_for(pool.needs)
        wanted = f"an executor ({_listed(pool.needs)})" if pool.needs else "an executor"
        if certain and not pool.warned:
            pool.warned = True
            log.warning("The cluster has no room for %s. Waiting %g s.", wanted, self._patience)
        elif certain and seconds > self._patience:
            error = ExecutorLostError(
                f"The cluster had no room for {wanted} for {self._patience:g} s. Add a node, or "
                "free one, or wait longer by setting FLAME_WAIT_SECONDS."
            )
            for call in list(pool.calls()):
                call.finish(error)


def is_gone(pool: Pool) -> bool:
    return bool(pool.failure) and not any(seat.link for seat in pool.seats)


def _listed(needs: Amounts) -> str:
    return ", ".join(f"{name}={amount:g}" for name, amount in needs.items())


def _placed(pool: Pool) -> int:
    return sum(1 for seat in pool.seats if seat.link and not seat.link.is_waiting)


def _wait_seconds() -> float:
    text = os.environ.get("FLAME_WAIT_SECONDS") or str(WAIT_SECONDS)
    try:
        return float(text)
    except ValueError:
        raise SetupError(f"FLAME_WAIT_SECONDS must be a number, not {text!r}.") from None
