"""Finds stored runs, and groups those that differ only by seed, for plots and comparisons."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from flame_rl.errors import InputError
from flame_rl.naming import imports
from flame_rl.spaces.infos import flattened
from flame_rl.storage import checkpoints
from flame_rl.storage.files import CONFIG, SWEEP
from flame_rl.storage.run_folder import METRICS, read_config, read_metrics
from flame_rl.storage.scores import is_evaluation, is_number
from flame_rl.training.config import DATA, LIMITS, MAY_CHANGE, RunSettings
from flame_rl.training.values import literal, to_record
from flame_sdk.internal import suggest

_NO_BEARING = {
    "seed",
    "format",
    "versions",
    "settings",
    "contents",
    "keep_time_limits",
    "keep_normalizers",
    *MAY_CHANGE,
}
_NO_BEARING -= {*LIMITS, "callbacks"}
_OF_THE_TASK = ("env", "env_kwargs", "wrappers", "max_episode_steps", "data")


class StoredRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    """Its arguments and settings, in one table."""
    rows: list[dict[str, Any]]

    def has_finished(self) -> bool:
        last = self.rows[-1]
        spent = (last.get("env_steps", 0), "steps"), (last["iteration"], "iterations")
        if any(done >= self.config[limit] for done, limit in spent if limit in self.config):
            return True
        may_stop = self.config.keys() & {"stop_return", "callbacks"}
        latest = checkpoints.latest(self.folder) if may_stop else None
        return bool(latest and latest["standing"].get("stopped_under"))


@dataclass
class RunGroup:
    """The runs that differ only by seed.

    Attributes:
        config: All that they were made from. A key such as "env:contents" has a fingerprint.
        task: The same, for what the metric was measured on.
        settings_apart: What sets it apart from others of its algorithm on an env of that name.
        task_apart: What sets its task apart from others on such an env.
    """

    config: dict[str, Any]
    task: dict[str, Any]
    runs: list[StoredRun]
    settings_apart: dict[str, Any] = field(default_factory=dict)
    task_apart: dict[str, Any] = field(default_factory=dict)

    @property
    def env(self) -> str:
        return str(self.task["env"].strip("<>"))

    @property
    def algorithm(self) -> str:
        return str(self.config["algorithm"].strip("<>"))

    @property
    def title(self) -> str:
        """Of its task. No other task has the same."""
        return " ".join([shown(self.env), *words(self.task_apart)])


def read_groups(folders: Iterable[Any], metric: str) -> tuple[list[RunGroup], list[str]]:
    """Also gives the names of the runs that have no value of the metric."""
    found = dict.fromkeys(run for given in folders for run in _runs_in(Path(given)))
    runs = [_read_run(folder) for folder in found]
    if metric.endswith("success_rate"):
        _fill_success_rates(runs, metric)
    valued = {run.folder for run in runs if any(is_number(row.get(metric)) for row in run.rows)}
    if not valued:
        raise InputError(f"No run has a value of {metric!r}. {_hint(runs, metric)}")
    _fill_contents(runs)
    groups: dict[str, RunGroup] = {}
    for run in (run for run in runs if run.folder in valued):
        config, task = _describe(run, is_evaluation(run.rows[0], metric))
        key = repr((sorted(config.items()), sorted(task.items())))
        groups.setdefault(key, RunGroup(config, task, [])).runs.append(run)
    set_apart(list(groups.values()))
    return list(groups.values()), [os.path.relpath(x) for x in found if x not in valued]


def set_apart(groups: Sequence[RunGroup]) -> None:
    """Fills in each one's `settings_apart` and `task_apart`."""
    on_env, alike = defaultdict(list), defaultdict(list)
    for group in groups:
        on_env[group.env].append(group)
        alike[group.env, group.algorithm].append(group)
    for same in on_env.values():
        for group, apart in zip(same, _differences([x.task for x in same]), strict=True):
            group.task_apart = apart
    for same in alike.values():
        for group, apart in zip(same, _differences([x.config for x in same]), strict=True):
            group.settings_apart = apart


def words(values: dict[str, Any]) -> list[str]:
    return [f"{key}={shown(value)}" for key, value in values.items()]


def _differences(tables: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each one's values of the keys that differ. A fingerprint is left out if the rest tell."""
    keys = dict.fromkeys(key for table in tables for key in table)
    differing = [k for k in keys if any(x.get(k) != tables[0].get(k) for x in tables)]
    named = [key for key in differing if ":" not in key]
    counts = [len({repr([x.get(k) for k in ks]) for x in tables}) for ks in (named, differing)]
    shown_keys = named if counts[0] == counts[1] else differing
    return [{key: table.get(key) for key in shown_keys} for table in tables]


def _read_run(folder: Path) -> StoredRun:
    record = read_config(folder)
    config = record | record["settings"]
    for name in config.keys() & set(DATA) - record["contents"].keys():
        stored = checkpoints.latest(folder) or {"learner": {}}  # Up to format 3, only that has it.
        config["contents"][name] = stored["learner"].get("data", "")[:12]
    return StoredRun(folder, config, read_metrics(folder))


def _fill_contents(runs: Sequence[StoredRun]) -> None:
    """A run that has no fingerprint for a name gets that of the others, if they all agree."""

    def owner(run: StoredRun, key: str) -> tuple[str, str]:
        name = run.config.get(key.removesuffix("_files"))
        return key, repr((name, run.config.get("env_kwargs") if key.endswith("_files") else None))

    known = defaultdict(set)
    for run in runs:
        for key in run.config["contents"].keys() - {"eval_kwargs"}:
            known[owner(run, key)].add(run.config["contents"][key])
    for key in {key for key, _ in known}:
        for run in runs:
            if len(agreed := known.get(owner(run, key), ())) == 1:
                run.config["contents"].setdefault(key, *agreed)


def _describe(run: StoredRun, is_evaluated: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """What it was made from, and the task of its training or of its evaluation."""
    given, contents = run.config, run.config["contents"]
    config = {key: value for key, value in given.items() if key not in _NO_BEARING}
    if config.get("action_range") == []:
        del config["action_range"]
    own_limit = getattr(gymnasium.registry.get(given["env"]), "max_episode_steps", None)
    if (
        own_limit
        and given.get("max_episode_steps", 0) > own_limit
        and given.get("keep_time_limits")
    ):
        config["max_episode_steps"] = 0  # It had no effect.
    config |= {f"{k}:contents": x for k, x in contents.items() if not k.startswith("eval_")}
    task = {
        k: x
        for k, x in config.items()
        if k.partition(":")[0].removesuffix("_files") in _OF_THE_TASK
    }
    if "data:contents" in task:
        task.pop("data", None)  # The same episodes may be in two places.
    if is_evaluated:
        config |= {key: given.get(key) for key in ("eval_every", "eval_episodes")}
    if is_evaluated and given.keys() & {"eval_env", "eval_env_kwargs"}:
        task["env"] = given.get("eval_env", given["env"])
        task["env_kwargs"] = contents.get("eval_kwargs", {})
        task |= {f"{key}:contents": contents.get(f"eval_{key}") for key in ("env", "env_files")}
    return _flat(config), _flat(task)


def _flat(table: dict[str, Any]) -> dict[str, Any]:
    """With a key for each of the env's arguments, and none for a default that is seldom stored."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        default = getattr(RunSettings, key, None)
        if key == "env_kwargs":
            kwargs = literal(value) if isinstance(value, str) else value
            named = flattened(kwargs, key)
            flat |= {
                name.replace("/", "."): x if type(x) in (int, float, str, bool) else to_record(x)
                for name, x in named
            }
        elif value != (list(default) if default == () else default):
            flat[key] = value
    return flat


def _fill_success_rates(runs: Sequence[StoredRun], metric: str) -> None:
    """An env that tells only of a success gives a run no rate until it has had one."""
    told = {run.config["env"] for run in runs if any(metric in row for row in run.rows)}
    beside = metric.replace("success_rate", "return_mean")
    for run in (run for run in runs if run.config["env"] in told):
        run.rows[:] = [{metric: 0.0} | x if is_number(x.get(beside)) else x for x in run.rows]


def _hint(runs: Sequence[StoredRun], metric: str) -> str:
    rows = (row for run in runs for row in run.rows)
    known = {key: None for row in rows for key, value in row.items() if is_number(value)}
    if metric.startswith("eval_") and "eval_return_mean" not in known:
        return "A run evaluates only with the setting eval_every."
    if not known or metric == "return_mean":
        return "Wait until most envs have ended an episode."
    if metric.endswith("success_rate"):
        return 'It needs an env whose last info has "is_success" or "success".'
    return suggest(metric, known)


def shown(value: Any) -> str:
    """A setting's value on one line, with nothing that a terminal would act on."""
    text = imports.path_of(value) if callable(value) else value
    text = text if isinstance(text, str) else str(to_record(value))
    return text if text.isprintable() else repr(text)


def _runs_in(folder: Path) -> list[Path]:
    """A run, or the runs at any depth in a folder."""
    folder, found, seen = folder.expanduser().resolve(), [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        path = Path(parent).resolve()
        is_run = CONFIG in files and (METRICS in files or path == folder)
        if is_run:
            found.append(path)
        folders[:] = () if is_run or path in seen else sorted(x for x in folders if x[0] != ".")
        seen.add(path)
    return found if found or (folder / SWEEP).exists() else [folder]
