"""What an executor does for its shards: it collects their groups, and takes their update."""

import dataclasses
import functools
import logging
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flame_rl.device.collector import DeviceCollector, on_host
from flame_rl.nn.collectives import Contribution, current_shard
from flame_rl.policy.distributions import Weights
from flame_rl.rollout.request import (
    SOLE_POLICY,
    Curriculum,
    InlinePolicy,
    RolloutRequest,
    RolloutResult,
    RolloutState,
)
from flame_rl.rollout.worker import RolloutWorker
from flame_rl.shards import exchange
from flame_rl.shards.exchange import Exchange, Location, PeerLost
from flame_rl.shards.lockstep import run_in_lockstep
from flame_rl.shards.replica import Replica, ShardUpdate
from flame_sdk.internal import dumps

_PICKLED = "pickled"
_COLLECTION_SLACK = 10
"""A peer may take this many times as long to collect, before its patience starts to run."""

log = logging.getLogger("flame")


class ShardParts(NamedTuple):
    """How an executor builds the shard of an index, and for `engine="device"`, its collector."""

    replica: Callable[[int], Replica]
    collector: Callable[[], DeviceCollector] | None


class ShardJob(NamedTuple):
    """One iteration of an executor's shards.

    Attributes:
        requests: For each of those shards, its groups'. They have states only along with `states`.
        states: Likewise, as of the last iteration. None is for an executor that has kept up.
        patience: The seconds that it waits for a peer.
    """

    requests: dict[int, list[RolloutRequest]]
    states: dict[int, bytes] | None
    iteration: int
    progress: float
    returns_steps: bool
    patience: float


class ShardReport(NamedTuple):
    """What has come of a ShardJob. The first executor gives the `weights`."""

    results: list[RolloutResult]
    updates: list[ShardUpdate]
    weights: Weights | None


class ShardHost:
    """The replicas on one executor, and its end of the exchange."""

    def __init__(self, worker: RolloutWorker, parts: ShardParts, count: int) -> None:
        self._worker, self._parts, self._count = worker, parts, count
        self._collectors: dict[int, DeviceCollector] = {}
        self._exchange: Exchange = exchange.Alone()
        self._replicas: dict[int, Replica] = {}
        self._env_states: dict[int, RolloutState | None] = {}
        """Of its groups, as of `_iteration`."""
        self._iteration: int | None = None
        """The one that the replicas can take next, as they stand."""
        self._store: Any = None
        self._pickled_spec = b""

    def __call__(self, method: str, pickled_arguments: bytes) -> bytes | PeerLost:
        """Pickled here, small arrays travel more quickly. The loss of a peer is no error."""
        try:
            answer = getattr(self, method)(*pickle.loads(pickled_arguments))
        except PeerLost as lost:
            return PeerLost(str(lost))
        return dumps(answer, "the metrics of update")

    def listen(self) -> Location:
        self._listener, self._location = exchange.listen()
        return self._location

    def open_store(self) -> int:
        self._store = exchange.open_store(self._location.address)
        return int(self._store.port)

    def connect(self, rank: int, locations: Sequence[Location], port: int, seconds: float) -> None:
        """Through the first executor's store at `port`, or with none, through shared memory."""
        with self._listener:
            if port:
                self._exchange = exchange.GlooExchange(rank, self._store, locations, port, seconds)
            else:
                self._exchange = exchange.SharedMemoryExchange(
                    rank, self._listener, locations, seconds
                )

    def iterate(self, job: ShardJob) -> ShardReport | None:
        """None if any executor must be asked again in full."""
        start = time.perf_counter()
        results = self._collect(job) if self._load(job) else None
        seconds = job.patience + _COLLECTION_SLACK * (time.perf_counter() - start)
        is_ready = Contribution("its rollouts", 1, results is not None)
        if not all(x.value for x in self._exchange.all_gather([is_ready], seconds)) or not results:
            return None
        start, self._iteration = time.perf_counter(), None
        learn = {
            index: functools.partial(
                self._replicas[index].learn_together, own, job.iteration + 1, job.progress
            )
            for index, own in results.items()
        }

        def all_gather(own: list[Contribution]) -> list[Contribution]:
            return self._exchange.all_gather(own, job.patience + time.perf_counter() - start)

        threads = next(iter(self._replicas.values()))._settings.learner_threads
        updates = run_in_lockstep(learn, self._count, threads, all_gather)
        self._iteration, seconds = job.iteration + 1, time.perf_counter() - start
        flat = [result for own in results.values() for result in own]
        groups = [request.group for requests in job.requests.values() for request in requests]
        for group, result in zip(groups, flat, strict=True):
            self._env_states[group], result.state = result.state, _packed(result.state)
            result.batches = result.batches if job.returns_steps else {}
            result.moments, result.learn_seconds = {}, seconds
        return ShardReport(flat, updates, self._replicas[0].weights if 0 in results else None)

    def close(self) -> None:
        self._exchange.close()
        while self._collectors:
            self._collectors.popitem()[1].close()

    def _load(self, job: ShardJob) -> bool:
        if job.states is not None and self._iteration != job.iteration:
            self._replicas = {index: self._restored(index, x) for index, x in job.states.items()}
            self._iteration = job.iteration
        if job.states is not None:
            self._env_states = {x.group: x.state for own in job.requests.values() for x in own}
        return self._iteration == job.iteration

    def _restored(self, index: int, state: bytes) -> Replica:
        log.addFilter(_drop_all)  # The driver has built one too, and said what there is to say.
        try:
            replica = self._parts.replica(index)
            replica.restore(pickle.loads(state))
            replica.state_dict()
        finally:
            log.removeFilter(_drop_all)
        return replica

    def _collect(self, job: ShardJob) -> dict[int, list[RolloutResult]] | None:
        replica = next(iter(self._replicas.values()))
        self._pickled_spec = self._pickled_spec or dumps(replica.spec, "the policy")
        pickled = pickle.dumps((self._pickled_spec, replica.weights), 5)
        acting: dict[str, Any] = {
            "policies": {SOLE_POLICY: InlinePolicy(f"iteration {job.iteration}", pickled)},
            "policy_names": [SOLE_POLICY],
        }
        results: dict[int, list[Any]] = {
            index: [self._collect_group(index, request, acting) for request in requests]
            for index, requests in job.requests.items()
        }
        return results if all(all(own) for own in results.values()) else None

    def _collect_group(
        self, index: int, request: RolloutRequest, acting: dict[str, Any]
    ) -> RolloutResult | None:
        request = dataclasses.replace(request, state=self._env_states[request.group], **acting)
        if not self._parts.collector:
            return self._worker.collect(request)
        if (calls := self._worker._all_calls(request.env, request.curriculum)) is None:
            return None
        if index not in self._collectors:
            self._collectors[index] = self._parts.collector()
        whole = Curriculum(request.curriculum.params, calls)
        request = dataclasses.replace(request, curriculum=whole)
        return self._collectors[index].collect(request, self._replicas[index])


def _packed(state: RolloutState | None) -> RolloutState | None:
    """The driver reads only these two arrays, unless it has to send the rest back or store it."""
    if not state:
        return state
    read = {name: state[name] for name in ("open", "elapsed") if name in state}
    return read | {_PICKLED: pickle.dumps(on_host(state), 5)}


def unpacked(state: RolloutState) -> RolloutState:
    return pickle.loads(state[_PICKLED]) if _PICKLED in state else state


def install(worker: RolloutWorker, parts: ShardParts, count: int) -> None:
    if worker.guest:
        worker.guest.close()
    worker.guest = ShardHost(worker, parts, count)
    log.addFilter(_from_first_shard)


def _drop_all(record: logging.LogRecord) -> bool:
    return False


def _from_first_shard(record: logging.LogRecord) -> bool:
    shard = current_shard()
    return not (shard and shard.index)
