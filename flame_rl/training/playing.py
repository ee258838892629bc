"""`evaluate` and `collect`: whole episodes of a fixed policy, in parallel."""

import contextlib
import logging
import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.algorithms.settings import Settings, env_options
from flame_rl.envs import spaces
from flame_rl.envs.factory import EnvFactory, EnvLike, requirements
from flame_rl.envs.trees import Array
from flame_rl.episodes.batch import Batch
from flame_rl.episodes.episode import Episode
from flame_rl.errors import InputError
from flame_rl.rollout.blueprint import random_blueprint
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.orders import Result
from flame_rl.rollout.policy import Policy
from flame_rl.seeding import Purpose, check_seed
from flame_rl.storage import datasets
from flame_rl.training.collection import Collection, Placement, step_cap
from flame_rl.training.parsing import parse, parse_settings
from flame_rl.training.plan import find_function
from flame_runner.errors import suggest
from flame_sdk import Runner

ENV_SETTINGS = (
    *("env_kwargs", "max_episode_steps", "info_keys", "engine"),
    *("step_timeout", "env_retries", "one_env"),
)

log = logging.getLogger("flame")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A return and a length for each episode."""

    returns: Array
    lengths: Array

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self.returns)} episodes: {self.mean:.4g} ± {self.std:.3g}>"


def evaluate(
    policy: Policy | None,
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

    A policy of None acts at random. Other keywords are the settings that say how envs are run:
    env_kwargs, max_episode_steps, info_keys, engine, step_timeout, env_retries and one_env.
    """
    placement = Placement(runner, workers, backend, address)
    how = {"deterministic": deterministic and policy is not None, "returns_only": True}
    results = list(
        _play(env, policy, episodes, seed, Purpose.EVALUATION, None, placement, settings, how)
    )
    if cut := sum(int(result.cut.sum()) for result in results):
        log.warning("%d episode(s) were cut short by a failing env, and count as they stand.", cut)
    return Evaluation(
        np.concatenate([result.returns for result in results]),
        np.concatenate([result.lengths for result in results]),
    )


def collect(
    env: EnvLike,
    policy: Policy | None = None,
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
        batches = (result.batch for result in results if result.batch is not None)
        if out is None:
            return Batch.join(list(batches))
        datasets.write_episodes(Path(out).expanduser(), batches)
    return datasets.load_episodes(out)


def _play(
    env: EnvLike,
    policy: Policy | None,
    episodes: int,
    seed: int,
    purpose: Purpose,
    loop: Loop | None,
    placement: Placement,
    given: Mapping[str, Any],
    how: dict[str, bool],
) -> Generator[Result, None, None]:
    if not isinstance(policy, Policy | None):
        raise InputError(
            f"Expected a policy or None, not {policy!r:.60}. Get one from load_policy(folder) or "
            "run.policy. The order is evaluate(policy, env) and collect(env, policy)."
        )
    for name in given.keys() - ENV_SETTINGS:
        known = [*ENV_SETTINGS, "episodes", "seed", "workers", "deterministic"]
        raise InputError(f"There is no setting {name!r} here. {suggest(name, known)}")
    count, seed = parse("episodes", episodes, int, 1), check_seed(seed)
    values = parse_settings(Settings, given)
    if policy:
        values["info_keys"] = (*policy._blueprint.info_keys, *values.get("info_keys", ()))
    settings = Settings(**values)
    factory = EnvFactory(env, settings.env_kwargs)
    with Collection(placement, count, requirements(env)) as collection:
        collection.serve({"env": factory}, loop, env_options(settings), seed)
        probe = collection.probe("env")
        blueprint = random_blueprint(probe.observation_space, probe.action_space, probe.mask)
        if policy:
            blueprint = policy._blueprint
            for name in ("observation_space", "action_space"):
                pair = getattr(blueprint, name), getattr(probe, name)
                if problem := spaces.difference(*pair, name, bounds=False):
                    raise InputError(f"The policy does not fit {factory.name}: {problem}.")
        if blueprint.network.needs_torch:
            collection.provide_torch(probe)
        parcel = collection.parcel(blueprint, policy._weights if policy else {})
        cap = step_cap(settings.max_episode_steps, probe)
        yield from collection.episodes("env", parcel, count, purpose, cap, **how)
