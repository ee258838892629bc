"""Which executors hold a run's shards, and the calls that they must take at the same time."""

import math
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.errors import InputError
from flame_rl.shards import host
from flame_rl.shards.exchange import PeerLost
from flame_rl.training.executors import Executors, own_errors
from flame_sdk import CallTimeoutError, ExecutorLostError, ObjectFuture
from flame_sdk.internal import ExecutorId

_SETTLING_SECONDS = 5.0
"""How long it waits for executors that are starting, before it does without them."""

_submitting = threading.Lock()
"""Runs that share a Runner queue their calls in one order on all its executors, or each could hold
one executor and wait for another."""


class Placement:
    """Deals the shards to as many of the executors that are up as shorten an iteration.

    Attributes:
        shards: Those of each executor.
        patience: The seconds that one executor waits for another.
    """

    def __init__(
        self, executors: Executors, parts: host.ShardParts, count: int, patience: float
    ) -> None:
        self._executors, self._parts, self._count = executors, parts, count
        self._members: Sequence[ExecutorId] = ()
        self.shards: list[list[int]] = []
        self.patience = patience

    def renew(self) -> bool:
        """Connects other executors if some have gone, or more would be quicker. Says if it did."""
        ready = self._executors.ready()
        is_whole = self._members and {*self._members} <= {*ready}
        if is_whole and self._useful(len(ready)) <= len(self._members):
            return False
        self._members = self._choose()
        size = len(self._members)
        self.shards = [part.tolist() for part in np.array_split(np.arange(self._count), size)]
        self._together(
            "setting up shards", [("apply", host.install, self._parts, self._count)] * size
        )
        if size > 1:
            self._connect()
        return True

    def call(self, label: str, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """A method of each executor's ShardHost. Plain pickle is several times as quick."""
        calls = [("ask_guest", method, pickle.dumps(x, 5)) for x in arguments]
        return [*map(pickle.loads, self._together(label, calls))]

    def _useful(self, executors: int) -> int:
        return math.ceil(self._count / math.ceil(self._count / executors))

    def _choose(self) -> Sequence[ExecutorId]:
        wanted = self._useful(max(1, self._executors.runner.workers))
        while not self._executors.ready():  # The Runner knows how long to wait, and says why.
            self._executors.call("setting up shards", None, "apply", id)
        deadline = time.monotonic() + _SETTLING_SECONDS
        while len(ready := self._executors.ready()) < wanted and time.monotonic() < deadline:
            time.sleep(0.02)
        return ready[: self._useful(len(ready))] if ready else self._choose()

    def _connect(self) -> None:
        label, port = "connecting shards", 0
        locations = self.call(label, "listen", [()] * len(self._members))
        if len({each.machine for each in locations}) > 1:
            if not all(each.address for each in locations):
                raise InputError(
                    "The executors are on several machines, and this back end gives them no "
                    "addresses, at which shards could reach each other. Use Ray, executors on one "
                    "machine, or workers=1."
                )
            (port,) = self.call(label, "open_store", [()])
        ranks = range(len(locations))
        self.call(label, "connect", [(rank, locations, port, self.patience) for rank in ranks])

    def _together(self, label: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """If one fails, the executors of the rest are stopped, as they would wait for it."""
        futures: list[ObjectFuture] = []
        members, self._members = self._members, ()
        try:
            with _submitting:
                for member, arguments in zip(members, calls, strict=False):
                    futures.append(self._executors.submit(label, member, *arguments))
            ended = self._executors.runner.select(futures)
            first = next(ended)
            answers = {first: self._answer(first)}
            rest = [future for future in futures if future is not first]
            for future in self._executors.runner.select(rest, self.patience):
                answers[future] = self._answer(future)
        except CallTimeoutError:
            raise PeerLost(f"an executor was over {self.patience:.0f} s late") from None
        finally:
            for future in futures:
                future.cancel()
        self._members = members
        return [answers[future] for future in futures]

    def _answer(self, future: ObjectFuture) -> Any:
        try:
            with own_errors():
                answer = future.get()
        except ExecutorLostError as error:
            raise PeerLost(str(error)) from None
        if isinstance(answer, PeerLost):
            raise answer
        return answer
