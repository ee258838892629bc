"""Puts a run's parts together: its executors, envs, settings, source and learner."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flame_rl import algorithms
from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.settings import LearningOptions, Settings
from flame_rl.envs.goals import check_goal_space
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.masks import WATCHED_KEYS
from flame_rl.envs.spec import requirements
from flame_rl.errors import InputError
from flame_rl.seeding import Purpose
from flame_rl.spaces import mismatch
from flame_rl.spaces.checks import SpaceChecker
from flame_rl.spaces.images import check_keys
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.run_folder import read_settings
from flame_rl.training import action_ranges
from flame_rl.training.config import ARGUMENTS, FLAGS_ONLY, RunConfig, RunSettings, parse_scale
from flame_rl.training.evaluation import game_policies
from flame_rl.training.executors import Executors, is_local
from flame_rl.training.guesses import Guesses, check_images, check_normalizers, examine
from flame_rl.training.interrupts import InterruptGuard
from flame_rl.training.parsing import parse_settings
from flame_rl.training.protocols import Learner, Source
from flame_rl.training.run_envs import RunEnvs
from flame_rl.training.source import DatasetSource, PopulationSource, RolloutSource
from flame_sdk.internal import usable_cores

if TYPE_CHECKING:
    from flame_rl.launch.device_run import DeviceRun

_USEFUL_WORKERS, _MOST_ON_A_CLUSTER = 8, 256
_TRIAL_GAMES, _TRIAL_STEPS = 4, 1000

log = logging.getLogger("flame")


class RunParts(NamedTuple):
    """All that the Trainer drives. The learner has yet to `start` or `resume`."""

    named: RunConfig
    """With its code as it was named, for the record."""
    config: RunConfig
    options: RunSettings
    envs: RunEnvs
    source: Source
    learner: Learner

    @property
    def has_her(self) -> bool:
        return _has_her(self.envs.settings)

    def prepare_acting(self) -> Guesses:
        """Once the learner has its policies. Refuses an env whose mask they would ignore."""
        acting, env = self.learner.acting(0, 1), self.envs.infos["train"]
        needs_torch = (each.spec.network.needs_torch for each in acting.policies.values())
        if self.options.act_device != "cpu" or any(needs_torch):
            self.envs.provide_torch()
        if self.options.masks == "auto" and env.takes_own_step:
            self.envs.watched_keys = WATCHED_KEYS
        return examine(env, acting, self.options.masks, self.learner.notes())


@contextlib.contextmanager
def assemble(named: RunConfig, where: Mapping[str, Any], is_new: bool) -> Iterator[RunParts]:
    named.with_code()  # Its mistakes are met before any executor starts.
    with contextlib.ExitStack() as opened:
        executors = opened.enter_context(contextlib.closing(_open_executors(named, where)))
        algorithm = load_algorithm(named.algorithm)  # Only now, while the executors start.
        from flame_rl.training import resolve  # It imports torch too.

        kind = algorithm.Settings
        named = resolve.with_defaults(named.parsed(kind), kind)
        resolve.check_combination(named, kind, algorithm.__name__)
        start = None
        if is_new and named.init:
            start = policies.read(checkpoints.choose(named.init, None))["blueprint"]
            named = resolve.with_init(named, kind, start, read_settings(Path(named.init)))
        if named.run_settings(kind).scale == "auto":
            scale = max(1, executors.runner.workers)
            named = dataclasses.replace(named, settings=named.settings | {"scale": scale})
        early = resolve.settings_with(named, kind, {})
        on_device = None
        if early.engine == "device":
            from flame_rl.launch.device_run import DeviceRun

            on_device = DeviceRun(named, kind, executors.is_local)
            opened.callback(on_device.close)
        envs = _inspect(named.with_code(), early, named.run_settings(kind), executors, on_device)
        if envs.infos["train"].asks_for_index:  # No default or recipe knows how many there are.
            count = {"envs": envs.settings.envs}
            named = dataclasses.replace(named, settings=named.settings | count)
        envs.settings, named = resolve.resolve(named, kind, envs.infos["train"])
        resolve.check_combination(named, kind, algorithm.__name__)  # With what a recipe has chosen.
        if is_new:  # A stored run goes on as it began.
            _check_units(named, kind, envs.infos["train"])
            named = _with_action_range(named, kind, envs.infos["train"], start)
        config, options = named.with_code(), named.run_settings(kind)
        envs.options = options  # With the defaults that followed from the env.
        source, learner = _make_source_and_learner(algorithm, config, options, envs, on_device)
        yield RunParts(named, config, options, envs, source, learner)


def _check_units(config: RunConfig, kind: type[Settings], env: EnvInfo) -> None:
    options = config.run_settings(kind)
    if not config.network:
        check_images(env)
    if (data := options.data or options.demos) and not env.agents:
        data.check_env(config.env, env)


def _with_action_range(
    config: RunConfig, kind: type[Settings], env: EnvInfo, start: dict[str, Any] | None
) -> RunConfig:
    options = config.run_settings(kind)
    if options.action_range is not None or env.agents or hasattr(kind, "action_range"):
        return config
    if (ranges := action_ranges.choose(env, start, options.data or options.demos)) is None:
        return config
    return dataclasses.replace(config, settings=config.settings | {"action_range": ranges.tolist()})


def _open_executors(config: RunConfig, where: Mapping[str, Any]) -> Executors:
    """From the few settings that matter to it, since the algorithm is yet to be loaded."""

    def early(kind: type, *names: str) -> dict[str, Any]:
        return parse_settings(kind, {k: v for k, v in config.settings.items() if k in names})

    def is_of_the_run(name: str) -> bool:
        if name not in config.settings:
            return False
        is_ours = algorithms.name_of(config.algorithm) in algorithms.ALGORITHMS
        own = () if is_ours else dataclasses.fields(load_algorithm(config.algorithm).Settings)
        return all(field.name != name for field in own)

    layout, gpus = early(Settings, "groups", "envs", "one_env"), 0
    scale = parse_scale(config.settings["scale"]) if is_of_the_run("scale") else None
    shards = early(RunSettings, "shards")["shards"] if is_of_the_run("shards") else 0
    # These two names may be the algorithm's own.
    with contextlib.suppress(InputError, KeyError, ZeroDivisionError):
        wanted = early(RunSettings, "learners", "learner_gpu")
        gpus = math.ceil(wanted["learners"] / int(1 / wanted["learner_gpu"]))
    useful = max(_USEFUL_WORKERS, layout.get("envs" if layout.get("one_env") else "groups", 0))
    with_work = min(layout.get("envs", math.inf), layout.get("groups", math.inf))
    if shards:
        useful = shards
    elif str(config.settings.get("engine")).strip().lower() == "device":  # They only evaluate.
        if not (any(where.values()) or os.environ.get("FLAME_WORKERS")):
            where = {"workers": 0, "backend": "local"}
    elif scale == "auto":  # A large machine keeps a core for the learner.
        cores = usable_cores()
        useful = min(cores - (cores > 4) if is_local(where) else _MOST_ON_A_CLUSTER, with_work)
    elif scale and not (where.get("runner") or os.environ.get("FLAME_WORKERS")):
        where = {"workers": min(scale, with_work)} | {
            k: v for k, v in where.items() if v is not None
        }
    return Executors(where, useful, requirements(config.env), gpus)


def load_algorithm(algorithm: Any) -> type[Algorithm]:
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


def _inspect(
    config: RunConfig,
    settings: Settings,
    options: RunSettings,
    executors: Executors,
    on_device: "DeviceRun | None",
) -> RunEnvs:
    given = {"train": config.env}
    if config.eval_env is not None or options.eval_env_kwargs is not None:
        given["eval"] = config.env if config.eval_env is None else config.eval_env
    arguments = executors, given, config.collect, settings, config.seed or 0, options
    if on_device:
        envs = on_device.open_envs(*arguments)
    else:
        envs = RunEnvs(*arguments, is_count_given="envs" in config.settings)
    envs.infos = {name: x.under(options.images, options.masks) for name, x in envs.infos.items()}
    env = envs.infos["train"]
    for each in () if options.keep_normalizers else envs.infos.values():
        check_normalizers(each)
    if (options.data or options.demos) and any(each.is_removed for each in env.normalizers):
        raise InputError(
            f"Episodes that were recorded under {env.normalizers[0].name} would not be in the "
            "env's units. Remove that wrapper, from the env and from where the data is recorded."
        )
    check_keys(env.observation_space, options.images)
    ours, theirs = (x.agents or {"": x} for x in (env, envs.infos.get("eval", env)))
    if ours.keys() != theirs.keys():
        raise InputError("eval_env does not fit: it needs the same agents as env.")
    for agent in ours:
        if problem := mismatch(ours[agent], theirs[agent], bounds=False):
            raise InputError(f"eval_env does not fit: {problem}. It needs the spaces of env.")
    unset = vars(settings).keys() - config.settings.keys()
    if env.agents and unset & {"episodes_per_iteration", "gamma"}:
        acting = game_policies(env, None, _TRIAL_GAMES)
        cap = settings.max_episode_steps or _TRIAL_STEPS
        games = list(envs.episodes("train", acting, _TRIAL_GAMES, Purpose.PROBE, max_steps=cap))
        length = max(1.0, float(np.concatenate([result.lengths for result in games]).mean()))
        batches = (batch.to_batch() for result in games for batch in result.batches.values())
        terminates = any(batch.terminated.any() for batch in batches)
        envs.infos["train"] = dataclasses.replace(
            env, game_length=length, game_terminates=terminates
        )
    return envs


def _make_source_and_learner(
    algorithm: type[Algorithm],
    config: RunConfig,
    options: RunSettings,
    envs: RunEnvs,
    on_device: "DeviceRun | None",
) -> tuple[Source, Learner]:
    from flame_rl.algorithms.api import OfflineSettings, PopulationSettings, ReplaySettings
    from flame_rl.multiagent.learner import MultiAgentLearner
    from flame_rl.shards.source import ShardedLearner, ShardSource
    from flame_rl.training.learner import OfflineLearner, PolicyLearner, PopulationLearner

    env, settings, data = envs.infos["train"], envs.settings, options.data or options.demos
    is_evolution = isinstance(settings, PopulationSettings)
    has_her = _has_her(settings)
    if isinstance(settings, ReplaySettings) and settings.warm_up >= (config.steps or math.inf):
        log.warning("warm_up is as long as the run, so nothing will be learned. Lower it.")
    if settings.max_episode_steps and not env.is_seedable:
        log.warning(
            "This vector env cannot reset one slot, so a slot that reaches max_episode_steps idles "
            "until the env ends it, and iterations have fewer steps. Set the limit in the env."
        )
    if env.agents and (data or has_her):
        raise InputError("data, demos and her take an env of one agent. Leave them out.")
    if options.symmetry:
        _check_mirror(env, settings)
    if has_her:
        _check_goals(envs)
    if config.collect and (is_evolution or env.agents):
        raise InputError(
            f"{'Evolution strategies' if is_evolution else 'Many agents'} take no collect=, which "
            "plays one policy's episode. Put your loop's changes in an env wrapper."
        )
    if env.agents and is_evolution:
        raise InputError("Evolution strategies take an env of one agent. Use ppo or dqn.")
    source: Source
    kind: type[PolicyLearner]
    if isinstance(settings, OfflineSettings):
        source, kind = DatasetSource(settings.steps_per_iteration, config.steps), OfflineLearner
    elif is_evolution:
        source, kind = PopulationSource(envs, settings), PopulationLearner
    else:
        source, kind = RolloutSource(envs, settings), PolicyLearner
    how = LearningOptions(
        **{x.name: getattr(options, x.name) for x in dataclasses.fields(LearningOptions)}
    )
    build = functools.partial(kind, algorithm, settings, config.network, config.connectors, how)
    if env.agents:
        return source, MultiAgentLearner(build, config.device, envs, options)
    options.check_one_agent()
    if options.shards:
        arguments: Any = *build.args, env, envs.seed, config.device
        learner = ShardedLearner(*arguments, count=options.shards)
        collectors = on_device.collectors(envs, learner) if on_device else None
        return ShardSource(envs, settings, learner, bool(config.callbacks), collectors), learner
    if on_device:
        sole = build(env, envs.seed, config.device)
        return on_device.source(envs, sole), sole
    return source, build(env, envs.seed, config.device, data, envs.score_goals if has_her else None)


def _check_mirror(env: EnvInfo, settings: Settings) -> None:
    if not env.has_mirror:
        raise InputError(
            "symmetry needs an env of one agent with the method mirror(observations, actions), "
            "and no wrapper around that which changes either. Add it, or leave symmetry out."
        )
    if getattr(settings, "memory", "none") != "none":
        raise InputError(
            "A mirrored step has no state of a memory. With symmetry, use the connector FrameStack."
        )
    if env.mask and env.mask.source == "info":
        raise InputError("symmetry cannot mirror a mask in info. Put it in the observation.")


def _has_her(settings: Settings) -> bool:
    from flame_rl.algorithms.replay import ReplaySettings

    return isinstance(settings, ReplaySettings) and settings.her


def _check_goals(envs: RunEnvs) -> None:
    """Its methods are called with no rows, which shows that it has them."""
    space: Any = envs.infos["train"].observation_space
    check_goal_space(space)
    if envs.settings.engine == "vector":
        raise InputError('her calls the methods of a single env, so leave out engine="vector".')
    none = SpaceChecker(space["desired_goal"], "").zeros(0)
    envs.score_goals(none, none, {})
