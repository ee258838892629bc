"""The service that executors run. Its calls are pure: the live envs that it keeps are a cache."""

import dataclasses
import os
import pickle
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.engine import Engine, EnvOptions
from flame_rl.envs.engines import open_engine, open_twin
from flame_rl.envs.factory import EnvFactory, ManyAgents
from flame_rl.envs.ordinary import OrdinaryEngine
from flame_rl.envs.stopwatch import mujoco_untimed
from flame_rl.rollout import recovery
from flame_rl.rollout.arena import Arena, probe_agents
from flame_rl.rollout.decider import Decider
from flame_rl.rollout.heads import under
from flame_rl.rollout.lockstep import Lockstep
from flame_rl.rollout.loops import Loop, Loops
from flame_rl.rollout.orders import Cursor, Order, Parcel, Probe, Result, TeamParcel
from flame_rl.rollout.population import Population
from flame_rl.seeding import EpisodeSeeds, Purpose, derive, isolated


@dataclass
class _Live:
    engine: Engine
    recipe: tuple[Any, ...]
    position: tuple[int, int] | None = None
    """The group and the call that can go on from these envs as they stand."""


class Collector:
    def __init__(self, envs: dict[str, EnvFactory], loop: Loop | None) -> None:
        self._envs, self._loop = envs, loop
        self._live: dict[Hashable, _Live] = {}
        self._decider: tuple[bytes, Decider] | None = None
        self._arena = Arena()

    def __call__(self, method: str, *args: Any) -> Any:
        """A callable service runs on every executor, where an instance would have only one."""
        return getattr(self, method)(*args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        weakref.finalize(self, _close, self._live, self._arena)

    def close(self) -> None:
        _close(self._live, self._arena)

    def probe(self, env: str, options: EnvOptions, seed: int) -> Probe:
        options = dataclasses.replace(options, info_keys=(*options.info_keys, "action_mask"))
        with isolated(derive(seed, Purpose.PROBE)):
            if options.one_env:
                self.close()
            seeds = EpisodeSeeds(seed, Purpose.PROBE, range(1)).take(1)
            try:
                engine = open_engine(self._envs[env], 1, options, seed)
            except ManyAgents:
                agents = probe_agents(self._envs[env], options, seeds[0])
                return dataclasses.replace(next(iter(agents.values())), agents=agents)
            try:
                _, infos = engine.reset(np.arange(1), seeds)
            finally:
                engine.close()
        seen, acts = engine.observation_space, engine.action_space
        return Probe.of(seen, acts, "action_mask" in infos, engine.limit, engine.kind)

    def repeats(self, order: Order, options: EnvOptions, parcel: Parcel) -> bool:
        """Whether one env, given the same seeds and actions twice, does the same."""
        first, second = (self.collect(order, options, parcel, None) for _ in range(2))
        self.close()
        assert first
        assert second
        ours, theirs = (
            [(b.table["observations"], b.table["rewards"]) for b in result.all_batches if b]
            for result in (first, second)
        )
        if first.failures or second.failures or not (ours and theirs):
            return True
        pairs = zip(trees.leaves(tuple(ours)), trees.leaves(tuple(theirs)), strict=False)
        return all(np.array_equal(*pair) for pair in pairs)

    def collect(
        self, order: Order, options: EnvOptions, parcel: Parcel | TeamParcel, cursor: Cursor | None
    ) -> Result | None:
        """None asks for the call again, with a cursor that has the actions to replay."""
        start = time.perf_counter()
        result: Result | None
        if isinstance(parcel, TeamParcel):
            result = self._arena.play(self._envs[order.env], order, options, parcel)
        else:
            result = self._play(order, options, parcel, cursor)
        if result:
            result.executor = os.environ.get("FLAME_EXECUTOR", "")
            result.seconds = time.perf_counter() - start
        return result

    def _play(
        self, order: Order, options: EnvOptions, parcel: Parcel, cursor: Cursor | None
    ) -> Result | None:
        key = (order.seed, order.purpose, order.group, order.call)
        decider = self._load(parcel)
        live = self._open(order, options, parcel, decider)
        engine, restarted = live.engine, 0
        in_place, live.position = live.position == (order.group, order.call), None
        if cursor and not in_place:
            if "actions" not in cursor:
                return None
            with isolated(derive(*key, 1)):
                restarted = recovery.replay(engine, cursor, order.replay_limit)
        rng = None if order.deterministic else np.random.default_rng([*key, 1])
        with isolated(derive(*key)), mujoco_untimed():
            if order.own_loop:
                assert self._loop
                assert isinstance(engine, OrdinaryEngine)
                twin = open_twin(self._envs[order.env], engine, len(order.episodes), options)
                result = Loops(self._loop, engine, decider, order, rng, twin).play_episodes()
            elif order.directions:
                actor = under(parcel.weights, "actor.")
                result = Population(engine, decider, order, actor).play_episodes()
            elif order.horizon:
                result = Lockstep(engine, decider, order, rng).play_fragment(cursor)
                live.position = (
                    (order.group, order.call + 1) if order.purpose == Purpose.TRAINING else None
                )
            else:
                result = Lockstep(engine, decider, order, rng).play_episodes()
        assert result.batch is not None
        if order.returns_only:
            result.batch = None
        elif not result.batch.lengths.all():  # An env failed at its first step.
            result.batch = result.batch.select(np.flatnonzero(result.batch.lengths))
        result.restarted, result.failures = restarted, engine.take_failures()
        return result

    def _load(self, parcel: Parcel) -> Decider:
        if not self._decider or self._decider[0] != parcel.blueprint:
            self._decider = parcel.blueprint, Decider(pickle.loads(parcel.blueprint))
        self._decider[1].load(parcel.weights)
        return self._decider[1]

    def _open(self, order: Order, options: EnvOptions, parcel: Parcel, decider: Decider) -> _Live:
        """The envs for an order. In training each group has its own; other orders share some."""
        keys = tuple(dict.fromkeys(options.info_keys + decider.preprocessor.info_keys))
        kind = "gymnasium" if order.own_loop or parcel.env_calls else options.engine
        options = dataclasses.replace(options, info_keys=keys, engine=kind)
        own = order.purpose == Purpose.TRAINING and not options.one_env
        name = order.group if own else None
        recipe = order.env, dataclasses.replace(options, engine="")
        if live := self._live.get(name):
            spare = len(live.engine.seeds) - order.slots
            fits = live.recipe == recipe and (
                spare == 0 if live.engine.size_matters else spare >= 0
            )
            fits &= kind != "gymnasium" or isinstance(live.engine, OrdinaryEngine)
            # A call made on an env cannot be taken back, so replay needs envs without later ones.
            must_replay = order.horizon and live.position != (order.group, order.call)
            if not fits or (must_replay and parcel.env_calls):
                self._live.pop(name).engine.close()
        if name not in self._live:
            seed = derive(order.seed, Purpose.BUILDING, order.group + 1 if own else 0)
            engine = open_engine(self._envs[order.env], order.slots, options, seed)
            self._live[name] = _Live(engine, recipe)
        engine = self._live[name].engine
        engine.cap = order.cap
        if isinstance(engine, OrdinaryEngine):
            engine.calls = parcel.env_calls
        return self._live[name]


def _close(live: dict[Hashable, _Live], arena: Arena) -> None:
    arena.close()
    while live:
        live.popitem()[1].engine.close()
