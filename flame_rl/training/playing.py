"""`evaluate` and `collect`: whole episodes of a fixed policy, in parallel."""

import contextlib
import logging
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.algorithms.settings import Settings, env_options
from flame_rl.envs import spaces, trees
from flame_rl.envs.factory import EnvFactory, EnvLike, requirements
from flame_rl.envs.trees import Array
from flame_rl.episodes.batch import Batch, Episodes
from flame_rl.episodes.episode import Episode
from flame_rl.errors import InputError
from flame_rl.rollout.blueprint import random_blueprint
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.orders import Lineup, Probe, Result
from flame_rl.rollout.policy import Policy
from flame_rl.seeding import Purpose, check_seed
from flame_rl.storage import datasets
from flame_rl.training.collection import Collection, Placement, step_cap
from flame_rl.training.parsing import parse, parse_settings
from flame_rl.training.plan import find_function
from flame_runner.errors import suggest
from flame_sdk import ObjectRef, Runner

ENV_SETTINGS = (
    *("env_kwargs", "max_episode_steps", "info_keys", "engine"),
    *("step_timeout", "env_retries", "one_env"),
)

Players = Policy | Mapping[str, Policy | None] | None

log = logging.getLogger("flame")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A return and a length for each episode. With many agents, its return is the mean of those
    that were given a policy, and `agent_returns` has each one's: NaN where it took no part."""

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


def evaluate(
    policy: Players,
    env: EnvLike,
    episodes: int = 10,
    seed: int = 0,
    *,
    deterministic: bool = True,
    runner: Runner | None = None,
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    **settings: Any,
) -> Evaluation:
    """Plays a fixed set of episodes to their ends, on seeds that training never uses.

    A policy of None acts at random. A PettingZoo env takes one policy for all its agents, or a dict
    with one for each. Other keywords are the settings that say how envs are run:
    env_kwargs, max_episode_steps, info_keys, engine, step_timeout, env_retries and one_env.
    """
    placement = Placement(runner, workers, backend, address)
    how = {"deterministic": deterministic and policy is not None, "returns_only": True}
    results = list(
        _play(env, policy, episodes, seed, Purpose.EVALUATION, None, placement, settings, how)
    )
    if cut := sum(int(result.cut.sum()) for result in results):
        log.warning("%d episode(s) were cut short by a failing env, and count as they stand.", cut)
    by_agent = [result.scores for result in results if result.scores is not None]
    return Evaluation(
        np.concatenate([result.returns for result in results]),
        np.concatenate([result.lengths for result in results]),
        trees.concatenate(by_agent) if by_agent else {},
    )


def collect(
    env: EnvLike,
    policy: Players = None,
    episodes: int = 10,
    seed: int = 0,
    *,
    out: str | os.PathLike[str] | None = None,
    collect: Loop | None = None,
    deterministic: bool = False,
    runner: Runner | None = None,
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    **settings: Any,
) -> Sequence[Episode]:
    """Whole episodes, each with its seed and the extras "log_prob" and "sample".

    A policy of None acts at random. Other keywords are as for `evaluate`.

    Args:
        out: Write the episodes to this folder as they come, and return `load_episodes(out)`.
        collect: Your own `collect_episode(env, policy, seed)`.
    """
    placement = Placement(runner, workers, backend, address)
    loop = find_function("collect", collect, "env", "policy", "seed")
    how = {"deterministic": deterministic, "own_loop": loop is not None}
    results = _play(env, policy, episodes, seed, Purpose.DATASET, loop, placement, settings, how)
    with contextlib.closing(results):
        batches = (batch for result in results for batch in result.all_batches)
        if out is None:
            whole = list(batches)
            return Episodes(whole) if "agent" in whole[0].table["extras"] else Batch.join(whole)
        datasets.write_episodes(Path(out).expanduser(), batches)
    return datasets.load_episodes(out)


def _play(
    env: EnvLike,
    policy: Players,
    episodes: int,
    seed: int,
    purpose: Purpose,
    loop: Loop | None,
    placement: Placement,
    given: Mapping[str, Any],
    how: dict[str, Any],
) -> Generator[Result, None, None]:
    given_policies = list(policy.values()) if isinstance(policy, Mapping) else [policy]
    if not all(isinstance(each, Policy | None) for each in given_policies):
        raise InputError(
            f"Expected a policy or None, not {policy!r:.60}. Get one from load_policy(folder) or "
            "run.policy. The order is evaluate(policy, env) and collect(env, policy)."
        )
    for name in given.keys() - ENV_SETTINGS:
        known = [*ENV_SETTINGS, "episodes", "seed", "workers", "deterministic"]
        raise InputError(f"There is no setting {name!r} here. {suggest(name, known)}")
    count, seed = parse("episodes", episodes, int, 1), check_seed(seed)
    values = parse_settings(Settings, given)
    if isinstance(policy, Policy):
        values["info_keys"] = (*policy._blueprint.info_keys, *values.get("info_keys", ()))
    settings = Settings(**values)
    factory = EnvFactory(env, settings.env_kwargs)
    with Collection(placement, count, requirements(env)) as collection:
        collection.serve({"env": factory}, loop, env_options(settings), seed)
        probe = collection.probe("env")
        cap = step_cap(settings.max_episode_steps, probe)
        if any(each and each._blueprint.network.needs_torch for each in given_policies):
            collection.provide_torch(probe)
        if probe.agents and not loop:
            yield from play_game(collection, "env", probe, policy, count, purpose, cap, **how)
        elif probe.agents or isinstance(policy, Mapping):
            raise InputError(
                "collect= plays one agent's episode, so leave it out for a PettingZoo env."
                if probe.agents
                else f"{factory.name} has one agent, so give it one policy, and not a dict."
            )
        else:
            parcel = _parcel(collection, policy, probe, factory.name)
            yield from collection.episodes("env", parcel, count, purpose, cap, **how)


def play_game(
    collection: Collection,
    env: str,
    probe: Probe,
    policy: Players,
    count: int,
    purpose: Purpose,
    cap: int,
    **how: Any,
) -> Iterator[Result]:
    """Episodes of an env of many agents."""
    given = dict.fromkeys(probe.agents, policy) if not isinstance(policy, Mapping) else policy
    chosen: dict[str, Any] = {str(agent): each for agent, each in given.items()}
    for agent in sorted(chosen.keys() ^ probe.agents.keys()):
        raise InputError(
            f"The env and the policies differ in {agent}. Give a policy, or None to act at random, "
            f"for each of {', '.join(probe.agents)}."
        )
    refs: dict[str, ObjectRef] = {}
    names: dict[str, str] = {}
    for agent, own in probe.agents.items():
        ref = _parcel(collection, chosen[agent], own, agent)
        # Agents of one policy are batched together.
        sharing = (other for other in names if chosen[agent] and chosen[other] is chosen[agent])
        names[agent] = next(sharing, agent)
        refs.setdefault(names[agent], ref)
    judged = [agent for agent in chosen if chosen[agent] and purpose == Purpose.EVALUATION]
    lineups = [Lineup(names, tuple(judged or chosen))] * count
    parcel = collection.team_parcel(refs, list(refs))
    return collection.episodes(env, parcel, count, purpose, cap, lineups, **how)


def _parcel(collection: Collection, policy: Policy | None, probe: Probe, name: str) -> ObjectRef:
    if not policy:
        blueprint = random_blueprint(probe.observation_space, probe.action_space, probe.mask)
        return collection.parcel(blueprint, {})
    if problem := spaces.mismatch(policy, probe, bounds=False):
        raise InputError(f"The policy does not fit {name}: {problem}.")
    return collection.parcel(policy._blueprint, policy._weights)
