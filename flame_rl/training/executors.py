"""The transport between the driver and its executors: a Runner, and the calls made on it."""

import contextlib
import importlib
import itertools
import json
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from flame_rl.errors import ContractError, InputError
from flame_rl.rollout.request import ActingPolicies, InlinePolicy, PolicyWeights
from flame_rl.rollout.worker import RolloutWorker
from flame_sdk import ObjectFuture, ObjectRef, Runner, TaskError
from flame_sdk.internal import ExecutorId, dumps, ready_executors

_LARGEST_INLINE = 2**17


class Executors:
    """A Runner whose executors each run a RolloutWorker.

    They start at once, so that they load their modules while the driver loads torch.

    Args:
        where: The arguments `runner`, or `workers`, `backend` and `address`.
        useful: The most executors that it starts by default.
        needs: Packages for the executors.
        gpus: What learners will reserve. A cluster is told, since its autoscaler may yet add them.

    Attributes:
        services: Others of the Runner's, to close at the end.
    """

    def __init__(
        self, where: Mapping[str, Any], useful: int, needs: Sequence[str], gpus: int = 0
    ) -> None:
        self._given: Runner | None = where.get("runner")
        self._options = {k: v for k, v in where.items() if k != "runner" and v is not None}
        if not isinstance(self._given, Runner | None):
            raise InputError(f"runner must be a flame_sdk.Runner, not {self._given!r:.60}.")
        if self._given and self._options:
            raise InputError(
                "Give workers, backend and address to the Runner, or leave runner out."
            )
        self.is_local = not self._given and is_local(where)
        if gpus and not is_local(where):
            self._options["resources"] = {"gpu": gpus}
        self._kind, self._needs = type("Runner", (Runner,), {"_most_workers": useful}), list(needs)
        self.runner = self._given or self._open_runner()
        self.services = [self.runner.service(_import)]
        self._sent: dict[str, tuple[PolicyWeights, bytes, ObjectRef | InlinePolicy]] = {}
        self._versions = itertools.count()
        self._service: Any = None
        self.preload(RolloutWorker.__module__)

    def preload(self, module: str) -> None:
        for _ in range(self.runner.workers):
            self.services[0](module)

    def serve(self, worker: RolloutWorker, gpu_share: float) -> None:
        """Local executors see every GPU, and a cluster's the share that they reserve."""
        self._worker = worker
        self._resreq = f"cpu=1,gpu={gpu_share}" if gpu_share and not self.is_local else None
        self._service = self.runner.service(worker, resreq=self._resreq)

    def add_packages(self, packages: list[str]) -> None:
        """Starts them again, if they were set up without these."""
        if {*packages} <= {*self._needs}:
            return
        if self._given:
            raise InputError(
                f"This run needs {' and '.join(packages)} on executors. Give the Runner "
                f"dependencies={json.dumps(packages)}."
            )
        self.runner.close()
        self._needs += packages
        self.runner = self._open_runner()
        self._service = self.runner.service(self._worker, resreq=self._resreq)

    def request_fields(self, acting: ActingPolicies, games: range) -> dict[str, Any]:
        """The fields of a request that say who acts: in these `games`, if there are matchups.

        A policy's ref lasts until its weights change, so an executor fetches a frozen one once.
        """
        matchups, refs = acting.matchups[games.start : games.stop], {}
        playing = dict.fromkeys(name for each in matchups for name in each.policies.values())
        for name in playing or acting.policies:
            policy = acting.policies[name]
            old, pickled, ref = self._sent.get(name, (None, b"", None))
            if not old or old.spec is not policy.spec:
                old, pickled = None, dumps(policy.spec, "the policy")
            if not (old and ref and old.weights is policy.weights):
                size = sum(array.nbytes for array in policy.weights.values())
                if acting.matchups or size > _LARGEST_INLINE:
                    ref = self.runner.put_object((pickled, policy.weights))
                else:
                    version = f"version {next(self._versions)}"
                    ref = InlinePolicy(version, pickle.dumps((pickled, policy.weights), 5))
            self._sent[name], refs[name] = (policy, pickled, ref), ref
        for name in self._sent.keys() - acting.policies.keys():
            del self._sent[name]
        return {"matchups": matchups, "policies": refs, "policy_names": list(acting.policies)}

    def ready(self) -> list[ExecutorId]:
        return ready_executors(self._service)

    def submit(
        self, label: str, affinity: int | ExecutorId | None, *arguments: Any
    ) -> ObjectFuture:
        """Calls a method of a RolloutWorker. Calls of one affinity go to one executor."""
        key = (id(self), affinity) if isinstance(affinity, int) else affinity
        return self.runner.submit(self._service, arguments, affinity=key, label=label)

    def get(self, futures: list[ObjectFuture]) -> list[Any]:
        with own_errors():
            return self.runner.get(futures)

    def call(self, label: str, affinity: int | None, *arguments: Any) -> Any:
        return self.get([self.submit(label, affinity, *arguments)])[0]

    def close(self) -> None:
        if self._service and not self.runner.workers:
            with contextlib.suppress(Exception):
                self._service("close").wait()
        ours = [*self.services, self._service] if self._given else [self.runner]
        for opened in filter(None, ours):
            opened.close()

    def _open_runner(self) -> Runner:
        return cast(Runner, self._kind("flame-rl", dependencies=self._needs, **self._options))


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raises an executor's InputError or ContractError as it is: its message is all to say."""
    try:
        yield
    except TaskError as error:
        if isinstance(error.__cause__, InputError | ContractError):
            raise error.__cause__ from None
        raise


def is_local(where: Mapping[str, Any]) -> bool:
    return (where.get("backend") or os.environ.get("FLAME_BACKEND") or "local") == "local"


def _import(module: str) -> None:
    importlib.import_module(module)
