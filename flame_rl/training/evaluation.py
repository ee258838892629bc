"""Whole episodes of fixed policies, in parallel: what `evaluate`, `collect` and videos play."""

import contextlib
import logging
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.algorithms.settings import Settings
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import ENV_SETTINGS, EnvLike, EnvSpec, requirements
from flame_rl.errors import InputError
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
from flame_rl.spaces import Array, mismatch
from flame_rl.training.parsing import parse, parse_settings
from flame_rl.training.sources import WorkerPool
from flame_sdk.internal import suggest

PLAY_SETTINGS = (*ENV_SETTINGS, "max_episode_steps", "wrappers")

Actors = Policy | Mapping[str, Policy | None] | None

log = logging.getLogger("flame")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        returns: Of each episode. With many agents, the mean over those that were given a policy.
        lengths: Of each episode.
        agent_returns: With many agents, each one's return in each game: NaN where it took no part.
    """

    returns: Array
    lengths: Array
    agent_returns: dict[str, Array] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        return float(np.nanmean(self.returns))

    @property
    def std(self) -> float:
        return float(np.nanstd(self.returns))

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self.returns)} episodes: {self.mean:.4g} ± {self.std:.3g}>"


def play(
    env: EnvLike,
    policy: Actors,
    episodes: int,
    seed: int,
    purpose: Purpose,
    where: Mapping[str, Any],
    given: Mapping[str, Any],
    loop: Loop | None = None,
    **fields: Any,
) -> Generator[RolloutResult, None, None]:
    """Opens a WorkerPool for these episodes. `given` are settings, and `fields` go to requests."""
    each_policy = list(policy.values()) if isinstance(policy, Mapping) else [policy]
    if not all(isinstance(each, Policy | None) for each in each_policy):
        raise InputError(
            f"Expected a policy or None, not {policy!r:.60}. Get one from load_policy(folder) or "
            "run.policy. The order is evaluate(policy, env) and collect(env, policy)."
        )
    for name in given.keys() - PLAY_SETTINGS:
        known = [*PLAY_SETTINGS, "episodes", "seed", "workers", "deterministic"]
        raise InputError(f"There is no setting {name!r} here. {suggest(name, known)}")
    count, seed = parse("episodes", episodes, int, 1), parse("seed", seed, int, 0, 2**63 - 1)
    values = parse_settings(Settings, {k: v for k, v in given.items() if k != "wrappers"})
    if isinstance(policy, Policy):
        values["info_keys"] = (*policy._spec.info_keys, *values.get("info_keys", ()))
    name = EnvSpec(env, values.get("env_kwargs"), engine=values.get("engine", "auto")).name
    with contextlib.closing(WorkerPool(where, count, requirements(env))) as workers:
        workers.serve({"train": env}, loop, Settings(**values), seed, given.get("wrappers", ()))
        info = workers.envs["train"]
        if any(each and each._spec.network.needs_torch for each in each_policy):
            workers.provide_torch()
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
            players = game_players(info, policy, count, purpose == Purpose.EVALUATION)
        elif isinstance(policy, Mapping):
            raise InputError(f"{name} has one agent, so give it one policy, and not a dict.")
        else:
            players = ActingPolicies({SOLE_POLICY: _weights(policy, info, name)})
        cut, fields["own_loop"] = 0, bool(loop)
        for result in workers.episodes("train", players, count, purpose, **fields):
            cut += int(result.cut.sum())
            yield result
    if cut:
        log.warning("%d episode(s) were cut short by a failing env, and count as they stand.", cut)


def game_players(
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


def _weights(policy: Policy | None, env: EnvInfo, name: str) -> PolicyWeights:
    mask = env.mask or next((mask for mask in env.masks if not mask.is_doubtful), None)
    if mask and not (policy._batched.preprocessor.has_masks if policy else env.mask):
        reason = mask.problem and f", which {mask.problem}"
        log.warning("The policy for %s does not obey the mask in %s%s.", name, mask, reason)
    if not policy:
        return PolicyWeights(random_policy_spec(env), {})
    if problem := mismatch(policy, env, bounds=False):
        raise InputError(f"The policy does not fit {name}: {problem}.")
    return PolicyWeights(policy._spec, policy._weights)
