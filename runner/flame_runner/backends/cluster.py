"""What the back ends for clusters share: following the nodes, and a host for each executor."""

import concurrent.futures
import logging
import threading
import time
from abc import ABC, abstractmethod
from typing import Any, Generic

from flame_runner.backends import Events, executor_variables
from flame_runner.backends.remote import HostT, RemoteLink
from flame_runner.resources import Amounts

_POLL_SECONDS = 1.0
_PLACING_SECONDS = 2.0
"""How long a host may go unplaced before other jobs are taken to hold its room."""
_LEAVING_SECONDS = 5.0

log = logging.getLogger("flame")


class ClusterBackend(ABC, Generic[HostT]):
    """A subclass connects to its engine, and then calls `__init__`."""

    is_elastic = True
    _link_class: type[RemoteLink[Any]]

    def __init__(self, declared: Amounts, free_cpus: int) -> None:
        self._declared, self._workers = declared, free_cpus
        self._nodes = self._live_nodes()
        self._links: list[RemoteLink[HostT]] = []
        self._spare: list[HostT] = []
        self._leaving: dict[concurrent.futures.Future[list[str]], HostT] = {}
        self._closed = False
        self._wake = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="flame-nodes", daemon=True)
        self._watcher.start()

    def default_workers(self) -> int:
        """The CPUs that were free at the start, and those that the cluster has gained since."""
        return max(1, self._workers)

    def capacity(self, resource: str) -> float:
        """What is declared counts too: an autoscaler may yet add it."""
        present = sum(node.get(resource, 0) for node in self._nodes.values())
        return max(present, self._declared.get(resource, 0))

    def has_node_for(self, needs: Amounts) -> bool:
        unsure = {name: n for name, n in needs.items() if n > self._declared.get(name, 0)}
        nodes = self._nodes.values()
        return any(all(node.get(k, 0) >= n for k, n in unsure.items()) for node in nodes)

    def start(self, name: str, needs: Amounts, events: Events) -> RemoteLink[HostT] | None:
        """Where there is no room, the host waits in the engine's queue."""
        self._links = [link for link in self._links if link.is_live]
        if spares := [host for host in self._spare if host.needs == needs]:
            self._spare.remove(host := spares[0])
        else:
            host = self._new_host(dict(needs))
            host.due = time.monotonic() + (_PLACING_SECONDS if self._fits(needs) else 0)

        def on_end(is_sound: bool) -> None:
            if is_sound:  # A replacement, if one is wanted, is started before the loop turns.
                self._spare.append(host)
                events.loop.call_soon(self._dismiss_spares)
            else:
                host.release()

        link = self._link_class(name, host, executor_variables(name, needs), events, on_end)
        self._links.append(link)
        return link

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        try:
            self._dismiss_spares()
            self._watcher.join(_LEAVING_SECONDS)
            self._collect_leavers(_LEAVING_SECONDS if self._is_connected() else 0)
            for host in list(self._leaving.values()):
                host.release()
        finally:
            self._leaving.clear()
            self._disconnect()

    @abstractmethod
    def _live_nodes(self) -> dict[str, Amounts]:
        """What each node has in all, by our names. It may block."""

    @abstractmethod
    def _new_host(self, needs: dict[str, float]) -> HostT: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _is_connected(self) -> bool:
        """False once the program has ended the connection under us."""
        return True

    def _fits(self, needs: Amounts) -> bool:
        """Whether the cluster has this, beside what our own executors hold."""
        placed = (link for link in self._links if link.is_live and not link.is_waiting)
        held = [needs, *(link.host.needs for link in placed)]
        return all(sum(h.get(k, 0) for h in held) <= self.capacity(k) + 1e-9 for k in needs)

    def _dismiss_spares(self) -> None:
        while self._spare and self._is_connected():
            host = self._spare.pop()
            self._leaving[farewell := host.leave()] = host
            farewell.add_done_callback(lambda _: self._wake.set())  # Its room is wanted.

    def _collect_leavers(self, seconds: float) -> None:
        for farewell in concurrent.futures.wait(list(self._leaving), seconds).done:
            if host := self._leaving.pop(farewell, None):
                for note in () if farewell.exception() else farewell.result():
                    log.warning("On %s: %s", host.node, note)
                host.release()

    def _watch(self) -> None:
        """In a thread of its own, since asking the engine blocks."""
        most = self.capacity("cpu")
        while not self._closed and self._is_connected():
            self._collect_leavers(0)
            self._nodes = self._live_nodes()
            if (total := self.capacity("cpu")) > most:
                self._workers, most = self._workers + int(total - most), total
            self._wake.wait(_POLL_SECONDS)
            self._wake.clear()
        for link in self._links:
            link.abandon()
