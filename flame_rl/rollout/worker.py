"""The service that executors run. Its calls are pure: its live envs and policies are a cache."""

import functools
import os
import pickle
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flame_rl.connectors.base import BatchStepReader
from flame_rl.envs import goals
from flame_rl.envs.engine import mujoco_untimed
from flame_rl.envs.engines import find_engine, open_engine
from flame_rl.envs.group import EnvGroup
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.masks import FORM
from flame_rl.envs.spec import EnvCall, EnvSpec
from flame_rl.errors import ContractError, InputError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng, Weights
from flame_rl.policy.function import build_policy
from flame_rl.rollout import recovery
from flame_rl.rollout.games import GameCollector
from flame_rl.rollout.inspection import inspect_env
from flame_rl.rollout.loops import Loop, LoopCollector
from flame_rl.rollout.request import SOLE_POLICY, InlinePolicy, RolloutRequest, RolloutResult
from flame_rl.rollout.vector import PopulationCollector, VectorCollector
from flame_rl.seeding import EpisodeSeeds, Purpose, derive, isolated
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
    """Collects rollouts on one executor, with the collector that each request calls for."""

    def __init__(self, envs: dict[str, EnvSpec], loop: Loop | None, device: str = "cpu") -> None:
        self._envs, self._loop, self._device = envs, loop, device
        self._live: dict[Hashable, _LiveEnvs] = {}
        self._policies: dict[str, _CachedPolicy] = {}

    def __call__(self, method: str, *args: Any) -> Any:
        """A callable service runs on every executor, where an instance would have only one."""
        return getattr(self, method)(*args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        weakref.finalize(self, _close, self._live)

    def close(self) -> None:
        _close(self._live)

    def inspect(self, env: str, seed: int) -> EnvInfo:
        (episode_seed,) = EpisodeSeeds(seed, Purpose.PROBE, range(1)).take(1)
        with isolated(derive(seed, Purpose.PROBE)):
            if self._envs[env].one_env:
                self.close()
            return inspect_env(self._envs[env], seed, episode_seed)

    def is_repeatable(self, request: RolloutRequest) -> bool:
        """Whether one env, given the same seeds and actions twice, does the same."""
        results: list[Any] = [self.collect(request) for _ in range(2)]
        self.close()
        ours, theirs = (
            leaves(tuple((b.table["observations"], b.table["rewards"]) for b in r.batches.values()))
            for r in results
        )
        return any(r.failures for r in results) or all(map(np.array_equal, ours, theirs))

    def score_goals(self, seed: int, calls: list[EnvCall], *rows: Any) -> Any:
        """As a GoalScorer, by an env that has had these calls and never steps."""
        spec = self._envs["train"]
        name = None if spec.one_env else "goals"
        with isolated(derive(seed, Purpose.PROBE)):
            live = self._live.get(name)
            if live and (live.built_for[0] != "train" or live.engine.applied[0] > len(calls)):
                self._live.pop(name).engine.close()
            if name not in self._live:
                engine = open_engine(spec.replace(engine="gymnasium"), 1, seed)
                self._live[name] = _LiveEnvs(engine, ("train",))
                engine.reset(np.arange(1), [seed % 2**31])
            live = self._live[name]
            if live.engine.applied[0] < len(calls):
                live.engine.calls, live.position = calls, None
                live.engine.catch_up(0)
            space = live.engine.observation_space["desired_goal"]
            scores = live.engine.apply(functools.partial(goals.score_goals, space, *rows))
        if isinstance(scores, Exception):
            raise scores
        return scores

    def collect_each(self, requests: list[RolloutRequest] | bytes) -> list[RolloutResult | None]:
        """All the groups of one executor. The requests may come pickled."""
        return list(
            map(self.collect, pickle.loads(requests) if isinstance(requests, bytes) else requests)
        )

    def collect(self, request: RolloutRequest) -> RolloutResult | None:
        """One rollout. None asks for the request again, with the actions to replay in its state."""
        start, key = time.perf_counter(), (request.seed, request.purpose, request.group)
        key_now, policies = (*key, request.iteration), self._load_policies(request)
        live, restarted = self._open_envs(request, policies), 0
        in_place, live.position = live.position == (request.group, request.iteration), None
        if request.state and not in_place:
            if "actions" not in request.state:
                return None
            with isolated(derive(*key_now, 1)):
                restarted = recovery.replay(live.engine, request.state, request.replay_limit)
        rng = np.random.default_rng([*key_now, 1])
        with isolated(derive(*key_now)), mujoco_untimed():
            result = self._play(live.engine, policies, request, rng)
            if request.purpose == Purpose.TRAINING:
                _summarize(result, policies, has_steps=not request.returns_only)
        if result.state and request.purpose == Purpose.TRAINING:
            live.position = request.group, request.iteration + 1
        self._refuse_late_masks(request, result, policies)
        batches = {} if request.returns_only else result.batches
        result.batches = {name: batch.nonempty() for name, batch in batches.items() if batch.steps}
        result.restarted, result.failures = restarted, live.engine.take_failures()
        result.executor = os.environ.get("FLAME_EXECUTOR", "")
        result.seconds = time.perf_counter() - start
        return result

    def _play(
        self, engine: Any, policies: dict[str, BatchedPolicy], request: RolloutRequest, rng: Rng
    ) -> RolloutResult:
        spec = self._envs[request.env]
        if request.matchups:
            return GameCollector(spec, engine, policies, request, rng).play()
        policy, rng = policies[SOLE_POLICY], None if request.deterministic else rng
        if self._loop and request.own_loop:
            return LoopCollector(self._loop, spec, engine, policy, request, rng).play_episodes()
        if request.directions:
            return PopulationCollector(engine, policy, request).play_episodes()
        collector = VectorCollector(engine, policy, request, rng)
        return collector.play_fragment() if request.horizon else collector.play_episodes()

    def _refuse_late_masks(
        self, request: RolloutRequest, result: RolloutResult, policies: dict[str, BatchedPolicy]
    ) -> None:
        unmasked = (batch for name, batch in result.batches.items() if policies[name].is_unmasked)
        for key in (k for b in unmasked for k in request.watched_keys if k in b.table["infos"]):
            raise ContractError(
                f"{self._envs[request.env].name} gave info[{key!r}] at a step, but not at its "
                f"first reset, so the policy does not obey it. {FORM}"
            )

    def _load_policies(self, request: RolloutRequest) -> dict[str, BatchedPolicy]:
        """A policy is fetched when it first acts here, and again only once it has changed."""
        cache, names = self._policies, request.policy_names
        cache = self._policies = {name: cache[name] for name in names if name in cache}
        for name, ref in request.policies.items():
            if not (old := cache.get(name)) or old.ref_key != ref.key:
                pickled, weights = _fetch(ref)
                is_same = old and old.pickled_spec == pickled
                policy = old.policy if old and is_same else None
                policy = policy or build_policy(pickle.loads(pickled), self._device)
                cache[name] = _CachedPolicy(ref.key, pickled, weights, policy)
            cache[name].policy.load(cache[name].weights)
        return {name: cache[name].policy for name in request.policies}

    def _open_envs(self, request: RolloutRequest, policies: dict[str, BatchedPolicy]) -> _LiveEnvs:
        """In training each group has envs of its own. Whole games and other requests share some."""
        spec, needs_envs = self._envs[request.env], request.own_loop or request.env_calls
        needed = () if request.matchups else policies[SOLE_POLICY].preprocessor.info_keys
        kept = tuple(dict.fromkeys(spec.info_keys + needed + request.watched_keys))
        built_for = request.env, kept, needed
        is_own = request.purpose == Purpose.TRAINING and not spec.one_env
        name = (0 if request.matchups else request.group) if is_own else None
        if live := self._live.get(name):
            spare = len(live.engine.applied) - request.slots
            fits = spare == 0 if getattr(live.engine, "size_matters", False) else spare >= 0
            fits &= live.built_for == built_for and not (needs_envs and live.engine.is_batched)
            # A call made on an env cannot be taken back, so replay needs envs without later ones.
            must_replay = request.horizon and live.position != (request.group, request.iteration)
            is_ahead = live.engine.applied.max() > len(request.env_calls)  # As `overlap` can be.
            # Nor can the history of envs that no seed resets.
            is_stale = not getattr(live.engine, "is_seedable", True) and (
                must_replay or not request.horizon
            )
            if not fits or is_ahead or is_stale or (must_replay and request.env_calls):
                self._live.pop(name).engine.close()
        if name not in self._live:
            if needs_envs and spec.engine == "vector":
                raise InputError(
                    'collect= and call_envs need single envs, so leave out engine="vector".'
                )
            wanted = "gymnasium" if needs_envs else spec.engine
            spec = spec.replace(info_keys=kept, mask_keys=needed, engine=wanted)
            key = request.seed, Purpose.BUILDING
            if request.matchups:
                engine: Any = EnvGroup(spec, request.slots, key, find_engine(spec))
            else:
                seed = derive(*key, is_own * (request.group + 1))
                if spec.engine == "vector":  # This may be the only seed that it follows.
                    seed = derive(seed, request.purpose, request.group, request.iteration)
                engine = open_engine(spec, request.slots, seed)
            self._live[name] = _LiveEnvs(engine, built_for)
        self._live[name].engine.calls = request.env_calls
        return self._live[name]


def _fetch(ref: ObjectRef | InlinePolicy) -> Any:
    return pickle.loads(ref.pickled) if isinstance(ref, InlinePolicy) else get_object(ref)


def _summarize(result: RolloutResult, policies: dict[str, BatchedPolicy], has_steps: bool) -> None:
    """Sums on the executor what the driver would otherwise sum for every group in turn."""
    result.sum_episodes()
    for name, batch in result.batches.items():
        if (preprocessor := policies[name].preprocessor).learns_from_moments or not has_steps:
            result.moments[name] = preprocessor.moments(BatchStepReader(batch, batch.step_rows))


def _close(live: dict[Hashable, _LiveEnvs]) -> None:
    while live:
        live.popitem()[1].engine.close()
