"""Finds stored runs, and groups those that differ only by seed, for plots and comparisons."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flame_rl.errors import InputError
from flame_rl.naming import imports
from flame_rl.storage import checkpoints
from flame_rl.storage.files import CONFIG, SWEEP
from flame_rl.storage.run_folder import METRICS, read_config, read_metrics
from flame_rl.training.config import LIMITS, MAY_CHANGE, RunSettings
from flame_rl.training.values import to_record
from flame_sdk.internal import suggest

_NO_BEARING = {"seed", "format", "versions", "settings", *MAY_CHANGE} - {*LIMITS, "callbacks"}
_EVALUATION = {"eval_env", "eval_every", "eval_episodes"}


class StoredRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    """Its arguments and settings, in one table."""
    rows: list[dict[str, Any]]
    """Those that have a value of the metric."""
    last: dict[str, Any]

    def has_finished(self) -> bool:
        spent = (self.last.get("env_steps", 0), "steps"), (self.last["iteration"], "iterations")
        if any(done >= self.config[limit] for done, limit in spent if limit in self.config):
            return True
        may_stop = self.config.keys() & {"stop_return", "callbacks"}
        latest = checkpoints.latest(self.folder) if may_stop else None
        return bool(latest and latest["standing"].get("stopped_under"))


@dataclass
class RunGroup:
    """The runs that differ only by seed."""

    config: dict[str, Any]
    runs: list[StoredRun]

    @property
    def env(self) -> str:
        return str(self.config["env"].strip("<>"))

    @property
    def algorithm(self) -> str:
        return str(self.config["algorithm"].strip("<>"))

    def settings_apart(self, groups: Sequence["RunGroup"]) -> dict[str, Any]:
        """What sets it apart from others of its algorithm on its env."""
        alike = [x.config for x in groups if (x.algorithm, x.env) == (self.algorithm, self.env)]
        keys = {key: None for config in (self.config, *alike) for key in config}
        return {
            k: self.config.get(k)
            for k in keys
            if any(x.get(k) != self.config.get(k) for x in alike)
        }

    def words_apart(self, groups: Sequence["RunGroup"]) -> list[str]:
        return [f"{key}={shown(value)}" for key, value in self.settings_apart(groups).items()]


def read_groups(folders: Iterable[Any], metric: str) -> tuple[list[RunGroup], list[str]]:
    """Also gives the names of the runs that have no value of the metric."""
    ignored = _NO_BEARING - _EVALUATION if metric.startswith("eval_") else _NO_BEARING
    groups: dict[str, RunGroup] = {}
    known: dict[str, None] = {}
    empty = []
    found = dict.fromkeys(run for given in folders for run in _runs_in(Path(given)))
    runs = [(folder, read_config(folder), read_metrics(folder)) for folder in found]
    told = {record["env"] for _, record, rows in runs if any(metric in row for row in rows)}
    for folder, record, rows in runs:
        if metric.endswith("success_rate") and record["env"] in told:
            # An env that tells only of a success gives a run no rate until it has had one.
            beside = metric.replace("success_rate", "return_mean")
            rows[:] = [{metric: 0.0} | x if is_number(x.get(beside)) else x for x in rows]
        known |= {key: None for row in rows for key, value in row.items() if is_number(value)}
        if not (valued := [row for row in rows if is_number(row.get(metric))]):
            empty.append(os.path.relpath(folder))
            continue
        whole, config = record | record["settings"], dict[str, Any]()
        for key, value in whole.items():
            default = getattr(RunSettings, key, ...)  # A run records these only if it must.
            if key not in ignored and value != (list(default) if default == () else default):
                is_table = key == "env_kwargs" and isinstance(value, dict)
                config |= {f"{key}.{k}": x for k, x in value.items()} if is_table else {key: value}
        group = groups.setdefault(repr(sorted(config.items())), RunGroup(config, []))
        group.runs.append(StoredRun(folder, whole, valued, rows[-1]))
    if not groups:
        hint = suggest(metric, known)
        if metric.startswith("eval_") and "eval_return_mean" not in known:
            hint = "A run evaluates only with the setting eval_every."
        elif not known or metric == "return_mean":
            hint = "Wait until an episode has ended."
        elif metric.endswith("success_rate"):
            hint = 'It needs an env whose last info has "is_success" or "success".'
        raise InputError(f"No run has a value of {metric!r}. {hint}")
    return list(groups.values()), empty


def shown(value: Any) -> str:
    """A setting's value on one line, with nothing that a terminal would act on."""
    text = imports.path_of(value) if callable(value) else value
    text = text if isinstance(text, str) else str(to_record(value))
    return text if text.isprintable() else repr(text)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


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
