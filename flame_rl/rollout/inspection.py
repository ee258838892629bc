"""Builds one env or game on an executor, and looks at it before any policy exists."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

from flame_rl.envs import batched_trial, masks
from flame_rl.envs.batched import BatchedEnv
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.engine import Engine
from flame_rl.envs.engines import find_engine
from flame_rl.envs.env_batch import SingleEnv
from flame_rl.envs.games import Game, View
from flame_rl.envs.group import EnvGroup
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.normalizers import normalizers_of
from flame_rl.envs.spec import EnvSpec, atari_advice
from flame_rl.envs.vector_engine import VectorEngine
from flame_rl.envs.wrappers import blanks_of, layers_of
from flame_rl.errors import ContractError, EnvFailure, InputError
from flame_rl.naming import imports
from flame_rl.policy.policy import Policy
from flame_rl.policy.spec import random_policy_spec
from flame_rl.rollout.symmetry import has_mirror
from flame_rl.seeding import EpisodeSeeds, Purpose
from flame_rl.spaces import ActionLayout, Space, check_supported, plain, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker

_TRIAL_STEPS = 8
_ATARI = "flame_rl.envs.atari:"


def inspect_env(spec: EnvSpec, seed: int, single: EnvGroup | None = None) -> EnvInfo:
    """From one reset, and for a BatchedEnv a few steps.

    Args:
        single: For an env that is stepped one at a time, a group of one. It is left open.
    """
    (kind, difference), size = find_engine(spec), 1
    if kind is BatchedEngine:
        size = batched_trial.SIZE
    elif spec.engine == "vector" and not spec.one_env:
        size = 2
    seeds = EpisodeSeeds(seed, Purpose.PROBE, range(1)).take(1).repeat(size)
    if single is not None and not isinstance(single, Engine):
        return _inspect_game(spec, single, int(seeds[0]), kind if issubclass(kind, Game) else Game)
    engine: Engine = single or kind(spec, size, seed)
    both = engine.observation_space, engine.action_space
    more: dict[str, Any] = {"limit": engine.limit}
    with contextlib.nullcontext() if single else contextlib.closing(engine):
        first = trees.take(engine.reset(np.arange(size), seeds)[0], slice(1))
        found = [*masks.in_values(*both, trees.take(first, 0), engine.reset_infos[0])]
        if isinstance(engine, VectorEngine | GymnasiumEngine):
            more |= {"normalizers": tuple(engine.apply(normalizers_of))}
            more |= {"has_mirror": engine.apply(has_mirror)}
        if isinstance(engine, VectorEngine):
            found += engine.apply(_masks_in_methods) if all(x.problem for x in found) else ()
            more |= {"is_seedable": engine.is_seedable, "blanks": engine.blanks}
            more |= {"warnings": tuple(engine.warnings), "notes": engine.notes}
        if isinstance(engine, GymnasiumEngine):
            found += engine.apply(masks.in_members) if all(x.problem for x in found) else ()
            more |= {"blanks": engine.apply(blanks_of), "params": engine.apply(_params_of)}
            more |= {"notes": tuple(_notes(spec, difference, more["params"] is not None))}
            more["asks_for_index"] = engine.asks_for_index
            more["has_single_envs"] = more["params"] is None
            if engine.asks_for_index and not more["has_single_envs"]:
                raise InputError(f"{spec.name} is a BatchedEnv, which has no env_index().")
            if spec.entry_point.startswith(_ATARI):
                more["connectors"] = engine.apply(imports.find(f"{_ATARI}connectors_of"))
    if more.get("params") and not spec.needs_subprocess:
        if isinstance(built := spec.build(), BatchedEnv):
            more["setup_params"] = batched_trial.unchangeable_params(built)
        else:
            built.close()
    info = _describe(*both, found, first, engine.kind, **more)
    if type(engine) is not BatchedEngine:
        return info
    trial = batched_trial.BatchedTrial(spec.build, functools.partial(any_actions, info))
    findings: Any = {"flaws": tuple(trial.flaws), "setup_params": trial.setup_params}
    findings["takes_empty_mask"] = trial.takes_empty_mask
    findings["has_mirror"] = has_mirror(engine.batch.env)
    return dataclasses.replace(info, params=_numbers_in(engine.batch.env.params), **findings)


def _params_of(env: Any) -> dict[str, Any] | None:
    inner = layers_of(env)[-1]
    return _numbers_in(inner.params) if isinstance(inner, SingleEnv) else None


def _numbers_in(params: dict[str, Any]) -> dict[str, Any]:
    """Any other value may be large, or of a class that the driver lacks."""
    return {name: x if isinstance(x, int | float) else None for name, x in params.items()}


def _masks_in_methods(env: Any) -> list[masks.Mask]:
    """Of a vector env, or of one of the envs that it is made of. No step can read them."""
    found = [masks.Mask("info", name, True) for name in masks.member_names(env)]
    found = found if ActionLayout(env.single_action_space).choices else []
    for build in getattr(getattr(env, "unwrapped", env), "env_fns", ())[:1]:
        with contextlib.closing(build()) as single:
            single.reset(seed=0)
            found += masks.in_members(single)
    return [x._replace(problem=x.problem or 'is out of reach with engine="vector"') for x in found]


def _notes(spec: EnvSpec, difference: str, is_batched: bool) -> Iterator[str]:
    if spec.registration and spec.registration.namespace == "ALE":
        yield atari_advice(spec.registration.id)
    if difference:
        yield f"{spec.name} takes its own step, and not the batched engine's: {difference}."
    if is_batched and spec.engine == "auto":
        yield (
            f"{spec.name} is stepped one env at a time, which is slower. For whole batches, give "
            "the BatchedEnv's class itself, without wrappers, step_timeout or env_retries."
        )


def _inspect_game(spec: EnvSpec, group: EnvGroup, seed: int, kind: type[Game]) -> EnvInfo:
    """An agent's first turn shows whether its info has a mask, so this plays a little at random."""

    def describe(name: str, view: View | None, info: Any) -> EnvInfo:
        seen, acts = game.observation_space(name), game.action_space(name)
        check_supported(seen, f"The observation space of {name}")
        check_supported(acts, f"The action space of {name}")
        checker = SpaceChecker(seen, f"for {name}, observation")
        first = trees.copy(checker.placeholder)
        if view:
            checker.write(first, 0, view[0])
        found = [*masks.in_values(seen, acts, trees.take(first, 0), info)]
        return _describe(seen, acts, found, first if view else None, kind.kind)

    agents: dict[str, EnvInfo] = {}
    game, names = group.envs[0], group.envs[0].possible_agents
    try:
        now = game.reset(seed=seed)
        for step in range(len(names) + _TRIAL_STEPS):
            for name, view in now.waiting.items():
                agents[name] = agents.get(name) or describe(name, view, view[1])
            if len(agents) == len(names) or now.is_over:
                break
            now = game.step({n: _any_action(agents[n], x, step) for n, x in now.waiting.items()})
    except EnvFailure:
        pass
    except InvalidValue as invalid:
        raise ContractError(f"In {spec.name}, in a trial game: {invalid}. Fix the env.") from None
    # Those that were not seen are taken to be like the others.
    keys = {mask.key for each in agents.values() for mask in each.masks if mask.source == "info"}
    agents = {n: agents.get(n) or describe(n, None, dict.fromkeys(keys, ())) for n in names}
    unused, normalizers = group.apply(masks.in_game_members), (*group.apply(normalizers_of),)
    if not any(each.mask for each in agents.values()):
        agents = {n: dataclasses.replace(x, masks=(*x.masks, *unused)) for n, x in agents.items()}
    whole: Any = {"asks_for_index": group.asks_for_index, "has_single_envs": kind is Game}
    return dataclasses.replace(agents[names[0]], agents=agents, normalizers=normalizers, **whole)


def _describe(
    seen: Space, acts: Space, found: list[masks.Mask], first: Any, engine: str, **more: Any
) -> EnvInfo:
    has_torch = bool(importlib.util.find_spec("torch"))
    return EnvInfo(plain(seen), plain(acts), tuple(found), first, engine, has_torch, **more)


def _any_action(agent: EnvInfo, view: View, seed: int) -> Any:
    policy = Policy(random_policy_spec(agent), {})
    policy.reset(seed)
    return policy.act(view[0], info=view[1])


def any_actions(env: EnvInfo, observations: Any) -> Any:
    policy = Policy(random_policy_spec(env), {})
    policy.reset(0)
    return policy.act_batch(observations)
