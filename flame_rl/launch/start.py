"""Starts a run, new or from its folder, and hands its parts to the Trainer."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flame_rl.algorithms.settings import in_use
from flame_rl.data.batch import Batch
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import InputError
from flame_rl.launch import policy_copies
from flame_rl.launch.assembly import RunParts, assemble, load_algorithm
from flame_rl.policy.policy import Policy
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.files import CONFIG
from flame_rl.storage.migrations import BEFORE_THE_SETTING
from flame_rl.storage.run_folder import METRICS, RunFolder, read_config, read_metrics, versions
from flame_rl.training import contents
from flame_rl.training.config import RunConfig
from flame_rl.training.interrupts import unwinding_on_sigterm
from flame_rl.training.progress import ProgressDisplay, clock
from flame_rl.training.protocols import Learner, Pause, Source
from flame_rl.training.reporting import TrainState
from flame_rl.training.run import Run
from flame_rl.training.trainer import Trainer
from flame_rl.training.values import to_record
from flame_sdk.internal import usable_cores

_ALWAYS_SAVED = ("shards", "overlap", "compile", "precision", "images", "masks")
_RECIPE = {"envs", "groups", "horizon", "population", "minibatch", "epochs", "lr", "gamma", "lam"}
_RECIPE |= {"learner_threads", "shards", "overlap", "compile"}

_OWN_CODE = ("algorithm", "network", "collect")
_OF_THE_TASK = ("env", "env_files", "wrappers", "eval_env", "eval_env_files", "eval_kwargs")
_AT_THE_END = Pause()

log = logging.getLogger("flame")


def launch(
    config: RunConfig,
    out: Any,
    resuming: bool,
    where: Mapping[str, Any],
    display: ProgressDisplay,
    pause: Pause = _AT_THE_END,
    init: Policy | None = None,
) -> Run:
    """`init` is a live policy to start from, which a config cannot hold."""
    if isinstance(config.env, str) and ":" not in config.env:
        EnvSpec(config.env)  # A mistyped id is met before torch is imported.
    if out is None:
        names = RunConfig(config.algorithm, config.env).record()
        folder = RunFolder.numbered("{algorithm}-{env}".format(**names))
    else:
        folder = RunFolder(Path(out).expanduser().absolute())
    with unwinding_on_sigterm(), contextlib.closing(folder):
        if is_new := not (resuming and (folder.path / CONFIG).exists()):
            folder.check_is_free()
        try:
            config = policy_copies.keep(config, init, folder.path, is_new)
            return (_train if is_new else _resume)(config, folder, where, display, pause)
        except KeyboardInterrupt:
            folder.ending = "KILLED"
            folder.say_stopped()
            raise
        except BaseException as error:
            folder.ending = "FAILED"
            if is_new and isinstance(error, Exception) and not read_metrics(folder.path):
                policy_copies.erase(folder.path)
                folder.erase()
            raise


def _resume(
    asked: RunConfig,
    folder: RunFolder,
    where: Mapping[str, Any],
    display: ProgressDisplay,
    pause: Pause,
) -> Run:
    path, record = folder.path, read_config(folder.path)
    if asked.algorithm is None and record["algorithm"].startswith("<"):
        asked.resumed_from(record, path)  # Raises, and names what is missing.
    kind = load_algorithm(asked.algorithm or record["algorithm"]).Settings
    from flame_rl.training import resolve  # Only now, since it imports torch.

    for each in dataclasses.fields(kind):  # The algorithm may have gained a setting since.
        if each.default is not dataclasses.MISSING and each.default is not None:
            record["settings"].setdefault(
                each.name, BEFORE_THE_SETTING.get(each.name, each.default)
            )
    config = resolve.with_defaults(asked.parsed(kind).resumed_from(record, path).parsed(kind), kind)
    checkpoint = checkpoints.latest(path, set_aside=True) or {}
    # Only a run that was killed as it began has a policy and an empty metrics file.
    is_copy = (path / checkpoints.POLICY).exists() and not (path / METRICS).exists()
    if not checkpoint and (is_copy or read_metrics(path)):
        raise InputError(
            f"{path} has no checkpoints. Start a new run from its policy with init= (--init)."
        )
    if (state := TrainState(**checkpoint.get("standing", {}))).is_finished(config):
        display.say(f"The run in {path} has finished. To extend it, give it more steps.")
        rows = folder.open_metrics(state.iteration)
        if config.run_settings(kind).tensorboard:
            folder.open_events(rows)
        folder.track(config.run_settings(kind).trackers)
        stored = _StoredPolicies(path, config.with_code(), checkpoint.get("policies", {}))
        return Run(path, resolve.settings_with(config, kind, {}), rows, state, stored)
    checkpoints.preserve_policies(path, checkpoint)
    then = record.get("versions", {})
    if changed := [name for name, now in versions().items() if then.get(name, now) != now]:
        log.warning("The version of %s has changed, so the weights may differ.", ", ".join(changed))
    return _train(config, folder, where, display, pause, checkpoint, record)


@dataclass
class _StoredPolicies:
    """Stands in for the learner of a run that had already finished."""

    folder: Path
    code: RunConfig
    stored: dict[str, Any]

    def policy_names(self) -> list[str]:
        return list(self.stored)

    def values(self, observations: Any) -> Any:
        raise InputError(
            "This run had already finished, so its critic was not loaded. Read run.values in a "
            "callback, or resume the run with more steps."
        )

    def policy(self, name: str | None = None) -> Policy:
        is_ours = not name or policies.needs_code(self.stored[name]["blueprint"])
        code = {"network": self.code.network, "connectors": self.code.connectors} if is_ours else {}
        return policies.load_policy(self.folder, name=name, **code)


def _train(
    named: RunConfig,
    folder: RunFolder,
    where: Mapping[str, Any],
    display: ProgressDisplay,
    pause: Pause,
    checkpoint: dict[str, Any] | None = None,
    stored: dict[str, Any] | None = None,
) -> Run:
    named = policy_copies.with_paths(named, folder.path)
    with assemble(named, where, is_new=checkpoint is None) as parts:
        named, config, options, envs, source, learner = parts
        state = TrainState(**checkpoint["standing"]) if checkpoint else TrainState()
        if checkpoint:
            _restore(checkpoint, folder.path, learner, source, state)
        else:
            learner.start(Path(config.init).expanduser() if config.init else None)
            _warn_of_fresh_critics(parts)
        guesses, settings = parts.prepare_acting(), named.settings | in_use(envs.settings)
        saved = {name: getattr(options, name) for name in _ALWAYS_SAVED}
        whole = dataclasses.replace(named, settings=saved | settings)
        record = policy_copies.with_names(whole, folder.path).record()
        record["contents"] = _contents(parts, stored["contents"] if stored else None)
        if stored:
            _note_changes(stored, record, state)
        folder.write_config(record)
        trainer = Trainer(config, folder, envs, source, learner, state, options.overlap)
        if options.tensorboard or ("tensorboard" not in named.settings and folder.has_events()):
            folder.open_events(trainer.run.metrics)
        folder.track(options.trackers)
        _announce(record, parts, not checkpoint, display)
        for note in guesses.notes:
            display.say(note)
        for warning in guesses.warnings:
            log.warning("%s", warning)
        trainer.train(display, pause)
    here = Path.cwd()
    path = folder.path.relative_to(here) if folder.path.is_relative_to(here) else folder.path
    display.say(f"Finished in {clock(state.seconds)}. The run is in {path}")
    return trainer.run


def _warn_of_fresh_critics(parts: RunParts) -> None:
    """A run folder has critics to go with its policy, and a policy alone has none."""
    config, settings = parts.config, parts.envs.settings
    if not config.init or not (file := Path(config.init).expanduser()).is_file():
        return
    learns_values = settings._has_critic and hasattr(settings, "gamma") and not parts.options.data
    if learns_values and "learner" not in policies.read_start(file):
        remedy = "A low lr limits that"
        if hasattr(settings, "warm_up"):
            remedy = "The run folder that it came from, if any, has its critics"
        log.warning(
            "init is a policy with no critic. A new one may undo much of the policy before it has "
            "learned. %s.",
            remedy,
        )


def _contents(parts: RunParts, stored: dict[str, Any] | None) -> dict[str, Any]:
    """A fingerprint for each thing that the run names. What it started from is read only once."""
    config, specs = parts.config, parts.envs.specs
    found = {name: contents.of_code(getattr(config, name)) for name in _OWN_CODE}
    found["wrappers"] = contents.of_code(parts.options.wrappers)
    found["demos" if parts.options.demos else "data"] = parts.learner.data_fingerprint[:12]
    if isinstance(teacher := config.settings.get("teacher"), str) and config.algorithm == "distill":
        found["teacher"] = contents.of_file(checkpoints.choose(teacher, None))
    if config.init and stored is None:
        found["init"] = contents.of_file(checkpoints.choose(config.init, None))
    elif stored:
        found["init"] = stored.get("init", "")
    for name, key in (("train", "env"), ("eval", "eval_env")):
        if name in specs:
            found[key] = contents.of_env(getattr(config, key) or config.env)
            files = [*contents.files_in(specs[name].kwargs).values()]
            if source := specs[name].model_source:
                files.append(contents.of_model(source))
            found[f"{key}_files"] = contents.digest(" ".join(files)) if files else ""
    given = {"eval_kwargs": to_record(specs["eval"].kwargs)} if "eval" in specs else {}
    return {name: fingerprint for name, fingerprint in found.items() if fingerprint} | given


def _note_changes(stored: dict[str, Any], record: dict[str, Any], state: TrainState) -> None:
    """The best policy is chosen afresh if it would now be scored on another task."""
    was, now = stored["contents"], record["contents"]
    changed = [
        name for name in _OF_THE_TASK if name in was and name in now and was[name] != now[name]
    ]
    if edited := [name for name in changed if name != "eval_kwargs"]:
        log.warning(
            "The code or the files of %s have changed since this run stopped.",
            edited[0].removesuffix("_files"),
        )
    if {"env", "env_files", "wrappers"}.intersection(changed):
        state.recent, state.successes, state.cohorts = [], [], {}
    scored_by = [
        (
            x.get("eval_env"),
            x["settings"].get("eval_episodes"),
            x["settings"].get("eval_env_kwargs"),
        )
        for x in (stored, record)
    ]
    if state.best and (changed or scored_by[0] != scored_by[1]):
        state.best["settled"] = False


def _restore(
    checkpoint: dict[str, Any], path: Path, learner: Learner, source: Source, state: TrainState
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
    record: dict[str, Any], parts: RunParts, is_new: bool, display: ProgressDisplay
) -> None:
    envs, source, options = parts.envs, parts.source, parts.options
    executors, settings = envs.executors.runner.workers, record["settings"]
    how = "from data, counting gradient steps, with evaluation"
    if source.envs:
        stepper = "your loop" if envs.loop else envs.infos["train"].engine
        layout = f"{_counted(source.envs, 'env')} in {_counted(source.groups, 'group')}"
        if options.shards:
            layout += f" and {_counted(options.shards, 'shard')}"
        how = f"{layout}, stepped by {stepper},"
    if envs.infos["train"].is_on_device and not options.shards:
        executors = 0  # They only evaluate.
    display.say(
        f"Training {record['algorithm'].strip('<>')} on {record['env'].strip('<>')}: {how} on "
        f"{_counted(executors, 'executor') if executors else 'this process'}."
    )
    decays = settings.get("decay_lr") is True and not settings.get("desired_kl")
    if decays and isinstance(settings.get("lr"), int | float):
        other = " decay_lr=false keeps it constant." if is_new else ""
        display.say(
            f"The learning rate decays linearly from {settings['lr']} to 0 over the run.{other}"
        )
    if options.scale:
        chosen = ", ".join(f"{k}={str(v).lower()}" for k, v in settings.items() if k in _RECIPE)
        display.say(f"scale={options.scale}: {chosen}.")
    if not source.envs or envs.infos["train"].is_on_device:
        return
    busy, cores = min(max(executors, 1), source.groups), usable_cores()
    may_scale = is_new and not (options.scale or options.shards)
    useful = options.shards or source.groups
    if executors > useful and not is_new:  # Its groups and shards can no longer change.
        log.warning(
            "This run can use only %d of the %d executors. Resume it with workers=%d.",
            *(useful, executors, useful),
        )
    elif executors > options.shards > 0:
        log.warning(
            "%d of the %d executors will only evaluate, as shards=%d. To use them, raise that.",
            *(executors - options.shards, executors, options.shards),
        )
    elif executors > source.groups:
        remedy = "raise the settings groups and envs"
        remedy += f", or give --scale {executors}" if may_scale else ""
        log.warning(
            "%d of the %d executors will idle, as there are only %d groups. To use them, %s.",
            *(executors - source.groups, executors, source.groups, remedy),
        )
    elif (
        may_scale
        and envs.executors.is_local
        and 2 * max(busy, envs.settings.learner_threads) < cores
    ):
        display.say(
            f"This run keeps about {busy} of {cores} cores busy. --scale auto uses them all."
        )


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}" if count == 1 else f"{count} {thing}s"
