"""The driver's side of collection: sends requests to RolloutWorkers, and takes results in order."""

import contextlib
import dataclasses
import importlib
import itertools
import math
import os
import pickle
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from flame_rl.algorithms.settings import Settings
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import ENV_SETTINGS, EnvCall, EnvSpec
from flame_rl.errors import ContractError, InputError
from flame_rl.policy.distributions import Weights
from flame_rl.policy.function import FunctionSpec
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.recovery import ActionLog
from flame_rl.rollout.request import (
    ActingPolicies,
    InlinePolicy,
    PolicyWeights,
    RolloutRequest,
    RolloutResult,
    RolloutState,
)
from flame_rl.rollout.worker import RolloutWorker
from flame_rl.seeding import Purpose
from flame_rl.spaces import Array
from flame_sdk import ObjectFuture, ObjectRef, Runner, TaskError
from flame_sdk.internal import dumps

STEP_CAP = 10_000
"""Where a whole episode is truncated, unless the env's own limit or a setting says otherwise."""
NOT_REPEATABLE = (
    "The env did not repeat itself from one seed, so this run is not exactly repeatable. Its "
    "reset(seed=...) should erase all history, and its randomness should come from self.np_random. "
    "Statistics that a wrapper keeps, as to normalize, are not saved with the policy."
)
_CHUNKS, _LARGEST_CHUNK = 8, 32
_LARGEST_INLINE = 2**17
_WITHOUT_END = 2**62


class WorkerPool:
    """A Runner whose executors each run a RolloutWorker.

    Executors start at once, so that they load their modules while the driver loads torch.

    Args:
        where: The arguments `runner`, or `workers`, `backend` and `address`.
        useful: The most executors that it starts by default.
        needs: Packages for the executors.
        gpus: What learners will reserve. A cluster is told, since its autoscaler may yet add them.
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
        self.envs: dict[str, EnvInfo] = {}
        self.services = [self.runner.service(_import)]
        """Others of the Runner's, to close at the end."""
        self.watched_keys: tuple[str, ...] = ()
        """As in a RolloutRequest."""
        self.env_calls: list[EnvCall] = []
        """All that the run has asked for so far."""
        self._sent: dict[str, tuple[PolicyWeights, bytes, ObjectRef | InlinePolicy]] = {}
        self._versions = itertools.count()
        self._service: Any = None
        self._device, self._resreq = "cpu", cast(str | None, None)
        self.preload(RolloutWorker.__module__)

    def preload(self, module: str) -> None:
        for _ in range(self.runner.workers):
            self.services[0](module)

    def act_on(self, device: str, gpu_share: float) -> None:
        """Before `serve`. Local executors see every GPU, and a cluster's what they reserve."""
        self._device = device
        if device.startswith("cuda") and not self.is_local:
            self._resreq = f"cpu=1,gpu={gpu_share}"

    def serve(
        self,
        envs: dict[str, Any],
        loop: Loop | None,
        settings: Settings,
        seed: int,
        wrappers: Any = (),
    ) -> None:
        """Sends the envs and the loop, and fills in `self.envs`. Only "train" gets `env_kwargs`."""
        how: Any = {name: getattr(settings, name) for name in ENV_SETTINGS} | {"wrappers": wrappers}
        specs = {
            k: EnvSpec(env, **how | ({} if k == "train" else {"env_kwargs": {}}))
            for k, env in envs.items()
        }
        for name, code in (*((spec.name, spec) for spec in specs.values()), ("collect", loop)):
            dumps(code, name)  # For an error that names it as the user does.
        self._worker = RolloutWorker(specs, loop, self._device)
        self.settings, self.seed = settings, seed
        self._service = self.runner.service(self._worker, resreq=self._resreq)
        for name in envs:  # On one executor, which then has no other env alive.
            future = self.submit("Building and resetting the env", 0, "inspect", name, seed)
            (self.envs[name],) = self.get([future])

    def provide_torch(self) -> None:
        """For a network that acts in torch, where executors were set up without it."""
        if self.envs["train"].has_torch or "torch" in self._needs:
            return
        if self._given:
            raise InputError(
                'This run needs torch on executors. Give the Runner dependencies=["torch"].'
            )
        self.runner.close()
        self._needs.append("torch")
        self.runner = self._open_runner()
        self._service = self.runner.service(self._worker, resreq=self._resreq)

    def _open_runner(self) -> Runner:
        return cast(Runner, self._kind("flame-rl", dependencies=self._needs, **self._options))

    def request_fields(self, players: ActingPolicies, games: range) -> dict[str, Any]:
        """The fields of a request that say who acts: in these `games`, if there are matchups.

        A policy's ref lasts until its weights change, so an executor fetches a frozen one once.
        """
        matchups, refs = players.matchups[games.start : games.stop], {}
        playing = dict.fromkeys(name for each in matchups for name in each.policies.values())
        for name in playing or players.policies:
            policy = players.policies[name]
            (old, pickled, ref) = self._sent.get(name, (None, b"", None))
            if not old or old.spec is not policy.spec:
                old, pickled = None, dumps(policy.spec, "the policy")
            if not (old and ref and old.weights is policy.weights):
                ref = self._pack((pickled, policy.weights), may_inline=not players.matchups)
            self._sent[name], refs[name] = (policy, pickled, ref), ref
        for name in self._sent.keys() - players.policies.keys():
            del self._sent[name]
        names = {"policy_names": list(players.policies), "watched_keys": self.watched_keys}
        return {"matchups": matchups, "policies": refs, **names}

    def _pack(self, policy: tuple[bytes, Weights], may_inline: bool) -> ObjectRef | InlinePolicy:
        if may_inline and sum(x.nbytes for x in policy[1].values()) <= _LARGEST_INLINE:
            return InlinePolicy(f"version {next(self._versions)}", pickle.dumps(policy, 5))
        return self.runner.put_object(policy)

    def episodes(
        self,
        env: str,
        players: ActingPolicies,
        count: int,
        purpose: Purpose,
        first: int = 0,
        **fields: Any,
    ) -> Iterator[RolloutResult]:
        """Whole episodes, in chunks that depend on `count` alone. `fields` go to each request.

        They are numbered from `first`, which picks their seeds.
        """
        size, window = min(math.ceil(count / _CHUNKS), _LARGEST_CHUNK), deque[ObjectFuture]()
        fields = {"max_steps": self.step_cap(env)} | fields
        fields |= {"deterministic": False} if players.always_sample else {}
        in_turn = any(isinstance(each.spec, FunctionSpec) for each in players.policies.values())
        for chunk, start in enumerate(range(0, count, size)):
            numbers = range(start, min(start + size, count))
            slots = 1 if self.settings.one_env or in_turn else len(numbers)
            more = fields | self.request_fields(players, numbers)
            episodes = range(first + start, first + numbers.stop)
            request = RolloutRequest(env, self.seed, purpose, chunk, first, slots, episodes, **more)
            label = f"episodes {start + 1} to {numbers.stop}"
            window.append(self.submit(label, None, "collect", request))
            if len(window) > 4 * self.runner.workers:
                yield from self.get([window.popleft()])
        while window:
            yield from self.get([window.popleft()])

    def is_repeatable(self, players: ActingPolicies, steps: int = 3) -> bool:
        """Whether the training env does the same twice, from one seed."""
        everyone = [each._replace(kept=tuple(each.policies)) for each in players.matchups]
        fields = self.request_fields(players._replace(matchups=everyone), range(1))
        episodes, limit = (range(1), "max_steps") if everyone else (range(steps + 100), "horizon")
        fields[limit] = steps
        request = RolloutRequest("train", self.seed, Purpose.PROBE, 0, 0, 1, episodes, **fields)
        return bool(self.get([self.submit("a trial", 0, "is_repeatable", request)])[0])

    def score_goals(self, *rows: Any) -> tuple[Array, Array | None]:
        """The GoalScorer of the training env. It stays on executors, and so do its methods."""
        future = self.submit("her's rewards", 0, "score_goals", self.seed, self.env_calls, *rows)
        return self.get([future])[0]  # type: ignore[no-any-return]

    def step_cap(self, env: str) -> int:
        return self.settings.max_episode_steps or max(self.envs[env].limit, STEP_CAP)

    def submit(self, label: str, group: int | None, *arguments: Any) -> ObjectFuture:
        """Calls a method of a RolloutWorker. A group goes back to the one that holds its envs."""
        affinity = None if group is None else (id(self), group)
        return self.runner.submit(self._service, arguments, affinity=affinity, label=label)

    def get(self, futures: list[ObjectFuture]) -> list[Any]:
        try:
            return self.runner.get(futures)
        except TaskError as error:
            if isinstance(cause := error.__cause__, InputError | ContractError):
                raise cause from None  # Its message is all there is to say.
            raise

    def close(self) -> None:
        if self._service and not self.runner.workers:
            with contextlib.suppress(Exception):
                self._service("close").wait()
        ours = [*self.services, self._service] if self._given else [self.runner]
        for opened in filter(None, ours):
            opened.close()


class RolloutSource:
    """The Trainer's source of rollouts. It cuts each iteration into groups, by the settings alone.

    `submit` starts an iteration's rollouts, `result` waits for them, and `advance` takes on the
    state that they end in.
    """

    is_offline = False

    def __init__(self, workers: WorkerPool, own_loop: bool) -> None:
        self._workers, self._own_loop, settings = workers, own_loop, workers.settings
        self._horizon = 0 if own_loop or workers.envs["train"].agents else settings.horizon
        self._units, episodes_each = self._work()
        most = _WITHOUT_END if self._horizon else self._units
        envs = min(settings.envs, most * episodes_each)
        self.groups = min(envs, most, envs if settings.one_env else settings.groups)
        self.envs = self.groups if settings.one_env else envs
        self._states: dict[int, RolloutState] = {}
        self._executors = 0
        self._logs = [ActionLog(settings.recovery_steps) for _ in range(self.groups)]

    def submit(self, players: ActingPolicies, iteration: int, env_calls: Sequence[EnvCall]) -> None:
        """For the iteration that follows `iteration` finished ones."""
        bounds = itertools.pairwise(itertools.accumulate(self._shares(self._units), initial=0))
        settings, self._requests = self._workers.settings, []
        cap = settings.max_episode_steps if self._horizon else self._workers.step_cap("train")
        for group, slots in enumerate(self._shares(self.envs)):
            units = range(*next(bounds))
            fields = self._workers.request_fields(players, units)
            fields |= self._episodes(iteration, group, units)
            request = RolloutRequest(
                *("train", self._workers.seed, Purpose.TRAINING, group, iteration, slots),
                horizon=self._horizon,
                max_steps=cap,
                replay_limit=settings.recovery_steps,
                own_loop=self._own_loop,
                env_calls=list(env_calls),
                state=self._states.get(group),
                **fields,
            )
            self._requests.append(request)
        # With no executors a call runs at once, and so must wait until its result is asked for.
        self._calls = self._send(self._requests) if self._workers.runner.workers else []

    def result(self) -> list[RolloutResult]:
        """In group order. An executor that lacks a group's envs is sent the actions to replay."""
        results = self._receive(self._calls or self._send(self._requests))
        again = [
            dataclasses.replace(request, state=self._logs[request.group].attach(request.state))
            for request in self._requests
            if results[request.group] is None
        ]
        results |= self._receive(self._send(again))
        self._calls = []
        return [results[group] for group in range(self.groups)]

    def advance(self, results: Sequence[RolloutResult]) -> None:
        for group, result in enumerate(results):
            if result.state:
                self._states[group] = result.state
                self._logs[group].add(result.state, result.actions)

    def state_dict(self) -> dict[int, RolloutState]:
        return {group: self._logs[group].attach(state) for group, state in self._states.items()}

    def load_state_dict(self, stored: dict[int, RolloutState]) -> None:
        states = {group: state for group, state in stored.items() if state}
        if states and [len(state["open"]) for state in states.values()] != self._shares(self.envs):
            raise ValueError("it has other envs or groups")
        self._states = {group: self._logs[group].detach(state) for group, state in states.items()}

    def _work(self) -> tuple[int, int]:
        """How many units of work the groups share out, and the episodes of each."""
        return self._workers.settings.episodes_per_iteration, 1

    def _episodes(self, iteration: int, group: int, units: range) -> dict[str, Any]:
        before = iteration * self._units
        whole = range(before + units.start, before + units.stop)
        return {"episodes": range(group, _WITHOUT_END, self.groups) if self._horizon else whole}

    def _send(self, requests: list[RolloutRequest]) -> list[tuple[list[int], ObjectFuture]]:
        """One call for all the groups of each executor."""
        calls, executors = [], max(1, self._workers.runner.workers)
        if not self._workers.envs["train"].is_seedable:  # Its groups cannot be rebuilt elsewhere.
            executors = self._executors = self._executors or executors
        bundles: dict[int, list[RolloutRequest]] = defaultdict(list)
        for request in requests:
            bundles[request.group % executors].append(request)
        for executor, bundle in bundles.items():
            groups = [request.group for request in bundle]
            names = f"group{'s' * (len(groups) > 1)} {', '.join(map(str, groups))}"
            label = f"{names} of iteration {bundle[0].iteration + 1}"
            # Plain pickle is several times as quick, but refs need the Runner's.
            has_refs = any(
                isinstance(x, ObjectRef) for each in bundle for x in each.policies.values()
            )
            packed = bundle if has_refs else pickle.dumps(bundle, 5)
            calls.append((groups, self._workers.submit(label, executor, "collect_each", packed)))
        return calls

    def _receive(self, calls: list[tuple[list[int], ObjectFuture]]) -> dict[int, Any]:
        bundles = self._workers.get([future for _, future in calls])
        groups = (group for each, _ in calls for group in each)
        return dict(zip(groups, itertools.chain(*bundles), strict=True))

    def _shares(self, total: int) -> list[int]:
        each, extra = divmod(total, self.groups)
        return [each + (group < extra) for group in range(self.groups)]


class PopulationSource(RolloutSource):
    """An evolution strategy's source. A unit of work is one direction's mirrored candidates."""

    def _work(self) -> tuple[int, int]:
        settings: Any = self._workers.settings
        return settings.population // 2, 2 * settings.episodes_per_candidate

    def _episodes(self, iteration: int, group: int, units: range) -> dict[str, Any]:
        directions = super()._episodes(iteration, group, units)["episodes"]
        each = self._work()[1] // 2
        # Mirrored candidates meet the same episodes, so that luck cancels between them.
        numbers = [n * each + k for n in directions for _ in range(2) for k in range(each)]
        return {"episodes": numbers, "directions": units, "returns_only": True}


class DatasetSource(RolloutSource):
    """An offline run's source. It steps no env: its `steps` are the learner's gradient steps."""

    is_offline = True

    def __init__(self, per_iteration: int, budget: int | None) -> None:
        self._per_iteration, self._budget, self._taken = per_iteration, budget or _WITHOUT_END, 0
        self.envs = self.groups = 0

    def submit(self, players: ActingPolicies, iteration: int, env_calls: Sequence[EnvCall]) -> None:
        """The learner has the data."""

    def result(self) -> list[RolloutResult]:
        steps = min(self._per_iteration, self._budget - self._taken)
        return [RolloutResult({}, steps, np.zeros(0), np.zeros(0, np.int64), np.zeros(0, bool))]

    def advance(self, results: Sequence[RolloutResult]) -> None:
        self._taken += results[0].steps

    def state_dict(self) -> dict[int, RolloutState]:
        return {0: {"taken": self._taken}}

    def load_state_dict(self, stored: dict[int, RolloutState]) -> None:
        self._taken = stored[0]["taken"]


def is_local(where: Mapping[str, Any]) -> bool:
    return (where.get("backend") or os.environ.get("FLAME_BACKEND") or "local") == "local"


def _import(module: str) -> None:
    importlib.import_module(module)
