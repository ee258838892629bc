"""Executors on a Flame cluster, each an ordinary executor process inside a thin worker."""

import logging
import time

import flamepy

from flame_runner.backends import Events
from flame_runner.backends.cluster import ClusterBackend
from flame_runner.backends.flame.application import Application
from flame_runner.backends.flame.cache import CacheError
from flame_runner.backends.flame.link import FlameLink
from flame_runner.backends.flame.session import Session
from flame_runner.backends.remote import RemoteLink
from flame_runner.errors import SetupError
from flame_runner.provision import bundle
from flame_runner.provision.job import Job
from flame_runner.resources import Amounts

_COUNTED = ("cpu", "memory", "gpu")
"""What Flame knows of. Any other resource is as the Runner declares it, and is counted here."""
_NODE_READY = 1
_CLOSING_SECONDS = 12.0

log = logging.getLogger("flame")


class FlameBackend(ClusterBackend[Session]):
    """The back end that starts executors on a Flame cluster."""

    _link_class = FlameLink

    def __init__(self, job: Job, address: str | None, resources: Amounts) -> None:
        self._application = application = Application(bundle.pack(job), address)
        self._sessions: list[Session] = []
        self._is_reachable, self._has_warned = True, False
        try:
            try:
                application.register()
                application.remove_expired()
                super().__init__(resources, self._free_cpus())
            except CacheError as error:
                raise SetupError(str(error)) from None
            except flamepy.FlameError as error:
                raise SetupError(f"Flame at {application.client.addr} {error.message}") from None
        except BaseException:
            application.close()
            raise

    def start(self, name: str, needs: Amounts, events: Events) -> RemoteLink[Session] | None:
        held = [needs, *(link.host.needs for link in self._links if link.is_live)]
        for resource in needs.keys() - _COUNTED:
            if sum(each.get(resource, 0) for each in held) > self.capacity(resource) + 1e-9:
                return None
        if any(needs.get(resource, 0) % 1 for resource in ("cpu", "gpu")) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Flame reserves whole CPUs and GPUs, so each executor that asks for a share takes "
                "a whole one. Those that do not fit wait for room."
            )
        return super().start(name, needs, events)

    def _free_cpus(self) -> int:
        """Not counting the workers of closed sessions, which are on their way out."""
        client = self._application.client
        in_use = {session.id for session in self._application.open_sessions()}
        taken = [
            e.spec.resreq.cpu for e in client.list_executors() if e.status.session_id in in_use
        ]
        return int(sum(node["cpu"] for node in self._live_nodes().values()) - sum(taken))

    def _live_nodes(self) -> dict[str, Amounts]:
        client = self._application.client
        try:
            nodes = client.list_nodes()
        except flamepy.FlameError as error:
            if self._is_reachable:
                log.warning("Flame at %s does not answer: it %.300s", client.addr, error.message)
            self._is_reachable = False
            return {}
        self._is_reachable = True
        return {
            node.metadata.name: {name: getattr(node.status.allocatable, name) for name in _COUNTED}
            for node in nodes
            if node.status.state == _NODE_READY
        }

    def _new_host(self, needs: dict[str, float]) -> Session:
        session = Session(self._application, needs)
        self._sessions = [*(s for s in self._sessions if s.thread.is_alive()), session]
        return session

    def _disconnect(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        self._application.closing.set()
        for session in self._sessions:
            session.release()
        for session in self._sessions:
            session.thread.join(max(0, deadline - time.monotonic()))
        self._application.close()
