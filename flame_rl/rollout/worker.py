"""The service that executors run. Its calls are pure: its live envs and policies are a cache."""

import contextlib
import functools
import os
import pickle
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flame_rl.data.rollout import step_reader
from flame_rl.envs import goals
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.engine import mujoco_untimed
from flame_rl.envs.engines import find_engine
from flame_rl.envs.group import EnvGroup
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.masks import FORM
from flame_rl.envs.spec import EnvCall, EnvSpec
from flame_rl.envs.vector_engine import VectorEngine
from flame_rl.envs.wrappers import has_method
from flame_rl.errors import ContractError, InputError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng, Weights
from flame_rl.policy.function import FunctionPolicy, FunctionSpec
from flame_rl.rollout import recovery
from flame_rl.rollout.collectors import EpisodeCollector, RolloutCollector
from flame_rl.rollout.games import GameCollector
from flame_rl.rollout.inspection import inspect_env
from flame_rl.rollout.loops import Loop, LoopCollector
from flame_rl.rollout.population import PopulationCollector
from flame_rl.rollout.request import (
    CHUNKS,
    MIRRORED,
    SOLE_POLICY,
    Curriculum,
    InlinePolicy,
    RolloutRequest,
    RolloutResult,
)
from flame_rl.rollout.symmetry import Mirror
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.spaces import leaves
from flame_sdk import ObjectRef, get_object


@dataclass
class _LiveEnvs:
    """An Engine, or for games an EnvGroup, with what it was built for."""

    engine: Any
    built_for: tuple[object, ...]
    position: tuple[int, int] | None = None
    """The group and the iteration that can continue from these envs as they stand."""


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
        self._live: dict[Hashable, _LiveEnvs] = {}
        self._policies: dict[str, _CachedPolicy] = {}
        self._engines: dict[Hashable, tuple[EnvSpec, Any]] = {}
        self._calls: dict[str, list[EnvCall]] = {name: [] for name in envs}
        self.guest: Any = None
        """What `apply` has left here: the host of this executor's shards."""

    def __call__(self, method: str, *args: Any) -> Any:
        """A callable service runs on every executor, where an instance would have only one."""
        return getattr(self, method)(*args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        weakref.finalize(self, _close, self._live)

    def close(self) -> None:
        _close(self._live)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """For code that needs torch, which this module must not import."""
        return function(self, *args)

    def ask_guest(self, *args: Any) -> Any:
        return self.guest(*args)

    def inspect(self, env: str, seed: int) -> EnvInfo:
        with isolated(derive(seed, Purpose.PROBE)):
            if self._envs[env].one_env:
                self.close()
            return inspect_env(self._envs[env], seed)

    def has_method(self, env: str, name: str, seed: int) -> bool:
        spec, look = self._envs[env], functools.partial(has_method, name)
        if spec.one_env:
            self.close()
        with isolated(derive(seed, Purpose.PROBE)):
            envs = (
                VectorEngine(spec, 1, seed)
                if spec.engine == "vector"
                else EnvGroup(spec, 1, [seed])
            )
            with contextlib.closing(envs):
                return bool(envs.apply(look))

    def is_repeatable(self, request: RolloutRequest) -> bool:
        """Whether one env, given the same seeds and actions twice, does the same."""
        results: list[Any] = [self.collect(request) for _ in range(2)]
        self.close()
        tables = ([part.to_batch().table for part in x.batches.values()] for x in results)
        ours, theirs = (leaves(tuple((t["observations"], t["rewards"]) for t in x)) for x in tables)
        return any(x.failures for x in results) or all(map(np.array_equal, ours, theirs))

    def score_goals(self, curriculum: Curriculum, seed: int, *rows: Any) -> Any:
        """As a GoalScorer, by an env that has followed the curriculum and never steps."""
        spec, calls = self._envs["train"], self._all_calls("train", curriculum)
        if calls is None:
            return None
        name = None if spec.one_env else "goals"
        with isolated(derive(seed, Purpose.PROBE)):
            live = self._live.get(name)
            if live and (live.built_for[0] != "train" or live.engine.applied[0] > len(calls)):
                self._live.pop(name).engine.close()
            if name not in self._live:
                self._live[name] = _LiveEnvs(GymnasiumEngine(spec, 1, seed), ("train",))
                self._live[name].engine.reset(np.arange(1), np.array([seed % 2**31]))
            live = self._live[name]
            if live.engine.applied[0] < len(calls) or curriculum.params:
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
        live, restarted = self._open_envs(request, policies, len(calls)), 0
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
            stand_in = self._engine_for(request.env, (), ())[1]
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

    def _engine_for(
        self, env: str, mask_keys: tuple[str, ...], watched_keys: tuple[str, ...]
    ) -> tuple[EnvSpec, Any]:
        """The env with these keys of `info` kept, and the quickest class that can step it."""
        key = env, mask_keys, watched_keys
        if key not in self._engines:
            kept = tuple(dict.fromkeys(self._envs[env].info_keys + mask_keys + watched_keys))
            spec = self._envs[env].replace(info_keys=kept, mask_keys=mask_keys)
            self._engines[key] = spec, find_engine(spec)[0]
        return self._engines[key]

    def _choose_engine(
        self, request: RolloutRequest, mask_keys: tuple[str, ...], calls: int
    ) -> tuple[EnvSpec, Any]:
        spec, kind = self._engine_for(request.env, mask_keys, request.watched_keys)
        if request.own_loop and spec.engine == "vector":
            raise InputError('collect= needs single envs, so leave out engine="vector".')
        needs_real_envs = calls and not (spec.is_batched or spec.engine == "vector")
        # Episodes that single envs began can go on only there.
        is_mid_episode = getattr(kind, "shares_generator", False) and "digests" in (
            request.state or ()
        )
        if request.own_loop or needs_real_envs or is_mid_episode:
            return spec, GymnasiumEngine
        return spec, kind

    def _open_envs(
        self, request: RolloutRequest, policies: dict[str, BatchedPolicy], calls: int
    ) -> _LiveEnvs:
        """In training each group has envs of its own. Whole games and other requests share some."""
        mask_keys = () if request.matchups else policies[SOLE_POLICY].preprocessor.info_keys
        spec, kind = self._choose_engine(request, mask_keys, calls)
        built_for = request.env, spec.info_keys, mask_keys, kind
        name: Hashable = None
        key = request.seed, Purpose.BUILDING
        seed = derive(*key, 0)
        if request.purpose == Purpose.TRAINING and (not spec.one_env or kind is BatchedEngine):
            name, seed = 0 if request.matchups else request.group, derive(*key, request.group + 1)
        elif kind is BatchedEngine:  # What `setup` draws must differ between chunks of episodes.
            name = request.env, request.purpose, request.group % CHUNKS
            seed = derive(*key, request.purpose, request.group % CHUNKS)
        if spec.engine == "vector":  # This may be the only seed that it follows.
            seed = derive(seed, request.purpose, request.group, request.iteration)
        live = self._live.get(name)
        if live and not (live.built_for == built_for and _can_serve(live, request, calls)):
            self._live.pop(name).engine.close()
        if name not in self._live and request.matchups:
            stand_in = None if kind is GymnasiumEngine else kind
            self._live[name] = _LiveEnvs(EnvGroup(spec, request.slots, key, stand_in), built_for)
        elif name not in self._live:
            self._live[name] = _LiveEnvs(kind(spec, request.slots, seed), built_for)
        return self._live[name]


def _fetch(ref: ObjectRef | InlinePolicy) -> Any:
    return pickle.loads(ref.pickled) if isinstance(ref, InlinePolicy) else get_object(ref)


def _can_serve(live: _LiveEnvs, request: RolloutRequest, calls: int) -> bool:
    """Whether these envs would give the bits that new ones do."""
    engine = live.engine
    spare = len(engine.applied) - request.slots
    if spare < 0 or (spare and engine.size_matters):
        return False
    if live.position == (request.group, request.iteration):
        return True
    # Neither a call can be taken back, nor the history of envs that no seed resets.
    if engine.applied.max() > calls or not engine.is_seedable:  # With `overlap`, they may be ahead.
        return False
    return not ((request.horizon or request.state) and (calls or request.curriculum.params))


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


def _close(live: dict[Hashable, _LiveEnvs]) -> None:
    while live:
        live.popitem()[1].engine.close()
