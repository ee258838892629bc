"""The Sources: each sends an iteration's requests to executors, and takes the results in order."""

import dataclasses
import itertools
import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.algorithms.settings import Settings
from flame_rl.rollout.recovery import ActionLog
from flame_rl.rollout.request import (
    ActingPolicies,
    Curriculum,
    RolloutRequest,
    RolloutResult,
    RolloutState,
)
from flame_rl.seeding import Purpose
from flame_rl.spaces import trees
from flame_rl.training.protocols import RolloutPlan
from flame_rl.training.run_envs import RunEnvs
from flame_sdk import ObjectFuture, ObjectRef

_WITHOUT_END = 2**62


class RolloutSource:
    """Collects on executors. It cuts each iteration into groups, by the settings alone."""

    def __init__(self, envs: RunEnvs, settings: Settings) -> None:
        self._envs, self._executors, self._settings = envs, envs.executors, settings
        self._info = envs.infos["train"]
        self._horizon = 0 if envs.loop or self._info.agents else settings.horizon
        self._max_steps = settings.max_episode_steps if self._horizon else envs.step_cap("train")
        self._units, episodes_each = self._work()
        most = _WITHOUT_END if self._horizon else self._units
        useful = min(settings.envs, most * episodes_each)
        self.groups = min(useful, most, useful if settings.one_env else settings.groups)
        self.envs = self.groups if settings.one_env else useful
        self._states: dict[int, RolloutState] = {}
        self._logs = [ActionLog(settings.recovery_steps) for _ in range(self.groups)]
        self._calls_sent, self._replay_limit = 0, settings.recovery_steps
        self._given_up = 0
        """Unfinished episodes, which the next result counts as restarted."""
        bounds = itertools.accumulate(self._shares(self.envs), initial=0)
        envs.groups = [range(*pair) for pair in itertools.pairwise(bounds)]

    def is_repeatable(self, acting: ActingPolicies) -> bool:
        """Unless the env is seen to repeat itself, no action is replayed into it from here on.

        It may be a real machine. With replay off, a scarce env is spared even the trial.
        """
        is_tried = self._info.agents or self._info.takes_own_step
        is_spared = self._envs.scarce("train") and not self._settings.recovery_steps
        if self._envs.loop or is_spared or not (is_tried and self._info.is_seedable):
            return True
        is_repeatable = self._envs.is_repeatable(acting)
        if not is_repeatable:
            self._replay_limit = 0
        return is_repeatable

    def submit(self, plan: RolloutPlan, iteration: int) -> None:
        self._prepare(plan, iteration)
        # With no executors a call runs at once, and so must wait until its result is asked for.
        self._in_flight = self._send(self._requests) if self._executors.runner.workers else []

    def _prepare(self, plan: RolloutPlan, iteration: int) -> None:
        calls = self._envs.calls[self._calls_sent : plan.calls]
        curriculum = Curriculum(plan.params, calls, self._calls_sent)
        bounds = itertools.pairwise(itertools.accumulate(self._shares(self._units), initial=0))
        self._requests, self._calls_sent = [], plan.calls
        has_diverged = self._envs.scarce("train") and any(
            "has_diverged" in state for state in self._states.values()
        )
        for group, slots in enumerate(self._shares(self.envs)):
            units = range(*next(bounds))
            if plan.lent_calls and (state := self._states.get(group)):
                # An evaluation has given the env calls that older episodes cannot be replayed with.
                is_open = state["open"] & (state["applied"] >= plan.lent_calls)
                self._states[group] = state | {"open": is_open}
                self._given_up += int((state["open"] & ~is_open).sum())
            fields = self._executors.request_fields(plan.acting, units)
            fields |= self._episodes(iteration, group, units)
            place = "train", self._envs.seed, Purpose.TRAINING, group, iteration, slots
            request = RolloutRequest(
                *place,
                horizon=self._horizon,
                max_steps=self._max_steps,
                replay_limit=0 if has_diverged else self._replay_limit,
                own_loop=bool(self._envs.loop),
                staggers=self._envs.options.stagger_episodes,
                mirrors=self._envs.options.symmetry,
                watched_keys=self._envs.watched_keys,
                info_metrics=self._settings.info_keys,
                curriculum=curriculum,
                state=self._state_to_send(group),
                scarce=self._envs.scarce("train", group),
                **fields,
            )
            self._requests.append(request)

    def result(self) -> list[RolloutResult]:
        results = self._receive(self._in_flight or self._send(self._requests))
        again = [self._in_full(x) for x in self._requests if results[x.group] is None]
        results |= self._receive(self._send(again))
        self._in_flight = []
        results[0].restarted += self._given_up
        self._given_up = 0
        return [results[group] for group in range(self.groups)]

    def advance(self, results: Sequence[RolloutResult]) -> None:
        for group, result in enumerate(results):
            if result.state:
                self._states[group] = result.state
            if result.state and result.actions is not None:
                by_slot = trees.tree_map(lambda x: x.swapaxes(0, 1).copy(), result.actions)
                self._logs[group].add(result.state, by_slot)

    def metrics(self, scores: dict[str, float]) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[int, RolloutState]:
        return {group: self._logs[group].attach(state) for group, state in self._states.items()}

    def load_state_dict(self, stored: dict[int, RolloutState]) -> None:
        states = {group: state for group, state in stored.items() if state}
        slots = [len(state.get("env", state)["elapsed"]) for state in states.values()]
        if states and slots != self._shares(self.envs):
            raise ValueError("it has other envs or groups")
        self._states = {group: self._logs[group].detach(state) for group, state in states.items()}

    def _in_full(self, request: RolloutRequest) -> RolloutRequest:
        """For an executor that lacks the group's envs: with all calls and actions to replay."""
        curriculum = Curriculum(request.curriculum.params, self._envs.calls[: self._calls_sent])
        state = self._logs[request.group].attach(self._states.get(request.group))
        return dataclasses.replace(request, curriculum=curriculum, state=state)

    def _state_to_send(self, group: int) -> RolloutState | None:
        return self._states.get(group)

    def _work(self) -> tuple[int, int]:
        """How many units of work the groups share out, and the episodes of each."""
        return self._settings.episodes_per_iteration, 1

    def _episodes(self, iteration: int, group: int, units: range) -> dict[str, Any]:
        before = iteration * self._units
        whole = range(before + units.start, before + units.stop)
        return {"episodes": range(group, _WITHOUT_END, self.groups) if self._horizon else whole}

    def _send(self, requests: list[RolloutRequest]) -> list[tuple[list[int], ObjectFuture]]:
        """One call for all the groups of each executor."""
        calls = []
        bundles: dict[int, list[RolloutRequest]] = defaultdict(list)
        for request in requests:
            bundles[self._envs.executor_of(request.group)].append(request)
        for executor, bundle in bundles.items():
            groups = [request.group for request in bundle]
            names = f"{'groups' if len(groups) > 1 else 'group'} {', '.join(map(str, groups))}"
            label = f"{names} of iteration {bundle[0].iteration + 1}"
            # Plain pickle is several times as quick, but refs need the Runner's.
            refs = (ref for request in bundle for ref in request.policies.values())
            has_refs = any(isinstance(ref, ObjectRef) for ref in refs)
            packed = bundle if has_refs else pickle.dumps(bundle, 5)
            calls.append((groups, self._executors.submit(label, executor, "collect_each", packed)))
        return calls

    def _receive(self, calls: list[tuple[list[int], ObjectFuture]]) -> dict[int, Any]:
        bundles = self._executors.get([future for _, future in calls])
        groups = (group for each, _ in calls for group in each)
        return dict(zip(groups, itertools.chain(*bundles), strict=True))

    def _shares(self, total: int) -> list[int]:
        each, extra = divmod(total, self.groups)
        return [each + (group < extra) for group in range(self.groups)]


class PopulationSource(RolloutSource):
    """An evolution strategy's source. A unit of work is one direction's mirrored candidates."""

    def _work(self) -> tuple[int, int]:
        settings: Any = self._settings
        return settings.population // 2, 2 * settings.episodes_per_candidate

    def _episodes(self, iteration: int, group: int, units: range) -> dict[str, Any]:
        directions = super()._episodes(iteration, group, units)["episodes"]
        each = self._work()[1] // 2
        # Mirrored candidates meet the same episodes, so that luck cancels between them.
        numbers = [n * each + k for n in directions for _ in range(2) for k in range(each)]
        return {"episodes": numbers, "directions": units, "returns_only": True}


class DatasetSource:
    """An offline run's source. It steps no env: its `steps` are the learner's gradient steps."""

    envs = groups = 0

    def __init__(self, per_iteration: int, budget: int | None) -> None:
        self._per_iteration, self._budget, self._taken = per_iteration, budget or _WITHOUT_END, 0

    def is_repeatable(self, acting: ActingPolicies) -> bool:
        return True

    def submit(self, plan: RolloutPlan, iteration: int) -> None:
        """The learner has the data."""

    def result(self) -> list[RolloutResult]:
        steps = min(self._per_iteration, self._budget - self._taken)
        return [RolloutResult({}, steps, np.zeros(0), np.zeros(0, np.int64), np.zeros(0, bool))]

    def advance(self, results: Sequence[RolloutResult]) -> None:
        self._taken += results[0].steps

    def metrics(self, scores: dict[str, float]) -> dict[str, float]:
        """Its only episodes are those of evaluation."""
        names = ("return_mean", "length_mean", "success_rate")
        means = {name: scores[f"eval_{name}"] for name in names if f"eval_{name}" in scores}
        return means | {"gradient_steps": self._taken}

    def state_dict(self) -> dict[int, RolloutState]:
        return {0: {"taken": self._taken}}

    def load_state_dict(self, stored: dict[int, RolloutState]) -> None:
        self._taken = stored[0]["taken"]
