"""The functions that a program calls: `train`, `resume`, `check`, `evaluate` and the rest."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from flame_rl.connectors.pipelines import Choice
from flame_rl.data.batch import Batch, Episodes
from flame_rl.data.episode import Episode
from flame_rl.data.recordings import RecordingChecker
from flame_rl.envs.games import Game
from flame_rl.envs.spec import EnvLike, EnvSpec
from flame_rl.errors import InputError
from flame_rl.launch.checking import CheckReport, run_checks
from flame_rl.launch.start import launch
from flame_rl.naming.imports import find_function
from flame_rl.policy.policy import Policy
from flame_rl.policy.spec import NetworkBuilder
from flame_rl.rollout.loops import Loop
from flame_rl.seeding import Purpose
from flame_rl.storage import datasets, declarations, minari_datasets
from flame_rl.storage.data_spec import DataSpec
from flame_rl.storage.files import CONFIG
from flame_rl.storage.policies import save_policy
from flame_rl.storage.run_folder import read_config
from flame_rl.training.config import ARGUMENTS, RunConfig
from flame_rl.training.evaluation import Actors, Evaluation, evaluation_of, play
from flame_rl.training.parsing import parse
from flame_rl.training.progress import ProgressDisplay
from flame_rl.training.run import Run
from flame_rl.training.stored_env import task_of
from flame_sdk import Runner

PathLike = str | os.PathLike[str]


def train(
    algorithm: str | type,
    env: EnvLike,
    *,
    steps: int | None = None,
    iterations: int | None = None,
    stop_return: float | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    init: PathLike | Policy | None = None,
    checkpoint_every: int | None = None,
    collect: Loop | None = None,
    network: NetworkBuilder | None = None,
    connectors: Choice = None,
    callbacks: Sequence[Callable[..., Any]] | None = None,
    eval_env: EnvLike | None = None,
    device: Any = None,
    runner: Runner | None = None,
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Trains a policy. Keywords other than these are the algorithm's settings.

    Args:
        algorithm: A name such as "ppo", `module:Class`, or a class.
        env: A Gymnasium id, `atari:GAME`, `module:id`, `module:function`, a class or a function.
        steps: Stop after this many env steps: with no `iterations` either, a million. For bc and
            iql they are gradient steps, and 20,000.
        stop_return: Stop early once the latest policy has this mean return, over whole episodes.
        seed: With the settings, it fixes the weights. The default is 0.
        out: The run folder. The default is a new one under `runs`.
        resume: If `out` holds this run, continue it, or do nothing if it has finished.
        init: A run folder, policy file or Policy whose networks and normalizer to start from.
        checkpoint_every: Iterations between checkpoints, instead of `checkpoint_seconds`.
        collect: Your own `collect_episode(env, policy, seed)`.
        network: Builds your own `nn.Module` from `(observation_space, output_space)`.
        connectors: A list of connectors to add, or a function that edits the Pipelines.
        callbacks: Functions of `(run, metrics, episodes)`, called after each iteration. One that
            returns False stops the run.
        eval_env: Evaluate on this, every `eval_every` iterations (by default 10).
        device: Where the learner runs. "auto" is a GPU if there is one. The default is "cpu", or
            with engine="device", "auto".
        runner: Collect on this Runner, instead of a new one with `workers`, `backend`, `address`.
        quiet: Print no progress.
    """
    given = locals()
    arguments = {name: given[name] for name in ARGUMENTS}
    start = _take_live_init(arguments)
    config = RunConfig(**arguments, settings=settings)
    if algorithm is None or env is None:
        raise InputError('train needs an algorithm and an env, as in train("ppo", "CartPole-v1").')
    if resume and out is None:
        raise InputError("Resuming needs the run's folder. Give it as out= (--out).")
    return launch(config, out, resume, _where(given), ProgressDisplay(quiet), init=start)


def resume(
    folder: PathLike,
    *,
    runner: Runner | None = None,
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    quiet: bool = False,
    **changes: Any,
) -> Run:
    """Continues a run from its last checkpoint, as if it had never stopped.

    It imports the modules that the run names. Other keywords are those of `train`: code that
    has no import path, and limits such as a larger `steps`, which extends a finished run.
    """
    read_config(Path(folder).expanduser())
    where, start = _where(locals()), _take_live_init(changes)
    return launch(RunConfig.of(changes), folder, True, where, ProgressDisplay(quiet), init=start)


def check(
    env: EnvLike,
    algorithm: str | type = "ppo",
    *,
    runner: Runner | None = None,
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    **settings: Any,
) -> CheckReport:
    """Sets a run up and plays a few episodes, in seconds, to find what training would meet.

    Other keywords are those of `train`, such as `network`, `connectors` and `env_kwargs`. Unless
    told where to run, it stays in this process.
    """
    where = _where(locals())
    if all(x is None for x in where.values()):
        where = {"workers": 0}
    with contextlib.ExitStack() as scratch:
        if start := _take_live_init(settings):
            folder = scratch.enter_context(tempfile.TemporaryDirectory(prefix="flame-check-"))
            settings["init"] = Path(folder, "init.safetensors")
            save_policy(start, settings["init"])
        return run_checks(RunConfig.of(settings | {"algorithm": algorithm, "env": env}), where)


def evaluate(
    policy: Actors,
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

    The policy may be any function from one observation to an action, or None to act at random.
    A PettingZoo env takes one policy for all its agents, or a dict with one for each.
    Other keywords are the settings that say how envs are run:
    env_kwargs, wrappers, max_episode_steps, info_keys, engine, step_timeout, env_retries, one_env,
    and envs, which is 1 to build only one, or how many there are of an env that calls `env_index`.
    """
    how: Any = {"deterministic": deterministic and policy is not None, "returns_only": True}
    where = _where(locals())
    results = list(play(env, policy, episodes, seed, Purpose.EVALUATION, where, settings, **how))
    return evaluation_of(results)


def collect(
    env: EnvLike,
    policy: Actors = None,
    episodes: int = 10,
    seed: int = 0,
    *,
    out: PathLike | None = None,
    collect: Loop | None = None,
    deterministic: bool = False,
    runner: Runner | None = None,
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    **settings: Any,
) -> Sequence[Episode]:
    """Whole episodes, each with its seed and the extras "log_prob" and "sample".

    The policy and other keywords are as for `evaluate`. A function's episodes have no extras.

    Args:
        out: Write the episodes to this folder as they come, and return `load_episodes(out)`.
        collect: Your own `collect_episode(env, policy, seed)`.
    """
    where, loop = _where(locals()), find_function("collect", collect, "env", "policy", "seed")
    about: dict[str, Any] = {"env": EnvSpec.name_of(env)}
    how: Any = {"loop": loop, "deterministic": deterministic}
    how["inspected"] = lambda info: about.update(declarations.declare(info))
    results = play(env, policy, episodes, seed, Purpose.DATASET, where, settings, **how)
    with contextlib.closing(results):
        batches = (batch.to_batch() for result in results for batch in result.batches.values())
        if out is None:
            whole = list(batches)
            is_mixed = not whole or "agent" in whole[0].table["extras"]
            return Episodes(whole) if is_mixed else Batch.join(whole)
        datasets.write_episodes(Path(out).expanduser(), batches, about)
    return datasets.load_episodes(out)


def make_env(
    env: EnvLike | PathLike,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    allow_imports: bool = False,
) -> Any:
    """One env, as training builds it. A run folder gives that run's, with its curriculum.

    Args:
        env_kwargs: Arguments for the env. With a run folder, they are added to the run's.
        allow_imports: Import the modules that a run folder names.
    """
    settings: dict[str, Any] = {"env_kwargs": parse("env_kwargs", env_kwargs, dict)}
    settings |= {} if wrappers is None else {"wrappers": wrappers}
    if isinstance(env, os.PathLike) or (isinstance(env, str) and Path(env, CONFIG).is_file()):
        env, settings = task_of(
            Path(env).expanduser(), settings, allow_imports, is_evaluation=False
        )
    engine = settings.get("engine", "auto")
    limit = parse("max_episode_steps", settings.get("max_episode_steps", 0), int, 0)
    how = {"engine": engine, "least_limit": 0 if settings.get("keep_time_limits") else limit}
    how["keep_normalizers"] = settings.get("keep_normalizers", False)
    spec = EnvSpec(env, settings["env_kwargs"], settings.get("wrappers", ()), **how)
    made = spec.make_vector(1, 0) if spec.engine == "vector" else spec.make()
    if isinstance(made, gymnasium.Env) and limit:
        return gymnasium.wrappers.TimeLimit(made, limit)
    return made.env if isinstance(made, Game) else made


def to_minari(
    episodes: Sequence[Episode] | PathLike,
    dataset_id: str,
    env: EnvLike,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
) -> None:
    """Writes episodes as a local Minari dataset, such as "cartpole/expert-v0".

    Args:
        episodes: In any form that the setting `data` takes.
        env: The one that they are from, with its `env_kwargs` and `wrappers`, which the dataset
            declares.
    """
    data = DataSpec.of("episodes", episodes)
    with contextlib.closing(make_env(env, env_kwargs=env_kwargs, wrappers=wrappers)) as made:
        if not isinstance(made, gymnasium.Env):
            raise InputError("A Minari dataset is for an env of one agent.")
        checker = RecordingChecker(made.observation_space, made.action_space)
        checked = (checker.episode(x) for x in data.recordings(is_held=False))
        given = {"env": env, "env_kwargs": env_kwargs, "wrappers": wrappers}
        minari_datasets.write(dataset_id, checked, made, given)


def _take_live_init(keywords: dict[str, Any]) -> Policy | None:
    """Takes `init` out of the keywords if it is a Policy."""
    return keywords.pop("init") if isinstance(keywords.get("init"), Policy) else None


def _where(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in ("runner", "workers", "backend", "address")}
