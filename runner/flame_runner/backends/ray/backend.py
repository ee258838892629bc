"""Executors on a Ray cluster, each an ordinary executor process inside a thin actor."""

import contextlib
import logging
import threading
import time
from typing import Any

import ray
from ray.exceptions import RayError

from flame_runner.backends import Events, executor_variables
from flame_runner.backends.ray import connection
from flame_runner.backends.ray.actor import actor_class
from flame_runner.backends.ray.link import ExecutorActor, RayLink
from flame_runner.errors import SetupError
from flame_runner.provision import bundle
from flame_runner.provision.job import Job
from flame_runner.resources import Amounts

_RAY_NAMES = {"cpu": "CPU", "gpu": "GPU"}
_POLL_SECONDS = 1.0
_PLACING_SECONDS = 2.0
"""How long an actor may go unplaced before other jobs are taken to hold its room."""
_LEAVING_SECONDS = 5.0

log = logging.getLogger("flame")


class RayBackend:
    """The back end that starts executors on a Ray cluster."""

    is_elastic = True

    def __init__(self, job: Job, address: str | None, resources: Amounts) -> None:
        packed = bundle.pack(job)
        connection.attach(address)
        try:
            self._bundle = ray.put(packed)
            self._declared = resources
            self._nodes = _live_nodes()
            self._workers = int(ray.available_resources().get("CPU", 0))
        except BaseException:
            connection.detach()
            raise
        self._links: list[RayLink] = []
        self._spare: list[ExecutorActor] = []
        self._leaving: dict[Any, ExecutorActor] = {}
        self._closed = False
        self._wake = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="flame-ray-nodes", daemon=True)
        self._watcher.start()

    def default_workers(self) -> int:
        """The CPUs that were free at the start, and those that the cluster has gained since."""
        return max(1, self._workers)

    def capacity(self, resource: str) -> float:
        """What is declared counts too: an autoscaler may yet add it."""
        present = sum(_amount(node, resource) for node in self._nodes.values())
        return max(present, self._declared.get(resource, 0))

    def has_node_for(self, needs: Amounts) -> bool:
        unsure = {name: n for name, n in needs.items() if n > self._declared.get(name, 0)}
        nodes = self._nodes.values()
        return any(all(_amount(node, k) >= n for k, n in unsure.items()) for node in nodes)

    def start(self, name: str, needs: Amounts, events: Events) -> RayLink:
        """Where there is no room, the actor waits in Ray's queue, which an autoscaler sees."""
        connection.require()
        self._links = [link for link in self._links if link.is_live]
        if actor := next((actor for actor in self._spare if actor.needs == needs), None):
            self._spare.remove(actor)
        else:
            actor = self._new_actor(needs)

        def on_end(actor: ExecutorActor, is_sound: bool) -> None:
            if is_sound:  # A replacement, if one is wanted, is started before the loop turns.
                self._spare.append(actor)
                events.loop.call_soon(self._dismiss_spares)
            else:
                actor.kill()

        link = RayLink(name, actor, self._bundle, executor_variables(name, needs), events, on_end)
        self._links.append(link)
        return link

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        try:
            self._dismiss_spares()
            self._watcher.join(_LEAVING_SECONDS)
            self._collect_leavers(_LEAVING_SECONDS)
            for actor in list(self._leaving.values()):
                actor.kill()
        finally:
            self._leaving.clear()
            connection.detach()

    def _new_actor(self, needs: Amounts) -> ExecutorActor:
        options = _options(needs)
        spared = [name for name, node in self._nodes.items() if not _amount(node, "cpu")]
        # A head gets 0 CPUs to keep work off it, but Ray would put an actor that needs none there.
        if 0 < len(spared) < len(self._nodes) and not needs.keys() - {"memory"}:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(spared)})"}
        try:
            actor = actor_class().options(**options).remote()
        except ValueError as error:
            raise SetupError(f"Ray cannot reserve {dict(needs)}: {error}") from None
        held = [needs, *(link.actor.needs for link in self._links if not link.is_waiting)]
        fits = all(sum(h.get(k, 0) for h in held) <= self.capacity(k) + 1e-9 for k in needs)
        return ExecutorActor(
            actor, dict(needs), time.monotonic() + (_PLACING_SECONDS if fits else 0)
        )

    def _dismiss_spares(self) -> None:
        while self._spare and ray.is_initialized():
            actor = self._spare.pop()
            farewell = actor.call("ask", "leave")
            self._leaving[farewell] = actor
            farewell.future().add_done_callback(lambda _: self._wake.set())  # Its room is wanted.

    def _collect_leavers(self, seconds: float) -> None:
        if (farewells := list(self._leaving)) and ray.is_initialized():
            for farewell in ray.wait(farewells, num_returns=len(farewells), timeout=seconds)[0]:
                if actor := self._leaving.pop(farewell, None):
                    with contextlib.suppress(RayError):
                        for note in ray.get(farewell):
                            log.warning("On %s: %s", actor.node, note)
                    actor.kill()

    def _watch(self) -> None:
        """In a thread of its own, since asking Ray blocks."""
        most = self.capacity("cpu")
        while not self._closed and ray.is_initialized():
            with contextlib.suppress(RayError, OSError):
                self._nodes = _live_nodes()
                self._collect_leavers(0)
            if (total := self.capacity("cpu")) > most:
                self._workers, most = self._workers + int(total - most), total
            self._wake.wait(_POLL_SECONDS)
            self._wake.clear()
        for link in self._links:
            link.abandon()


def _live_nodes() -> dict[str, Amounts]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _amount(node: Amounts, resource: str) -> float:
    return node.get(_RAY_NAMES.get(resource, resource), 0)


def _options(needs: Amounts) -> dict[str, Any]:
    named = dict(needs)
    cpu, gpu, memory = (named.pop(name, 0) for name in ("cpu", "gpu", "memory"))
    return {"num_cpus": cpu, "num_gpus": gpu, "memory": int(memory) or None, "resources": named}
