"""`train` and `resume`: check what was asked, set everything up, and hand over to the loop."""

import contextlib
import dataclasses
import importlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flame_rl import algorithms
from flame_rl.algorithms.settings import Settings, env_options, in_use
from flame_rl.connectors.pipelines import Choice
from flame_rl.envs import spaces
from flame_rl.envs.factory import EnvFactory, EnvLike, requirements
from flame_rl.errors import InputError
from flame_rl.rollout.blueprint import NetworkBuilder
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.orders import Probe
from flame_rl.rollout.policy import Policy
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.files import CONFIG
from flame_rl.training import folder as folders
from flame_rl.training.collection import Collection, Placement
from flame_rl.training.folder import RunFolder
from flame_rl.training.interrupts import Interrupts, unwinding_on_sigterm
from flame_rl.training.parsing import parse_settings
from flame_rl.training.plan import ARGUMENTS, FLAGS_ONLY, Plan
from flame_rl.training.progress import Progress, clock
from flame_rl.training.run import Run, Standing
from flame_rl.training.run_settings import RunSettings, split_settings
from flame_sdk import Runner

PathLike = str | os.PathLike[str]
_KEYWORDS = (*ARGUMENTS, *FLAGS_ONLY)
_USEFUL_WORKERS = 8

log = logging.getLogger("flame")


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
    init: PathLike | None = None,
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
        env: A Gymnasium id, `module:id`, `module:function`, an env class or a function.
        steps: Stop after this many env steps. With no `iterations` either, a million.
        stop_return: Stop early at this mean return: of evaluation if there is one, else training.
        seed: With the settings, it fixes the weights. The default is 0.
        out: The run folder. The default is a new one under `runs`.
        resume: If `out` holds this run, go on with it, or do nothing if it has finished.
        init: A run folder or policy file whose networks and normalizer to start from.
        checkpoint_every: Iterations between checkpoints, instead of `checkpoint_seconds`.
        collect: Your own `collect_episode(env, policy, seed)`.
        network: Builds your own `nn.Module` from `(observation_space, output_space)`.
        connectors: A list of connectors to add, or a function that edits the Pipelines.
        callbacks: Functions of `(run, metrics, episodes)`, called after each iteration.
        eval_env: Evaluate on this, every `eval_every` iterations (by default 10).
        device: Where the learner runs. The default is "cpu".
        runner: Collect on this Runner, instead of a new one with `workers`, `backend`, `address`.
        quiet: Print no progress.
    """
    given = locals()
    plan = Plan(**{name: given[name] for name in ARGUMENTS}, settings=settings)
    if algorithm is None or env is None:
        raise InputError('train needs an algorithm and an env, as in train("ppo", "CartPole-v1").')
    if resume and out is None:
        raise InputError("Resuming needs the run's folder. Give it as out= (--out).")
    return _start(plan, out, resume, Placement(runner, workers, backend, address), quiet)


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
    """Goes on with a run from its last checkpoint, as if it had never stopped.

    It imports the modules that the run names. Other keywords are those of `train`: code that
    has no import path, and limits such as a larger `steps`, which extends a finished run.
    """
    folders.read_config(Path(folder).expanduser())
    return _start(
        Plan.of(changes), folder, True, Placement(runner, workers, backend, address), quiet
    )


def _start(
    plan: Plan, out: PathLike | None, resuming: bool, placement: Placement, quiet: bool
) -> Run:
    if isinstance(plan.env, str) and ":" not in plan.env:
        EnvFactory(plan.env)  # A mistyped id is met before torch is imported.
    if out is None:
        names = plan.record()
        folder = RunFolder.numbered(f"{names['algorithm']}-{names['env']}")
    else:
        folder = RunFolder(Path(out).expanduser().absolute())
    with unwinding_on_sigterm(), contextlib.closing(folder):
        try:
            going_on = resuming and (folder.path / CONFIG).exists()
            return (_go_on if going_on else _begin)(plan, folder, placement, Progress(quiet))
        except KeyboardInterrupt:
            folder.say_stopped()
            raise


def _begin(plan: Plan, folder: RunFolder, placement: Placement, progress: Progress) -> Run:
    folder.check_is_free()
    try:
        return _train(plan.with_defaults(), None, folder, placement, progress)
    except Exception:
        if not folders.read_metrics(folder.path):
            folder.erase()
        raise


def _go_on(asked: Plan, folder: RunFolder, placement: Placement, progress: Progress) -> Run:
    config = folders.read_config(folder.path)
    if asked.algorithm is None and config["algorithm"].startswith("<"):
        asked.going_on_from(config, folder.path)  # Raises, and names what is missing.
    kind = _load_algorithm(asked.algorithm or config["algorithm"])
    own, rest = split_settings(kind.Settings, asked.settings, _KEYWORDS)
    asked.settings = own | rest
    for field in dataclasses.fields(kind.Settings):  # The run may be older than a setting.
        if field.default is not dataclasses.MISSING and field.default is not None:
            config["settings"].setdefault(field.name, field.default)
    plan = asked.going_on_from(config, folder.path).with_defaults()
    checkpoint = checkpoints.latest(folder.path, set_aside=True)
    # Only a run that was killed as it began has a policy and an empty metrics file.
    copied = (folder.path / checkpoints.POLICY).exists() > (folder.path / folders.METRICS).exists()
    if not checkpoint and (copied or folders.read_metrics(folder.path)):
        raise InputError(f"{folder.path} has no checkpoints. Start from its policy with --init.")
    if checkpoint and plan.is_finished(standing := Standing(**checkpoint["standing"])):
        progress.say(f"The run in {folder.path} has finished. To extend it, give it more steps.")
        own, rest = split_settings(kind.Settings, plan.settings)
        shelf = _Shelf(folder.path, plan.with_code(), checkpoint.get("policies", {}))
        rows = folder.open_metrics(standing.iteration)
        if RunSettings(**rest).tensorboard:
            folder.open_events(rows)
        run = Run(folder.path, kind.Settings(**own), rows, standing, shelf.policy)
        run._team, run._is_going = shelf if shelf.names() else None, False
        return run
    if checkpoint and standing.best and plan.record().get("eval_env") != config.get("eval_env"):
        standing.best["settled"] = False  # Its score is from another env.
    checkpoints.preserve_policies(folder.path, checkpoint or {})
    then = config.get("versions", {})
    if changed := [name for name, now in folders.versions().items() if then.get(name, now) != now]:
        log.warning("The version of %s has changed, so the weights may differ.", ", ".join(changed))
    return _train(plan, checkpoint, folder, placement, progress)


@dataclasses.dataclass
class _Shelf:
    """The policies of a run that had already finished."""

    folder: Path
    code: Plan
    stored: dict[str, Any]

    def names(self) -> list[str]:
        return list(self.stored)

    def policy(self, name: str | None = None) -> Policy:
        if name and not policies.needs_code(self.stored[name]["blueprint"]):
            return policies.load_policy(self.folder, name=name)
        own = {"network": self.code.network, "connectors": self.code.connectors}
        return policies.load_policy(self.folder, name=name, **own)


def _train(
    named: Plan,
    checkpoint: dict[str, Any] | None,
    folder: RunFolder,
    placement: Placement,
    progress: Progress,
) -> Run:
    plan, seed = named.with_code(), named.seed or 0
    layout = {k: v for k, v in plan.settings.items() if k in ("groups", "envs", "one_env")}
    learners = {k: v for k, v in plan.settings.items() if k in ("learners", "learner_gpu")}
    early = parse_settings(Settings, layout)
    useful = max(_USEFUL_WORKERS, early.get("envs" if early.get("one_env") else "groups", 0))
    with contextlib.suppress(InputError):  # It is raised below, with the algorithm's own names.
        wanted = RunSettings(**split_settings(Settings, learners)[1])
        gpus = math.ceil(wanted.learners / int(1 / wanted.learner_gpu)) if wanted.learner_gpu else 0
        placement = dataclasses.replace(placement, gpus=gpus)
    with Collection(placement, useful, requirements(plan.env)) as collection:
        kind = _load_algorithm(plan.algorithm)  # Only now, while the executors start.
        from flame_rl.training import assembly
        from flame_rl.training.learner import Recipe
        from flame_rl.training.trainer import Trainer

        given, rest = split_settings(kind.Settings, plan.settings, _KEYWORDS)
        extra = RunSettings(**rest)
        probes = _probe(plan, kind.Settings(**given), collection)
        probe = probes["train"]
        settings = assembly.resolve_settings(kind, given, plan, probe, collection)
        recipe = Recipe(kind, settings, probe, plan.device, plan.network, plan.connectors, seed)
        course = assembly.assemble(recipe, extra, plan, collection, checkpoint, folder.path)
        if checkpoint:
            del checkpoint["learner"]  # It may hold a whole replay buffer.

        record = dataclasses.replace(named, settings=in_use(settings) | rest).record()
        folder.write_config(record)
        standing = Standing(**checkpoint["standing"]) if checkpoint else Standing()
        trainer = Trainer(plan, settings, folder, collection, probes, course, standing)
        if rest.get("tensorboard", folder.has_events()):
            folder.open_events(trainer.run.metrics)
        stepper = "your loop" if plan.collect else probe.engine
        _announce(record, course.schedule, stepper, collection.workers, progress)
        with progress:
            progress.begin(standing.env_steps, plan.progress(standing))
            trainer.train(progress.report)
    progress.say(f"Finished in {clock(standing.seconds)}. The run is in {_shortest(folder.path)}")
    return trainer.run


def _load_algorithm(algorithm: Any) -> type[algorithms.Algorithm]:
    with Interrupts():  # An interrupt within torch's import can abort the process, or be lost.
        importlib.import_module("torch")
    kind = algorithms.find_algorithm(algorithm)
    for field in dataclasses.fields(kind.Settings):
        if field.name in _KEYWORDS:
            raise InputError(
                f"{kind.__name__} has a setting named {field.name}, which is an argument of train. "
                "Give the setting another name."
            )
    return kind


def _probe(plan: Plan, settings: Settings, collection: Collection) -> dict[str, Probe]:
    envs = {"train": EnvFactory(plan.env, settings.env_kwargs)}
    if plan.eval_env is not None:
        envs["eval"] = EnvFactory(plan.eval_env)
    collection.serve(envs, plan.collect, env_options(settings), plan.seed or 0)
    probes = {name: collection.probe(name) for name in envs}
    if "eval" in probes:
        ours, theirs = (probe.agents or {"": probe} for probe in probes.values())
        if ours.keys() != theirs.keys():
            raise InputError("eval_env does not fit: it needs the same agents as env.")
        for agent, probe in ours.items():
            if problem := spaces.mismatch(probe, theirs[agent], bounds=False):
                raise InputError(f"eval_env does not fit: {problem}. It needs the spaces of env.")
    return probes


def _announce(
    record: dict[str, Any], schedule: Any, engine: str, workers: int, progress: Progress
) -> None:
    def counted(count: int, thing: str) -> str:
        return f"{count} {thing}{'s' * (count != 1)}"

    layout = f"{counted(schedule.envs, 'env')} in {counted(schedule.groups, 'group')}"
    where = counted(workers, "executor") if workers else "this process"
    progress.say(
        f"Training {record['algorithm'].strip('<>')} on {record['env'].strip('<>')}: "
        f"{layout}, stepped by {engine}, on {where}."
    )
    if workers > schedule.groups:
        log.warning(
            "%d of the %d executors will idle, as there are only %d groups. To use them, raise the "
            "settings groups and envs.",
            *(workers - schedule.groups, workers, schedule.groups),
        )


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
