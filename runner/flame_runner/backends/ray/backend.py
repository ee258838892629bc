"""Executors on a Ray cluster, each an ordinary executor process inside a thin actor."""

from typing import Any

import ray
from ray.exceptions import RayError

from flame_runner.backends.cluster import ClusterBackend
from flame_runner.backends.ray import connection
from flame_runner.backends.ray.actor import actor_class
from flame_runner.backends.ray.link import ExecutorActor, RayLink
from flame_runner.errors import SetupError
from flame_runner.provision import bundle
from flame_runner.provision.job import Job
from flame_runner.resources import Amounts

_OUR_NAMES = {"CPU": "cpu", "GPU": "gpu"}


class RayBackend(ClusterBackend[ExecutorActor]):
    """The back end that starts executors on a Ray cluster."""

    _link_class = RayLink

    def __init__(self, job: Job, address: str | None, resources: Amounts) -> None:
        packed = bundle.pack(job)
        connection.attach(address)
        self._nodes = {}
        try:
            self._bundle = ray.put(packed)
            super().__init__(resources, int(ray.available_resources().get("CPU", 0)))
        except BaseException:
            connection.detach()
            raise

    def _live_nodes(self) -> dict[str, Amounts]:
        try:
            nodes = [node for node in ray.nodes() if node["Alive"]]
        except (RayError, OSError):
            return self._nodes
        return {
            node["NodeID"]: {_OUR_NAMES.get(k, k): n for k, n in node["Resources"].items()}
            for node in nodes
        }

    def _new_host(self, needs: dict[str, float]) -> ExecutorActor:
        connection.require()
        options = _options(needs)
        spared = [name for name, node in self._nodes.items() if not node.get("cpu")]
        # A head gets 0 CPUs to keep work off it, but Ray would put an actor that needs none there.
        if 0 < len(spared) < len(self._nodes) and not needs.keys() - {"memory"}:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(spared)})"}
        try:
            return ExecutorActor(actor_class().options(**options).remote(), needs, self._bundle)
        except ValueError as error:
            raise SetupError(f"Ray cannot reserve {needs}: {error}") from None

    def _is_connected(self) -> bool:
        return ray.is_initialized()

    def _disconnect(self) -> None:
        connection.detach()


def _options(needs: Amounts) -> dict[str, Any]:
    named = dict(needs)
    cpu, gpu, memory = (named.pop(name, 0) for name in ("cpu", "gpu", "memory"))
    return {"num_cpus": cpu, "num_gpus": gpu, "memory": int(memory) or None, "resources": named}
