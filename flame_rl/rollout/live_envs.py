"""An executor's live envs: which serve a request, and when they are built and closed."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.engines import find_engine
from flame_rl.envs.games import has_agents
from flame_rl.envs.group import EnvGroup
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import InputError
from flame_rl.rollout import recovery
from flame_rl.rollout.request import CHUNKS, RolloutRequest, ScarceEnvs
from flame_rl.seeding import Purpose, derive


@dataclass
class LiveGroup:
    """An Engine, or for games an EnvGroup, with what it was built for."""

    engine: Any
    built_for: tuple[object, ...]
    """The env's name first."""
    position: tuple[int, int] | None = None
    """The group and the iteration that can continue from these envs as they stand."""
    scarce_group: int | None = None


class LiveEnvs:
    """A cache. Whatever it has or lacks, a request gets envs that give the same bits."""

    def __init__(self, envs: dict[str, EnvSpec]) -> None:
        self._envs = envs
        self._live: dict[Hashable, LiveGroup] = {}
        self._engines: dict[Hashable, tuple[EnvSpec, Any]] = {}

    def open(self, request: RolloutRequest, mask_keys: tuple[str, ...], calls: int) -> LiveGroup:
        """In training each group has envs of its own. Whole games and other requests share some."""
        if request.scarce:
            return self._open_scarce(request, request.scarce, mask_keys)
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
            self._close(name)
        if name not in self._live and request.matchups:
            stand_in = None if kind is GymnasiumEngine else kind
            self._live[name] = LiveGroup(EnvGroup(spec, request.slots, key, stand_in), built_for)
        elif name not in self._live:
            self._live[name] = LiveGroup(kind(spec, request.slots, seed), built_for)
        return self._live[name]

    def of_scarce(self, env: str, seed: int, scarce: ScarceEnvs) -> LiveGroup:
        """A scarce group as it stands. If it is not here, its envs are built."""
        name = self._name_of(env, scarce)
        live = self._live.get(name)
        if live and (live.built_for[0], live.scarce_group) == (env, scarce.group):
            return live
        self._close(name)
        return self._host(env, self._envs[env], seed, scarce, None)

    def close_scarce(self, env: str, scarce: ScarceEnvs) -> None:
        self._close(self._name_of(env, scarce))

    def for_goals(self, seed: int, calls: int) -> LiveGroup:
        """One training env that has been reset, and has had no more than that many calls."""
        spec = self._envs["train"]
        name = None if spec.one_env else "goals"
        live = self._live.get(name)
        if live and (live.built_for[0] != "train" or live.engine.applied[0] > calls):
            self._close(name)
        if name not in self._live:
            self._live[name] = LiveGroup(GymnasiumEngine(spec, 1, seed), ("train",))
            self._live[name].engine.reset(np.arange(1), np.array([seed % 2**31]))
        return self._live[name]

    def close(self) -> None:
        while self._live:
            self._live.popitem()[1].engine.close()

    def engine_for(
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
        spec, kind = self.engine_for(request.env, mask_keys, request.watched_keys)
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

    def _open_scarce(
        self, request: RolloutRequest, scarce: ScarceEnvs, mask_keys: tuple[str, ...]
    ) -> LiveGroup:
        spec = self.engine_for(request.env, mask_keys, request.watched_keys)[0]
        live = self.of_scarce(request.env, request.seed, scarce)
        if _is_past_replay(live, request):
            self.close_scarce(request.env, scarce)
            live = self.of_scarce(request.env, request.seed, scarce)
        if live.built_for != (request.env, spec.info_keys, spec.mask_keys, scarce.indices):
            live = self._host(request.env, spec, request.seed, scarce, live.engine)
        return live

    def _host(
        self, env: str, spec: EnvSpec, seed: int, scarce: ScarceEnvs, inherited: EnvGroup | None
    ) -> LiveGroup:
        """Puts a scarce group in an engine for this spec, and builds the envs that it lacks."""
        name, size, first = self._name_of(env, scarce), len(scarce.indices), scarce.indices.start
        seed = derive(seed, Purpose.BUILDING, 0 if spec.one_env else scarce.group + 1)
        self._live.pop(name, None)
        group = EnvGroup(spec, size, [seed], None, first, inherited)
        built_for = env, spec.info_keys, spec.mask_keys, scarce.indices
        live = self._live[name] = LiveGroup(group, built_for, scarce_group=scarce.group)
        try:
            if not has_agents(group.envs[0]):
                live.engine = GymnasiumEngine(spec, size, seed, group)
        except BaseException:
            self._close(name)
            raise
        return live

    def _name_of(self, env: str, scarce: ScarceEnvs) -> Hashable:
        return None if self._envs[env].one_env else (env, scarce.group)

    def _close(self, name: Hashable) -> None:
        if live := self._live.pop(name, None):
            live.engine.close()


def _can_serve(live: LiveGroup, request: RolloutRequest, calls: int) -> bool:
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


def _is_past_replay(live: LiveGroup, request: RolloutRequest) -> bool:
    """Whether an env has had a call that an episode, which is to be replayed, began without.

    The driver gives up the episodes that an evaluation would leave so. That leaves only a rollout
    that is tried again.
    """
    state, applied = request.state, live.engine.applied
    if not state or live.position == (request.group, request.iteration):
        return False
    slots = np.flatnonzero(recovery.replayable(state, request))
    slots = slots[slots < len(applied)]
    return bool((applied[slots] > state["applied"][slots]).any())
