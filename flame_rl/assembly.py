"""Puts a run's parts together: its executors, settings, source and learner."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from flame_rl import algorithms
from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.settings import LearningOptions, Scale, Settings
from flame_rl.envs.goals import check_goal_space
from flame_rl.envs.masks import WATCHED_KEYS
from flame_rl.envs.spec import is_atari, requirements
from flame_rl.errors import InputError
from flame_rl.seeding import Purpose
from flame_rl.spaces import mismatch
from flame_rl.spaces.checks import SpaceChecker
from flame_rl.spaces.images import BY_SHAPE, check_keys, interpret
from flame_rl.storage import checkpoints, policies
from flame_rl.training.config import (
    ARGUMENTS,
    BEFORE_FORMAT_3,
    FLAGS_ONLY,
    RunConfig,
    RunSettings,
    parse_scale,
    with_run_settings,
)
from flame_rl.training.evaluation import game_players
from flame_rl.training.guesses import Guesses, examine
from flame_rl.training.interrupts import InterruptGuard
from flame_rl.training.parsing import parse_settings
from flame_rl.training.sources import (
    DatasetSource,
    PopulationSource,
    RolloutSource,
    WorkerPool,
    is_local,
)
from flame_sdk.internal import usable_cores

_USEFUL_WORKERS, _MOST_ON_A_CLUSTER = 8, 256
_KEPT_BY_INIT = {"share_encoder": "shares_encoder", "standardize_pixels": "standardizes_pixels"}
_TRIAL_GAMES, _TRIAL_STEPS = 4, 1000

log = logging.getLogger("flame")


class RunParts(NamedTuple):
    """All that the Trainer drives. The learner has yet to `start` or `resume`."""

    named: RunConfig
    """With its code as it was named, for the record."""
    config: RunConfig
    options: RunSettings
    workers: WorkerPool
    source: RolloutSource
    learner: Any

    def prepare_acting(self) -> Guesses:
        """Once the learner has its policies. Refuses an env whose mask they would ignore."""
        acting, env = self.learner.players(0, 1), self.workers.envs["train"]
        needs_torch = (each.spec.network.needs_torch for each in acting.policies.values())
        if self.options.act_device != "cpu" or any(needs_torch):
            self.workers.provide_torch()
        if self.options.masks == "auto" and env.takes_own_step:
            self.workers.watched_keys = WATCHED_KEYS
        return examine(env, acting, self.options.masks, self.learner.notes())


@contextlib.contextmanager
def assemble(named: RunConfig, where: Mapping[str, Any], is_new: bool) -> Iterator[RunParts]:
    named.with_code()  # Its mistakes are met before any executor starts.
    with contextlib.closing(_open_workers(named, where)) as workers:
        algorithm = load_algorithm(named.algorithm)  # Only now, while the executors start.
        from flame_rl.algorithms.generation import PopulationSettings
        from flame_rl.algorithms.offline import OfflineSettings

        kind = algorithm.Settings
        named = named.parsed(kind).with_defaults(kind)
        _check_data(named, kind, algorithm.__name__)
        named = _with_guesses_of_init(named, kind) if is_new and named.init else named
        config, options = named.with_code(), named.run_settings(kind)
        if options.scale == "auto":
            scale = max(1, workers.runner.workers)
            named = dataclasses.replace(named, settings=named.settings | {"scale": scale})
            options = named.run_settings(kind)
        workers.settings, chosen = _resolve_settings(kind, config, options, workers)
        named = dataclasses.replace(named, settings=with_run_settings(named.settings, chosen, kind))
        _check_options(options := named.run_settings(kind), workers.settings, algorithm.__name__)
        source: RolloutSource
        if isinstance(settings := workers.settings, OfflineSettings):
            source = DatasetSource(settings.steps_per_iteration, config.steps)
        else:
            is_evolution = isinstance(settings, PopulationSettings)
            source = (PopulationSource if is_evolution else RolloutSource)(
                workers, bool(config.collect)
            )
        learner = _make_learner(algorithm, config, options, workers)
        yield RunParts(named, config, options, workers, source, learner)


def _with_guesses_of_init(config: RunConfig, kind: type[Settings]) -> RunConfig:
    """The networks that it starts from were built for those."""
    described = policies.read(checkpoints.choose(config.init, None))["blueprint"]
    theirs = {"images": described["images"]} if "images" in described else BEFORE_FORMAT_3
    settings, network = with_run_settings(config.settings, theirs, kind), described["network"]
    if algorithms.name_of(config.algorithm) not in algorithms.ALGORITHMS:
        return dataclasses.replace(config, settings=settings)
    kept = {k: network.get(x, False) for k, x in _KEPT_BY_INIT.items() if network["kind"] == "cnn"}
    if network["kind"] != "own":
        kept |= {"hidden": tuple(network["hidden"]), "activation": network["activation"]}
    if network.get("memory_size") and "memory" not in settings:
        kept |= {"memory": network["memory"], "memory_size": network["memory_size"]}
    kept["normalize_observations"] = any(
        "NormalizeObservations" in line for line in described["defaults"]["env_to_policy"]
    )
    kept = {name: value for name, value in kept.items() if hasattr(kind, name)}
    return dataclasses.replace(config, settings=kept | settings)


def _open_workers(config: RunConfig, where: Mapping[str, Any]) -> WorkerPool:
    """From the few settings that matter to it, since the algorithm is yet to be loaded."""

    def early(kind: type, *names: str) -> dict[str, Any]:
        return parse_settings(kind, {k: v for k, v in config.settings.items() if k in names})

    layout, gpus, scale = early(Settings, "groups", "envs", "one_env"), 0, None
    if "scale" in config.settings:
        is_ours = algorithms.name_of(config.algorithm) in algorithms.ALGORITHMS
        own = () if is_ours else dataclasses.fields(load_algorithm(config.algorithm).Settings)
        if all(field.name != "scale" for field in own):
            scale = parse_scale(config.settings["scale"])
    # These two names may be the algorithm's own.
    with contextlib.suppress(InputError, KeyError, ZeroDivisionError):
        wanted = early(RunSettings, "learners", "learner_gpu")
        gpus = math.ceil(wanted["learners"] / int(1 / wanted["learner_gpu"]))
    useful = max(_USEFUL_WORKERS, layout.get("envs" if layout.get("one_env") else "groups", 0))
    if scale == "auto":  # A large machine keeps a core for the learner.
        cores = usable_cores()
        useful = cores - (cores > 4) if is_local(where) else _MOST_ON_A_CLUSTER
    elif scale and not (where.get("runner") or os.environ.get("FLAME_WORKERS")):
        where = {"workers": scale} | {k: v for k, v in where.items() if v is not None}
    return WorkerPool(where, useful, requirements(config.env), gpus)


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


def _resolve_settings(
    kind: type[Settings], config: RunConfig, options: RunSettings, workers: WorkerPool
) -> tuple[Settings, dict[str, Any]]:
    """Inspects the envs, and fills in the defaults that depend on them or on `scale`.

    Also gives the RunSettings that the recipe has chosen.
    """
    from flame_rl.algorithms.generation import PopulationSettings
    from flame_rl.algorithms.replay import ReplaySettings

    envs = {"train": config.env} | ({} if config.eval_env is None else {"eval": config.eval_env})
    for_env = {"info_keys": ("lives",)} if is_atari(config.env) else {}
    if options.act_device != "cpu":
        if issubclass(kind, PopulationSettings):
            raise InputError("Each candidate has weights of its own, so leave act_device out.")
        workers.act_on(options.act_device, options.act_gpu)
    if keys := for_env and config.algorithm_settings(kind).info_keys:
        keys = tuple(dict.fromkeys((*keys, "lives")))
        config = dataclasses.replace(config, settings=config.settings | {"info_keys": keys})
    early = config.algorithm_settings(kind, **for_env)
    workers.serve(envs, config.collect, early, config.seed or 0, options.wrappers)
    workers.envs = {k: x.under(options.images, options.masks) for k, x in workers.envs.items()}
    env = workers.envs["train"]
    check_keys(env.observation_space, options.images)
    ours, theirs = (x.agents or {"": x} for x in (env, workers.envs.get("eval", env)))
    if ours.keys() != theirs.keys():
        raise InputError("eval_env does not fit: it needs the same agents as env.")
    for agent in ours:
        if problem := mismatch(ours[agent], theirs[agent], bounds=False):
            raise InputError(f"eval_env does not fit: {problem}. It needs the spaces of env.")
    spaces = interpret(env.observation_space, env.images), env.action_space
    defaults, chosen = kind.defaults(*spaces) | ({"eval_every": 10} if config.eval_env else {}), {}
    if for_env:
        defaults |= for_env | {"recovery_steps": env.limit}
        defaults |= algorithms.ATARI_PRESETS.get(algorithms.name_of(config.algorithm), {})
    if issubclass(kind, ReplaySettings) and config.settings.get("her"):
        name = algorithms.name_of(config.algorithm)
        defaults |= algorithms.HER_PRESETS.get(name, algorithms.HER_PRESET)
    if options.images == BY_SHAPE:  # A run of formats 1 and 2 keeps its two encoders.
        defaults.pop("share_encoder", None)
    if options.scale:
        has_engine = not (env.takes_own_step or config.collect or env.agents)
        has_gpu = str(config.device).startswith("cuda")
        scale = Scale(options.scale, *spaces, has_engine, has_gpu, frozenset(config.settings))
        # A field of the user's may have the method's name.
        scaled = next(x for base in kind.__mro__ if callable(x := vars(base).get("scaled")))
        recipe = scaled(config.algorithm_settings(kind, **defaults), scale)
        chosen = {name: recipe.pop(name, False) for name in ("overlap", "compile")}
        defaults |= recipe
    settings = workers.settings = config.algorithm_settings(kind, **defaults)
    if isinstance(settings, ReplaySettings) and settings.warm_up >= (config.steps or math.inf):
        log.warning("warm_up is as long as the run, so nothing will be learned. Lower it.")
    if settings.max_episode_steps and not env.is_seedable:
        log.warning(
            "This vector env cannot reset one slot, so a slot that reaches max_episode_steps idles "
            "until the env ends it, and iterations have fewer steps. Set the limit in the env."
        )
    unset = vars(settings).keys() - config.settings.keys()
    if env.agents and unset & {"episodes_per_iteration", "gamma"}:
        settings = config.algorithm_settings(kind, **defaults | _game_defaults(settings, workers))
    return settings, chosen


def _check_data(config: RunConfig, kind: type[Settings], name: str) -> None:
    from flame_rl.algorithms.offline import OfflineSettings
    from flame_rl.algorithms.replay import ReplaySettings

    options, has_replay = config.run_settings(kind), issubclass(kind, ReplaySettings)
    if issubclass(kind, OfflineSettings):
        if options.demos or not options.data:
            raise InputError(
                f"{name} learns from recorded episodes. Give them as data= (--set data=FOLDER), "
                "from collect(env, policy, out=FOLDER)."
            )
        if config.collect or options.overlap:
            raise InputError(f"{name} collects nothing, so leave out collect= and overlap.")
        if config.stop_return is not None and config.settings.get("eval_every") == 0:
            raise InputError(
                f"{name} has returns only when it evaluates, so stop_return needs eval_every."
            )
    elif options.data or (options.demos and not has_replay):
        remedy = (
            "Give the episodes as demos=" if has_replay else "Use sac, crossq or dqn with demos="
        )
        raise InputError(
            f"{name} learns from steps that it collects. {remedy}, or clone them with bc and start "
            "from that run with init=."
        )
    needs = {"demo_share": "demos", "her_goals": "her"} if has_replay else {}
    for setting, needed in needs.items():
        usual = getattr(kind, setting)
        if config.settings.get(setting, usual) != usual and not config.settings.get(
            needed, getattr(kind, needed, None)
        ):
            raise InputError(f"{setting} applies only with {needed}. Set that, or leave it out.")


def _check_options(options: RunSettings, settings: Settings, name: str) -> None:
    from flame_rl.algorithms.generation import PopulationSettings

    if options.overlap and not settings.tolerates_lag:
        raise InputError(
            f"{name} must learn from the policy that acted, so overlap does not apply. Use ppo or "
            "an algorithm with replay, or in one of your own, set Settings.tolerates_lag."
        )
    if options.precision != "float32" and isinstance(settings, PopulationSettings):
        raise InputError(f"{name} makes no passes on the learner, so leave precision out.")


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
    algorithm: type[Algorithm], config: RunConfig, options: RunSettings, workers: WorkerPool
) -> Any:
    from flame_rl.algorithms.generation import PopulationSettings
    from flame_rl.algorithms.offline import OfflineSettings
    from flame_rl.algorithms.replay import ReplaySettings
    from flame_rl.training.learner import Learner, OfflineLearner, PopulationLearner

    env, settings, data = workers.envs["train"], workers.settings, options.data or options.demos
    is_evolution = isinstance(settings, PopulationSettings)
    kind = PopulationLearner if is_evolution else Learner
    kind = OfflineLearner if isinstance(settings, OfflineSettings) else kind
    has_her = isinstance(settings, ReplaySettings) and settings.her
    if env.agents and (data or has_her):
        raise InputError("data, demos and her take an env of one agent. Leave them out.")
    if has_her:
        _check_goals(workers)
    if config.collect and (is_evolution or env.agents):
        raise InputError(
            f"{'Evolution strategies' if is_evolution else 'Many agents'} take no collect=, which "
            "plays one policy's episode. Put your loop's changes in an env wrapper."
        )
    how = LearningOptions(
        overlap=options.overlap, compile=options.compile, precision=options.precision
    )
    build = functools.partial(kind, algorithm, settings, config.network, config.connectors, how)
    if not env.agents:
        options.check_one_agent()
        return build(
            env, workers.seed, config.device, data, workers.score_goals if has_her else None
        )
    if is_evolution:
        raise InputError("Evolution strategies take an env of one agent. Use ppo or dqn.")
    from flame_rl.multiagent.learner import MultiAgentLearner

    return MultiAgentLearner(build, config.device, workers, options)


def _check_goals(workers: WorkerPool) -> None:
    """Its methods are called with no rows, which shows that it has them."""
    space: Any = workers.envs["train"].observation_space
    check_goal_space(space)
    if workers.settings.engine == "vector":
        raise InputError('her calls the methods of a single env, so leave out engine="vector".')
    none = SpaceChecker(space["desired_goal"], "").zeros(0)
    workers.score_goals(none, none, {})
