"""Whole episodes of fixed policies, in parallel: what `evaluate`, `collect` and videos play."""

import contextlib
import logging
import pickle
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.algorithms.settings import Settings
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import ENV_SETTINGS, EnvLike, EnvSpec, is_atari, requirements
from flame_rl.errors import InputError
from flame_rl.policy.function import FunctionSpec, InThisProcess
from flame_rl.policy.policy import Policy
from flame_rl.policy.spec import random_policy_spec
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.request import (
    SOLE_POLICY,
    ActingPolicies,
    Matchup,
    PolicyWeights,
    RolloutResult,
)
from flame_rl.seeding import Purpose
from flame_rl.spaces import Array, mismatch, trees
from flame_rl.training.config import RunSettings
from flame_rl.training.executors import Executors
from flame_rl.training.guesses import check_normalizers
from flame_rl.training.parsing import parse, parse_settings
from flame_rl.training.reporting import successes_of
from flame_rl.training.run_envs import NEVER_ENDS, RunEnvs
from flame_sdk import FlameError
from flame_sdk.internal import dumps, suggest

PLAY_SETTINGS = (
    *ENV_SETTINGS,
    "envs",
    "max_episode_steps",
    "wrappers",
    "keep_time_limits",
    "keep_normalizers",
)

Actor = Policy | Callable[[Any], Any] | None
Actors = Actor | Mapping[str, Actor]

log = logging.getLogger("flame")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        returns: Of each episode. With many agents, the mean over those that were given a policy.
            NaN for one that a failing env cut short, which no mean counts.
        lengths: Of each episode.
        agent_returns: With many agents, each one's return in each game: NaN where it took no part.
        successes: Whether each episode's last `info` had a true "is_success" or "success". None if
            none had either key.
    """

    returns: Array
    lengths: Array
    agent_returns: dict[str, Array] = field(default_factory=dict)
    successes: Array | None = None

    @property
    def success_rate(self) -> float | None:
        if self.successes is None:
            return None
        return float(self.successes[~np.isnan(self.returns)].mean())

    @property
    def mean(self) -> float:
        return float(np.nanmean(self.returns))

    @property
    def std(self) -> float:
        return float(np.nanstd(self.returns))

    def __repr__(self) -> str:
        count = int((~np.isnan(self.returns)).sum())
        return f"<Evaluation of {count} episodes: {self.mean:.4g} ± {self.std:.3g}>"


def evaluation_of(results: Sequence[RolloutResult]) -> Evaluation:
    columns = [(result.returns, result.lengths, result.agent_returns or {}) for result in results]
    returns, lengths, by_agent = trees.concatenate(columns)
    return Evaluation(returns, lengths, by_agent, successes_of(results))


def play(
    env: EnvLike,
    policy: Actors,
    episodes: int,
    seed: int,
    purpose: Purpose,
    where: Mapping[str, Any],
    given: Mapping[str, Any],
    loop: Loop | None = None,
    inspected: Callable[[EnvInfo], Any] | None = None,
    **fields: Any,
) -> Generator[RolloutResult, None, None]:
    """Starts executors for these episodes. `given` are settings, and `fields` go to requests.

    Args:
        inspected: Is told what the env is like, before any episode.
    """
    each_policy = list(policy.values()) if isinstance(policy, Mapping) else [policy]
    if not all(isinstance(x, Policy | None) or _is_function(x) for x in each_policy):
        raise InputError(
            f"Expected a policy, a function of an observation or None, not {policy!r:.60}. Get one "
            "from load_policy(folder) or run.policy. The order is evaluate(policy, env) and "
            "collect(env, policy)."
        )
    packed = {id(each): _pack(each, where) for each in each_policy if _is_function(each)}
    if any(isinstance(each, InThisProcess) for each in packed.values()):
        where = {"workers": 0}
    if isinstance(policy, Mapping):
        policy = {agent: packed.get(id(each), each) for agent, each in policy.items()}
    else:
        policy = packed.get(id(policy), policy)
    for name in given.keys() - PLAY_SETTINGS:
        known = [*PLAY_SETTINGS, "episodes", "seed", "workers", "deterministic"]
        raise InputError(f"There is no setting {name!r} here. {suggest(name, known)}")
    count, seed = parse("episodes", episodes, int, 1), parse("seed", seed, int, 0, 2**63 - 1)
    rest = dict(given)
    raw = [x for x in each_policy if isinstance(x, Policy) and not x._spec.keeps_normalizers]
    defaults = {"keep_time_limits": False, "keep_normalizers": not raw}
    keeps: Any = {name: parse(name, rest.pop(name, x), bool) for name, x in defaults.items()}
    options = RunSettings(wrappers=rest.pop("wrappers", ()), **keeps)
    values = parse_settings(Settings, rest)
    if isinstance(policy, Policy):
        values["info_keys"] = (*policy._spec.info_keys, *values.get("info_keys", ()))
    if purpose == Purpose.DATASET and is_atari(env):  # Learning from the episodes will read it.
        values["info_keys"] = (*values.get("info_keys", ()), "lives")
    spec = EnvSpec(env, values.get("env_kwargs"), engine=values.get("engine", "auto"))
    name = spec.name
    if spec.is_foreign and not any(where.values()):
        where = {"workers": 0}
    useful = 1 if values.get("envs") == 1 else count
    with contextlib.closing(Executors(where, useful, requirements(env))) as executors:
        arguments = executors, {"train": env}, loop, Settings(**values), seed, options
        envs = RunEnvs(*arguments, is_count_given="envs" in values)
        info = envs.infos["train"]
        if inspected:
            inspected(info)
        if not options.keep_normalizers and info.has_normalizer(is_removed=False):
            check_normalizers(info)
        if any(isinstance(x, Policy) and x._spec.network.needs_torch for x in each_policy):
            envs.provide_torch()
        if info.blanks and not fields.get("returns_only"):
            log.warning(
                "Episodes hold no value for %s, whose space is not supported.",
                ", ".join(info.blanks),
            )
        if info.agents and loop:
            raise InputError(
                "collect= plays one agent's episode, so leave it out for a PettingZoo env."
            )
        if info.agents:
            acting = game_policies(info, policy, count, purpose == Purpose.EVALUATION)
        elif isinstance(policy, Mapping):
            raise InputError(f"{name} has one agent, so give it one policy, and not a dict.")
        else:
            acting = ActingPolicies({SOLE_POLICY: _weights(policy, info, name)})
        cut, fields["own_loop"] = 0, bool(loop)
        for result in envs.episodes("train", acting, count, purpose, **fields):
            if envs.never_ends("train", result):
                raise InputError(NEVER_ENDS)
            cut += int(result.cut.sum())
            yield result
    if cut:
        fate = "have no return" if purpose == Purpose.EVALUATION else "are kept as they stand"
        log.warning("%d episode(s) were cut short by a failing env, and %s.", cut, fate)


def _is_function(policy: Any) -> bool:
    """A class is more likely an env, in the wrong place."""
    return callable(policy) and not isinstance(policy, type)


def _pack(function: Any, where: Mapping[str, Any]) -> Any:
    """Its pickle. One that has none plays in this process, unless executors were asked for."""
    try:
        return dumps(function, "the policy")
    except FlameError:
        if any(where.values()):
            raise
        return InThisProcess(function)


def game_policies(
    env: EnvInfo, policy: Actors, count: int, only_given: bool = False
) -> ActingPolicies:
    """For `count` games. With `only_given`, agents that act at random are not in the returns."""
    given = policy if isinstance(policy, Mapping) else dict.fromkeys(env.agents, policy)
    chosen: dict[str, Any] = {str(agent): each for agent, each in given.items()}
    for agent in sorted(chosen.keys() ^ env.agents.keys()):
        raise InputError(
            f"The env and the policies differ in {agent}. Give a policy, or None to act at random, "
            f"for each of {', '.join(env.agents)}."
        )
    weights = {agent: _weights(chosen[agent], info, agent) for agent, info in env.agents.items()}
    names: dict[str, str] = {}
    for agent in env.agents:  # Agents of one policy are batched together.
        names[agent] = next(
            (x for x in names if chosen[agent] and chosen[x] is chosen[agent]), agent
        )
    kept = [agent for agent in chosen if chosen[agent] and only_given]
    return ActingPolicies(weights, [Matchup(names, tuple(kept or chosen))] * count)


def _weights(policy: Any, env: EnvInfo, name: str) -> PolicyWeights:
    if isinstance(policy, bytes | InThisProcess):
        pickled = policy if isinstance(policy, bytes) else pickle.dumps(policy)
        return PolicyWeights(FunctionSpec.of(pickled, env), {})
    mask = env.mask or next((mask for mask in env.masks if not mask.is_doubtful), None)
    if mask and not (policy._batched.preprocessor.has_masks if policy else env.mask):
        reason = mask.problem and f", which {mask.problem}"
        log.warning("The policy for %s does not obey the mask in %s%s.", name, mask, reason)
    if not policy:
        return PolicyWeights(random_policy_spec(env), {})
    if problem := mismatch(policy, env, bounds=False):
        raise InputError(f"The policy does not fit {name}: {problem}.")
    return PolicyWeights(policy._spec, policy._weights)
