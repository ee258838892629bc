"""The copies that a run keeps of a live `init` or `teacher`, so that another process can resume it.

`config.toml` has only a copy's name. So the folder may move, and runs of other seeds look alike.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from flame_rl.errors import InputError
from flame_rl.policy.policy import Policy
from flame_rl.storage import policies
from flame_rl.training.config import RunConfig

_NAMES = {"init": "copy-of-init.safetensors", "teacher": "copy-of-teacher.safetensors"}


def keep(config: RunConfig, init: Policy | None, folder: Path, is_new: bool) -> RunConfig:
    """With the names of copies in place of live policies. A stored run must have the same ones."""
    live = {"init": init} if init else {}
    teacher = config.settings.get("teacher")
    if isinstance(teacher, Policy) and _stores_teacher(config, teacher, folder, is_new):
        live["teacher"] = teacher
    for keyword, policy in live.items():
        file = folder / _NAMES[keyword]
        if is_new:
            policies.save_policy(policy, file)
        elif file.exists() and not _is_copy_of(file, policy):
            raise InputError(
                f"The run in {folder} began with another policy as its {keyword}. Leave out "
                f"{keyword}= to resume with the run's copy of that, or choose another folder."
            )
    return _with_values(config, {keyword: _NAMES[keyword] for keyword in live})


def with_paths(config: RunConfig, folder: Path) -> RunConfig:
    """With the path of each copy that it names."""
    given = config.given()
    paths = {
        keyword: str(folder / name)
        for keyword, name in _NAMES.items()
        if _is_text(given.get(keyword), name) and (folder / name).exists()
    }
    return _with_values(config, paths)


def with_names(config: RunConfig, folder: Path) -> RunConfig:
    """The inverse of `with_paths`."""
    given = config.given()
    names = {k: name for k, name in _NAMES.items() if _is_text(given.get(k), str(folder / name))}
    return _with_values(config, names)


def erase(folder: Path) -> None:
    for name in _NAMES.values():
        (folder / name).unlink(missing_ok=True)


def _stores_teacher(config: RunConfig, teacher: Policy, folder: Path, is_new: bool) -> bool:
    """Another algorithm may need the Policy itself, and no file holds a user's own network."""
    if not is_new:
        return (folder / _NAMES["teacher"]).exists()
    needs_code = policies.needs_code(policies.describe(teacher._spec))
    return config.algorithm == "distill" and not needs_code


def _is_copy_of(file: Path, policy: Policy) -> bool:
    stored, given = policies.read(file)["weights"], policy._weights
    return stored.keys() == given.keys() and all(np.array_equal(stored[k], given[k]) for k in given)


def _is_text(value: object, text: str) -> bool:
    return isinstance(value, str) and value == text


def _with_values(config: RunConfig, values: Mapping[str, str]) -> RunConfig:
    if "init" in values:
        config = dataclasses.replace(config, init=values["init"])
    if "teacher" in values:
        settings = config.settings | {"teacher": values["teacher"]}
        config = dataclasses.replace(config, settings=settings)
    return config
