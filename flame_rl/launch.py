"""Puts a run's parts together, new or from its folder, and hands them to the Trainer."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl import algorithms
from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.settings import Settings, in_use
from flame_rl.data.batch import Batch
from flame_rl.envs.spec import EnvSpec, requirements
from flame_rl.errors import InputError
from flame_rl.policy.policy import Policy
from flame_rl.seeding import Purpose
from flame_rl.spaces import mismatch
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.files import CONFIG
from flame_rl.storage.run_folder import METRICS, RunFolder, read_config, read_metrics, versions
from flame_rl.training.config import ARGUMENTS, FLAGS_ONLY, RunConfig, RunSettings
from flame_rl.training.evaluation import game_players
from flame_rl.training.interrupts import InterruptGuard, unwinding_on_sigterm
from flame_rl.training.parsing import parse_settings
from flame_rl.training.reporting import ProgressDisplay, clock
from flame_rl.training.run import Run, TrainState
from flame_rl.training.sources import PopulationSource, RolloutSource, WorkerPool
from flame_rl.training.trainer import Trainer

_USEFUL_WORKERS = 8
_TRIAL_GAMES, _TRIAL_STEPS = 4, 1000

log = logging.getLogger("flame")


def launch(
    config: RunConfig, out: Any, resuming: bool, where: Mapping[str, Any], quiet: bool
) -> Run:
    if isinstance(config.env, str) and ":" not in config.env:
        EnvSpec(config.env)  # A mistyped id is met before torch is imported.
    if out is None:
        folder = RunFolder.numbered("{algorithm}-{env}".format(**config.record()))
    else:
        folder = RunFolder(Path(out).expanduser().absolute())
    display = ProgressDisplay(quiet)
    with unwinding_on_sigterm(), contextlib.closing(folder):
        if is_new := not (resuming and (folder.path / CONFIG).exists()):
            folder.check_is_free()
        try:
            return (_train if is_new else _resume)(config, folder, where, display)
        except KeyboardInterrupt:
            folder.say_stopped()
            raise
        except Exception:
            if is_new and not read_metrics(folder.path):
                folder.erase()
            raise


def _resume(
    asked: RunConfig, folder: RunFolder, where: Mapping[str, Any], display: ProgressDisplay
) -> Run:
    path, record = folder.path, read_config(folder.path)
    if asked.algorithm is None and record["algorithm"].startswith("<"):
        asked.resumed_from(record, path)  # Raises, and names what is missing.
    kind = _load_algorithm(asked.algorithm or record["algorithm"]).Settings
    for each in dataclasses.fields(kind):  # The run may be older than a setting.
        if each.default is not dataclasses.MISSING and each.default is not None:
            record["settings"].setdefault(each.name, each.default)
    config = asked.parsed(kind).resumed_from(record, path).parsed(kind).with_defaults()
    checkpoint = checkpoints.latest(path, set_aside=True) or {}
    # Only a run that was killed as it began has a policy and an empty metrics file.
    is_copy = (path / checkpoints.POLICY).exists() and not (path / METRICS).exists()
    if not checkpoint and (is_copy or read_metrics(path)):
        raise InputError(f"{path} has no checkpoints. Start from its policy with --init.")
    if (state := TrainState(**checkpoint.get("standing", {}))).is_finished(config):
        display.say(f"The run in {path} has finished. To extend it, give it more steps.")
        rows = folder.open_metrics(state.iteration)
        if config.run_settings(kind).tensorboard:
            folder.open_events(rows)
        stored = _StoredPolicies(path, config.with_code(), checkpoint.get("policies", {}))
        return Run(path, config.algorithm_settings(kind), rows, state, stored)
    if state.best and config.record().get("eval_env") != record.get("eval_env"):
        state.best["settled"] = False  # Its score is from another env.
    checkpoints.preserve_policies(path, checkpoint)
    then = record.get("versions", {})
    if changed := [name for name, now in versions().items() if then.get(name, now) != now]:
        log.warning("The version of %s has changed, so the weights may differ.", ", ".join(changed))
    return _train(config, folder, where, display, checkpoint)


@dataclass
class _StoredPolicies:
    """Stands in for the learner of a run that had already finished."""

    folder: Path
    code: RunConfig
    stored: dict[str, Any]

    def policy_names(self) -> list[str]:
        return list(self.stored)

    def policy(self, name: str | None = None) -> Policy:
        is_ours = not name or policies.needs_code(self.stored[name]["blueprint"])
        code = {"network": self.code.network, "connectors": self.code.connectors} if is_ours else {}
        return policies.load_policy(self.folder, name=name, **code)


def _train(
    named: RunConfig,
    folder: RunFolder,
    where: Mapping[str, Any],
    display: ProgressDisplay,
    checkpoint: dict[str, Any] | None = None,
) -> Run:
    named.with_code()  # Its mistakes are met before any executor starts.
    with contextlib.closing(_open_workers(named, where)) as workers:
        algorithm = _load_algorithm(named.algorithm)  # Only now, while the executors start.
        from flame_rl.algorithms.generation import PopulationSettings

        named = named.parsed(algorithm.Settings).with_defaults()
        config, options = named.with_code(), named.run_settings(algorithm.Settings)
        workers.settings = settings = _resolve_settings(algorithm.Settings, config, workers)
        is_evolution = isinstance(settings, PopulationSettings)
        kind = PopulationSource if is_evolution else RolloutSource
        source = kind(workers, bool(config.collect))
        learner = _make_learner(algorithm, config, options, workers, is_evolution)
        state = TrainState(**checkpoint["standing"]) if checkpoint else TrainState()
        if checkpoint:
            _restore(checkpoint, folder.path, learner, source, state)
        else:
            learner.start(Path(config.init).expanduser() if config.init else None)
        if any(each.spec.network.needs_torch for each in learner.players(0, 1).policies.values()):
            workers.provide_torch()

        record = dataclasses.replace(named, settings=named.settings | in_use(settings)).record()
        folder.write_config(record)
        trainer = Trainer(config, folder, workers, source, learner, state)
        if options.tensorboard or ("tensorboard" not in named.settings and folder.has_events()):
            folder.open_events(trainer.run.metrics)
        _announce(record, workers, source, display)
        trainer.train(display)
    here = Path.cwd()
    path = folder.path.relative_to(here) if folder.path.is_relative_to(here) else folder.path
    display.say(f"Finished in {clock(state.seconds)}. The run is in {path}")
    return trainer.run


def _open_workers(config: RunConfig, where: Mapping[str, Any]) -> WorkerPool:
    """From the few settings that matter to it, since the algorithm is yet to be loaded."""

    def early(kind: type, *names: str) -> dict[str, Any]:
        return parse_settings(kind, {k: v for k, v in config.settings.items() if k in names})

    layout, gpus = early(Settings, "groups", "envs", "one_env"), 0
    # These two names may be the algorithm's own.
    with contextlib.suppress(InputError, KeyError, ZeroDivisionError):
        wanted = early(RunSettings, "learners", "learner_gpu")
        gpus = math.ceil(wanted["learners"] / int(1 / wanted["learner_gpu"]))
    useful = max(_USEFUL_WORKERS, layout.get("envs" if layout.get("one_env") else "groups", 0))
    return WorkerPool(where, useful, requirements(config.env), gpus)


def _load_algorithm(algorithm: Any) -> type[Algorithm]:
    with InterruptGuard():  # An interrupt within torch's import can abort the process, or be lost.
        importlib.import_module("torch")
    kind = algorithms.find_algorithm(algorithm)
    names = {each.name for each in dataclasses.fields(kind.Settings)}
    for name in names & {*ARGUMENTS, *FLAGS_ONLY}:
        raise InputError(
            f"{kind.__name__} has a setting named {name}, which is an argument of train. Give the "
            "setting another name."
        )
    return kind


def _resolve_settings(kind: type[Settings], config: RunConfig, workers: WorkerPool) -> Settings:
    """Inspects the envs, and fills in the defaults that depend on them."""
    envs = {"train": config.env} | ({} if config.eval_env is None else {"eval": config.eval_env})
    workers.serve(envs, config.collect, config.algorithm_settings(kind), config.seed or 0)
    env = workers.envs["train"]
    ours, theirs = (x.agents or {"": x} for x in (env, workers.envs.get("eval", env)))
    if ours.keys() != theirs.keys():
        raise InputError("eval_env does not fit: it needs the same agents as env.")
    for agent in ours:
        if problem := mismatch(ours[agent], theirs[agent], bounds=False):
            raise InputError(f"eval_env does not fit: {problem}. It needs the spaces of env.")
    defaults = kind.defaults(env.observation_space, env.action_space)
    defaults |= {"eval_every": 10} if config.eval_env else {}
    settings = workers.settings = config.algorithm_settings(kind, **defaults)
    from flame_rl.algorithms.replay import ReplaySettings

    if isinstance(settings, ReplaySettings) and settings.warm_up >= (config.steps or math.inf):
        log.warning("warm_up is as long as the run, so nothing will be learned. Lower it.")
    unset = vars(settings).keys() - config.settings.keys()
    if env.agents and unset & {"episodes_per_iteration", "gamma"}:
        return config.algorithm_settings(kind, **defaults | _game_defaults(settings, workers))
    return settings


def _game_defaults(settings: Settings, workers: WorkerPool) -> dict[str, Any]:
    """From a few games at random."""
    players = game_players(workers.envs["train"], None, _TRIAL_GAMES)
    cap = settings.max_episode_steps or _TRIAL_STEPS
    trial = list(workers.episodes("train", players, _TRIAL_GAMES, Purpose.PROBE, max_steps=cap))
    length = max(1.0, float(np.concatenate([result.lengths for result in trial]).mean()))
    found: dict[str, Any] = {}
    if settings.horizon:  # Whole games, as many as take about the steps that fragments would.
        count = max(1, round(settings.horizon / length * settings.envs / settings.groups))
        found["episodes_per_iteration"] = count * settings.groups
    terminates = any(b.terminated.any() for result in trial for b in result.batches.values())
    if isinstance(gamma := getattr(settings, "gamma", None), float) and not terminates:
        # Values that reach far past every game's time limit rest on nothing but each other.
        found["gamma"] = min(gamma, max(0.9, round(1 - 2.5 / length, 4)))
    return found


def _make_learner(
    algorithm: type[Algorithm],
    config: RunConfig,
    options: RunSettings,
    workers: WorkerPool,
    is_evolution: bool,
) -> Any:
    from flame_rl.training.learner import Learner, PopulationLearner

    env, kind = workers.envs["train"], PopulationLearner if is_evolution else Learner
    if config.collect and (is_evolution or env.agents):
        raise InputError(
            f"{'Evolution strategies' if is_evolution else 'Many agents'} take no collect=, which "
            "plays one policy's episode. Put your loop's changes in an env wrapper."
        )
    build = functools.partial(kind, algorithm, workers.settings, config.network, config.connectors)
    if not env.agents:
        options.check_one_agent()
        return build(env, workers.seed, config.device)
    if is_evolution:
        raise InputError("Evolution strategies take an env of one agent. Use ppo or dqn.")
    from flame_rl.multiagent.learner import MultiAgentLearner

    return MultiAgentLearner(build, config.device, workers, options)


def _restore(
    checkpoint: dict[str, Any], path: Path, learner: Any, source: RolloutSource, state: TrainState
) -> None:
    try:
        learner.resume(checkpoint, path)
        source.load_state_dict(state.cursors)
    except InputError:
        raise
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        raise checkpoints.misfit(path, " ".join(f"{error!s:.200}".split())) from error
    del checkpoint["learner"]  # It may hold a whole replay buffer.
    if state.unfinished:
        state.unfinished["batches"] = [Batch(**data) for data in state.unfinished["batches"]]


def _announce(
    record: dict[str, Any], workers: WorkerPool, source: RolloutSource, display: ProgressDisplay
) -> None:
    def counted(count: int, thing: str) -> str:
        return f"{count} {thing}{'s' * (count != 1)}"

    executors, settings = workers.runner.workers, record["settings"]
    display.say(
        f"Training {record['algorithm'].strip('<>')} on {record['env'].strip('<>')}: "
        f"{counted(source.envs, 'env')} in {counted(source.groups, 'group')}, stepped by "
        f"{'your loop' if 'collect' in record else workers.envs['train'].engine}, on "
        f"{counted(executors, 'executor') if executors else 'this process'}."
    )
    if settings.get("decay_lr") is True and "lr" in settings:
        display.say(
            f"The learning rate decays linearly from {settings['lr']} to 0 over the run. "
            "decay_lr=false keeps it constant."
        )
    if executors > source.groups:
        log.warning(
            "%d of the %d executors will idle, as there are only %d groups. To use them, raise the "
            "settings groups and envs.",
            *(executors - source.groups, executors, source.groups),
        )
