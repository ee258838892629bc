"""The driver's side of collection: gives orders to executors, and takes results in order."""

import contextlib
import dataclasses
import importlib
import math
import os
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from flame_rl.envs.engine import EnvCall, EnvOptions
from flame_rl.envs.factory import EnvFactory
from flame_rl.errors import ContractError, InputError
from flame_rl.rollout.blueprint import Blueprint
from flame_rl.rollout.collector import Collector
from flame_rl.rollout.heads import Weights
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.orders import Cursor, Lineup, Order, Parcel, Probe, Result, TeamParcel
from flame_rl.rollout.recovery import ActionLog
from flame_rl.seeding import Purpose
from flame_runner import blobs
from flame_sdk import ObjectFuture, ObjectRef, Runner, RunnerService, TaskError

STEP_CAP = 10_000
"""Where a whole episode is truncated, unless the env's own limit or a setting says otherwise."""
_CHUNKS, _LARGEST_CHUNK = 8, 32


@dataclass(frozen=True)
class Placement:
    """Where collection runs: the arguments of these names."""

    runner: Runner | None = None
    workers: int | None = None
    backend: str | None = None
    address: str | None = None
    gpus: int = 0
    """What learners will reserve. A cluster is told, since its autoscaler may yet add them."""

    def __post_init__(self) -> None:
        if not isinstance(self.runner, Runner | None):
            raise InputError(f"runner must be a flame_sdk.Runner, not {self.runner!r:.60}.")
        if self.runner and (self.workers, self.backend, self.address) != (None, None, None):
            raise InputError(
                "Give workers, backend and address to the Runner, or leave runner out."
            )

    def open(self, useful: int, dependencies: Sequence[str] = ()) -> Runner:
        """A new Runner. By default it starts no more executors than are useful."""

        class Bounded(Runner):
            _most_workers = useful

        where: Any = {"workers": self.workers, "backend": self.backend, "address": self.address}
        if self.gpus and (self.backend or os.environ.get("FLAME_BACKEND") or "local") != "local":
            where["resources"] = {"gpu": self.gpus}
        return Bounded("flame-rl", dependencies=dependencies, **where)


class Collection:
    """Starts executors at once, so that they load their modules while the driver loads torch."""

    def __init__(self, placement: Placement, useful_workers: int, needs: Sequence[str]) -> None:
        self._placement, self._useful, self._needs = placement, useful_workers, needs
        self.runner = placement.runner or placement.open(useful_workers, needs)
        self._service: Any = None
        self._pickled: dict[int, tuple[Blueprint, bytes]] = {}
        preload = self.runner.service(_import)
        self._services = [preload]
        for _ in range(self.runner.workers):
            preload(Collector.__module__)

    @property
    def workers(self) -> int:
        return self.runner.workers

    def serve(
        self, envs: dict[str, EnvFactory], loop: Loop | None, options: EnvOptions, seed: int
    ) -> None:
        for name, code in (
            *((factory.name, factory) for factory in envs.values()),
            ("collect", loop),
        ):
            blobs.dumps(code, name)  # For an error that names it as the user does.
        self._collector, self._options, self._seed = Collector(envs, loop), options, seed
        self._service = self.runner.service(self._collector)

    def probe(self, env: str) -> Probe:
        # On one executor, which then has no other env alive.
        probe = self._submit("the first reset", 0, "probe", env, self._options, self._seed)
        return self._get([probe])[0]  # type: ignore[no-any-return]

    def provide_torch(self, probe: Probe) -> None:
        """For a network that acts in torch, where executors were set up without it."""
        if probe.has_torch or "torch" in self._needs:
            return
        if self._placement.runner:
            raise InputError(
                'This run needs torch on executors. Give the Runner dependencies=["torch"].'
            )
        self.runner.close()
        self._needs = [*self._needs, "torch"]
        self.runner = self._placement.open(self._useful, self._needs)
        self._service = self.runner.service(self._collector)

    def parcel(
        self, blueprint: Blueprint, weights: Weights, calls: Sequence[EnvCall] = ()
    ) -> ObjectRef:
        if id(blueprint) not in self._pickled:
            self._pickled[id(blueprint)] = blueprint, blobs.dumps(blueprint, "the policy")
        return self.runner.put_object(Parcel(self._pickled[id(blueprint)][1], weights, calls))

    def team_parcel(
        self, policies: dict[str, ObjectRef], names: Sequence[str], calls: Sequence[EnvCall] = ()
    ) -> ObjectRef:
        return self.runner.put_object(TeamParcel(policies, names, calls))

    def adopt(self, service: RunnerService) -> None:
        """Closes another service of the runner along with its own."""
        self._services.append(service)

    def repeats(self, parcel: ObjectRef, lineups: Sequence[Lineup] = ()) -> bool:
        order = Order("train", self._seed, Purpose.PROBE, 0, 0, 1, range(100), horizon=3)
        if lineups:
            order = dataclasses.replace(order, episodes=range(1), cap=3, lineups=lineups)
        return bool(
            self._get([self._submit("a trial", 0, "repeats", order, self._options, parcel)])[0]
        )

    def groups(
        self,
        orders: Sequence[Order],
        parcel: ObjectRef,
        cursors: Mapping[int, Cursor | None],
        logs: Mapping[int, ActionLog],
    ) -> list[Result]:
        """Each group goes back to the executor that holds its envs.

        Only an executor that turns out not to hold them is sent the actions to replay.
        """

        def submit(order: Order, cursor: Cursor | None) -> ObjectFuture:
            label = f"group {order.group} of iteration {order.call + 1}"
            return self._submit(label, order.group, "collect", order, self._options, parcel, cursor)

        results = self._get([submit(order, cursors.get(order.group)) for order in orders])
        lost = [order for order, result in zip(orders, results, strict=True) if result is None]
        again = [submit(order, logs[order.group].attach(cursors[order.group])) for order in lost]
        replayed = iter(self._get(again))
        return [result or next(replayed) for result in results]

    def episodes(
        self,
        env: str,
        parcel: ObjectRef,
        count: int,
        purpose: Purpose,
        cap: int,
        lineups: Sequence[Lineup] = (),
        **more: Any,
    ) -> Iterator[Result]:
        """Whole episodes in chunks, which depend on nothing but `count`. Each runs to its end."""
        size = min(math.ceil(count / _CHUNKS), _LARGEST_CHUNK)
        window: deque[ObjectFuture] = deque()
        for chunk, start in enumerate(range(0, count, size)):
            numbers = range(start, min(start + size, count))
            slots = 1 if self._options.one_env else len(numbers)
            order = Order(env, self._seed, purpose, chunk, 0, slots, numbers, cap=cap, **more)
            order = dataclasses.replace(order, lineups=lineups[start : numbers.stop])
            label = f"episodes {start + 1} to {numbers.stop}"
            window.append(self._submit(label, None, "collect", order, self._options, parcel, None))
            if len(window) > 4 * self.workers:
                yield from self._get([window.popleft()])
        while window:
            yield from self._get([window.popleft()])

    def close(self) -> None:
        if self._service and not self.workers:
            with contextlib.suppress(Exception):
                self._service("close").wait()
        if not self._placement.runner:
            self.runner.close()
            return
        for service in filter(None, [*self._services, self._service]):
            service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, label: str, group: int | None, *arguments: Any) -> ObjectFuture:
        affinity: Hashable = None if group is None else (id(self), group)
        return self.runner.submit(self._service, arguments, affinity=affinity, label=label)

    def _get(self, futures: list[ObjectFuture]) -> list[Any]:
        return results_of(self.runner, futures)


def results_of(runner: Runner, futures: list[ObjectFuture]) -> list[Any]:
    try:
        return runner.get(futures)
    except TaskError as error:
        if isinstance(cause := error.__cause__, InputError | ContractError):
            raise cause from None  # Its message is all there is to say.
        raise


def step_cap(max_episode_steps: int, probe: Probe) -> int:
    return max_episode_steps or max(probe.limit, STEP_CAP)


def _import(module: str) -> None:
    importlib.import_module(module)
