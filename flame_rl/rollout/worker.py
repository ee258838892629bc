"""The service that executors run. Its calls are pure: its live envs and policies are a cache."""

import contextlib
import functools
import os
import pickle
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from flame_rl.data.rollout import step_reader
from flame_rl.envs import goals
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.engine import Engine, mujoco_untimed
from flame_rl.envs.engines import find_engine
from flame_rl.envs.group import EnvGroup
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.indices import in_a_run
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.masks import FORM
from flame_rl.envs.spec import EnvCall, EnvSpec
from flame_rl.envs.vector_engine import VectorEngine
from flame_rl.envs.wrappers import check_call, has_method
from flame_rl.errors import ContractError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng, Weights
from flame_rl.policy.function import FunctionPolicy, FunctionSpec
from flame_rl.rollout import recovery
from flame_rl.rollout.collectors import EpisodeCollector, RolloutCollector
from flame_rl.rollout.games import GameCollector
from flame_rl.rollout.inspection import inspect_env
from flame_rl.rollout.live_envs import LiveEnvs
from flame_rl.rollout.loops import Loop, LoopCollector
from flame_rl.rollout.population import PopulationCollector
from flame_rl.rollout.request import (
    MIRRORED,
    SOLE_POLICY,
    Curriculum,
    InlinePolicy,
    RolloutRequest,
    RolloutResult,
    ScarceEnvs,
)
from flame_rl.rollout.symmetry import Mirror
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.spaces import leaves
from flame_sdk import ObjectRef, get_object

_TRIALS = 3


class _CachedPolicy(NamedTuple):
    ref_key: str
    pickled_spec: bytes
    weights: Weights
    policy: BatchedPolicy


class RolloutWorker:
    """Collects rollouts on one executor, with the collector that each request calls for.

    A method returns None to be asked again in full: with the calls that its Curriculum skips, and
    with the actions to replay in its state.
    """

    def __init__(self, envs: dict[str, EnvSpec], loop: Loop | None, device: str = "cpu") -> None:
        self._envs, self._loop, self._device = envs, loop, device
        self._live = LiveEnvs(envs)
        self._policies: dict[str, _CachedPolicy] = {}
        self._calls: dict[str, list[EnvCall]] = {name: [] for name in envs}
        self.guest: Any = None
        """What `apply` has left here: the host of this executor's shards."""

    def __call__(self, method: str, *args: Any) -> Any:
        """A callable service runs on every executor, where an instance would have only one."""
        with in_a_run():
            return getattr(self, method)(*args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        weakref.finalize(self, self._live.close)

    def close(self) -> None:
        self._live.close()

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """For code that needs torch, which this module must not import."""
        return function(self, *args)

    def ask_guest(self, *args: Any) -> Any:
        return self.guest(*args)

    def inspect(self, env: str, seed: int, scarce: ScarceEnvs, is_sole: bool) -> EnvInfo:
        """An env that proves to be scarce stays open, for the run to go on with."""
        spec = self._envs[env]
        with isolated(derive(seed, Purpose.PROBE)):
            kind = find_engine(spec)[0]
            if issubclass(kind, Engine) and kind is not GymnasiumEngine:
                if spec.one_env:
                    self.close()
                return inspect_env(spec, seed)
            info = inspect_env(spec, seed, self._live.of_scarce(env, seed, scarce).engine)
            if not (info.has_single_envs and (is_sole or info.asks_for_index)):
                self._live.close_scarce(env, scarce)
            return info

    def has_method(self, env: str, name: str, seed: int, scarce: ScarceEnvs | None) -> bool:
        spec, look = self._envs[env], functools.partial(has_method, name)
        with isolated(derive(seed, Purpose.PROBE)):
            if scarce:
                return bool(self._live.of_scarce(env, seed, scarce).engine.apply(look))
            if spec.one_env:
                self.close()
            envs = (
                VectorEngine(spec, 1, seed)
                if spec.engine == "vector"
                else EnvGroup(spec, 1, [seed])
            )
            with contextlib.closing(envs):
                return bool(envs.apply(look))

    def check_call(self, call: EnvCall, seed: int, scarce: ScarceEnvs) -> None:
        """In place of a trial, which would need a spare env."""
        engine = self._live.of_scarce("train", seed, scarce).engine
        engine.apply(functools.partial(check_call, call))

    def is_repeatable(self, request: RolloutRequest) -> bool:
        """Whether one env, given the same seeds and actions twice, does the same.

        A trial that a failure of the env has spoiled is made again, on other episodes.
        """
        for attempt in range(_TRIALS):
            trial = replace(request, episodes=[n + attempt for n in request.episodes])
            results: list[Any] = [self.collect(trial) for _ in range(2)]
            is_same = _have_same_steps(*results)
            if is_same or not any(result.failures for result in results):
                break
        if not request.scarce:
            self.close()
        return is_same

    def score_goals(
        self, curriculum: Curriculum, seed: int, scarce: ScarceEnvs | None, *rows: Any
    ) -> Any:
        """As a GoalScorer, by an env that has followed the curriculum and does not step for it."""
        calls = self._all_calls("train", curriculum)
        if calls is None:
            return None
        with isolated(derive(seed, Purpose.PROBE)):
            if scarce:
                live = self._live.of_scarce("train", seed, scarce)
            else:
                live = self._live.for_goals(seed, len(calls))
            is_training = scarce and live.position  # It takes its calls between episodes.
            if not is_training and (live.engine.applied[0] < len(calls) or curriculum.params):
                live.engine.calls, live.position = calls, None
                live.engine.set_params(curriculum.params)
                live.engine.update_env(0)
            space = live.engine.observation_space["desired_goal"]
            scores = live.engine.apply(functools.partial(goals.score_goals, space, *rows))
        if isinstance(scores, Exception):
            raise scores
        return scores

    def collect_each(self, requests: list[RolloutRequest] | bytes) -> list[RolloutResult | None]:
        """All the groups of one executor. The requests may come pickled."""
        unpickled = pickle.loads(requests) if isinstance(requests, bytes) else requests
        return [self.collect(request) for request in unpickled]

    def collect(self, request: RolloutRequest) -> RolloutResult | None:
        start, calls = time.perf_counter(), self._all_calls(request.env, request.curriculum)
        if calls is None:
            return None
        key = request.seed, request.purpose, request.group, request.iteration
        policies = self._load_policies(request)
        mask_keys = () if request.matchups else policies[SOLE_POLICY].preprocessor.info_keys
        live, restarted = self._live.open(request, mask_keys, len(calls)), 0
        engine, is_in_place = live.engine, live.position == (request.group, request.iteration)
        engine.calls, live.position = calls, None
        if not (is_in_place or request.matchups):
            if recovery.lacks_actions(request.state):
                return None
            with isolated(derive(*key, 1)):
                restarted = recovery.restore(engine, request)
        with isolated(derive(*key)), mujoco_untimed():
            result = self._play(engine, policies, request, np.random.default_rng([*key, 1]))
            if request.mirrors and result.steps:
                mirror = Mirror(engine, policies[SOLE_POLICY], checks=request.iteration < 2)
                result.batches[MIRRORED] = mirror(result.batches[SOLE_POLICY])
                policies[MIRRORED] = policies[SOLE_POLICY]
            if request.purpose == Purpose.TRAINING:
                _add_moments(result, policies, has_steps=not request.returns_only)
        if result.state and request.purpose == Purpose.TRAINING:
            live.position = request.group, request.iteration + 1
        self._refuse_late_masks(request, result, policies)
        batches = {} if request.returns_only else result.batches
        result.batches = {name: batch.nonempty() for name, batch in batches.items() if batch.steps}
        result.restarted = restarted
        if isinstance(engine, BatchedEngine):
            result.flaws = engine.batch.numbers.flaws()
        spec = self._envs[request.env]
        result.failures = engine.take_failures() if spec.env_retries or not spec.step_timeout else 0
        result.executor = os.environ.get("FLAME_EXECUTOR", "")
        result.seconds = time.perf_counter() - start
        return result

    def _all_calls(self, env: str, curriculum: Curriculum) -> list[EnvCall] | None:
        calls, count = self._calls[env], curriculum.skipped + len(curriculum.calls)
        if curriculum.skipped > len(calls):
            return None
        calls += curriculum.calls[len(calls) - curriculum.skipped :]
        return calls if count == len(calls) else calls[:count]

    def _play(
        self, engine: Any, policies: dict[str, BatchedPolicy], request: RolloutRequest, rng: Rng
    ) -> RolloutResult:
        spec = self._envs[request.env]
        if request.matchups:
            return GameCollector(spec, engine, policies, request, rng).play()
        engine.catch_up(len(engine.calls))
        engine.set_params(request.curriculum.params)
        engine.share_generator(rng.spawn(1)[0] if rng and request.horizon else None)
        policy, rng = policies[SOLE_POLICY], None if request.deterministic else rng
        if self._loop and request.own_loop:
            stand_in = self._live.engine_for(request.env, (), ())[1]
            return LoopCollector(self._loop, spec, stand_in, engine, policy, request, rng).play()
        if request.horizon:
            return RolloutCollector(engine, policy, request, rng).play()
        collector = PopulationCollector if request.directions else EpisodeCollector
        result = collector(engine, policy, request, rng).play()
        if request.purpose == Purpose.TRAINING and isinstance(engine, BatchedEngine):
            result.state = {"env": engine.state_dict()}  # It may outlast an episode.
        return result

    def _refuse_late_masks(
        self, request: RolloutRequest, result: RolloutResult, policies: dict[str, BatchedPolicy]
    ) -> None:
        for name, batch in result.batches.items():
            for key in request.watched_keys if policies[name].is_unmasked else ():
                if key in batch.table["infos"]:
                    raise ContractError(
                        f"{self._envs[request.env].name} gave info[{key!r}] at a step, but not at "
                        f"its first reset, so the policy does not obey it. {FORM}"
                    )

    def _load_policies(self, request: RolloutRequest) -> dict[str, BatchedPolicy]:
        """A policy is fetched when it first acts here, and again only once it has changed."""
        cache, names = self._policies, request.policy_names
        cache = self._policies = {name: cache[name] for name in names if name in cache}
        for name, ref in request.policies.items():
            old = cache.get(name)
            if not old or old.ref_key != ref.key:
                pickled, weights = _fetch(ref)
                policy = old.policy if old and old.pickled_spec == pickled else self._build(pickled)
                cache[name] = _CachedPolicy(ref.key, pickled, weights, policy)
            cache[name].policy.load(cache[name].weights)
        return {name: cache[name].policy for name in request.policies}

    def _build(self, pickled_spec: bytes) -> BatchedPolicy:
        spec = pickle.loads(pickled_spec)
        is_function = isinstance(spec, FunctionSpec)
        return FunctionPolicy(spec) if is_function else BatchedPolicy(spec, self._device)


def _fetch(ref: ObjectRef | InlinePolicy) -> Any:
    return pickle.loads(ref.pickled) if isinstance(ref, InlinePolicy) else get_object(ref)


def _have_same_steps(*results: RolloutResult) -> bool:
    tables = ([part.to_batch().table for part in x.batches.values()] for x in results)
    ours, theirs = (leaves(tuple((t["observations"], t["rewards"]) for t in x)) for x in tables)
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def _add_moments(
    result: RolloutResult, policies: dict[str, BatchedPolicy], has_steps: bool
) -> None:
    """Sums on the executor what the driver would otherwise sum for every group in turn."""
    for name, batch in result.batches.items():
        preprocessor = policies[name].preprocessor
        if preprocessor.learns_from_moments or not has_steps:
            lookback = preprocessor.lookback if preprocessor.normalizers else 0
            reader = step_reader(batch, lookback)
            result.moments[name] = preprocessor.moments(reader) if batch.steps else {}
