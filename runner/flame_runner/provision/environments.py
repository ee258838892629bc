"""Decides whether a job needs an environment of its own, and what must be in it."""

import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from flame_runner.provision import building, cache, indexes
from flame_runner.provision.building import Recipe
from flame_runner.provision.job import COLLECTOR_NEEDS, EXECUTOR_NEEDS, Job, requirements_of
from flame_runner.provision.project import Project
from flame_runner.provision.references import name_of
from flame_runner.provision.requirements import Requirements

_DEFAULT_INDEX = re.compile(r"^\s*(-i|--index-url)|'default': True|'index-url':", re.MULTILINE)
"""In a requirements file, or in uv's settings as `References` keeps them."""


def is_met(job: Job) -> bool:
    """Whether the running interpreter will do. uv is asked once for the same inputs."""
    if job.isolated:
        return False
    requirements = job.requirements
    if inherited := os.environ.get("FLAME_REQUIREMENTS_MET"):  # By `flame run`.
        declared = requirements_of(job.project, ()) if job.dependencies else requirements
        if inherited == f"{sys.prefix}\n{declared.digest}":
            requirements = requirements_of(Project(None, None), job.dependencies)
    if requirements.is_empty:
        return True
    verdict = _verdict_file(requirements)
    if verdict.exists():
        return verdict.read_text() == "met"
    if met := _check(requirements):
        verdict.write_text("met")
    return met


def build(job: Job, needs: Sequence[str]) -> tuple[Path, IO[bytes]]:
    """On this machine. Returns the interpreter, and the lock that marks it as in use."""
    built = building.build(recipe_of(job, needs), indexes.pip_settings(), os.environ)
    if not job.isolated:  # Only now: a check that failed for want of a network is made again.
        _verdict_file(job.requirements).write_text("not met")
    return built


def recipe_of(job: Job, needs: Sequence[str] = ()) -> Recipe:
    """`needs` are packages of ours to add, beyond those of an executor."""
    from flame_runner.provision import installed  # Slow to import, and often not needed.

    pins = installed.versions()
    ours = [*EXECUTOR_NEEDS, *needs]
    if job.uses_rl or "flame_rl.envs" in sys.modules:
        ours += COLLECTOR_NEEDS
        if any(name_of(pin) == "mujoco" for pin in pins):
            ours.append("gymnasium[mujoco]")
    # Pickles are not portable between versions of cloudpickle.
    ours += [pin for pin in pins if name_of(pin) == "cloudpickle"]
    recipe, ours = _bare_recipe(job.requirements), sorted(set(ours))
    return dataclasses.replace(
        recipe,
        lines=[*recipe.lines, *ours],
        pins=pins,
        digest=indexes.digest([job.requirements.digest, *ours, *pins]),
        about=", ".join(job.requirements.about) or "an environment",
    )


def _bare_recipe(given: Requirements) -> Recipe:
    declared = "\n".join([*given.references.lines, *given.references.files.values()])
    return Recipe(
        str(given.folder),
        given.lines,
        given.has_pyproject,
        given.generated,
        given.excluded,
        bool(_DEFAULT_INDEX.search(declared)),
        # uv would not notice that a file which the build back end reads has changed.
        given.excluded[1:] if given.references.is_dynamic else [],
    )


def _verdict_file(requirements: Requirements) -> Path:
    settings = indexes.settings_digest(os.environ, ())
    inputs = [sys.executable, building.fingerprint(sys.path), requirements.digest, settings]
    return cache.section("checks") / indexes.digest(inputs)


def _check(requirements: Requirements) -> bool:
    from flame_runner.provision import installed

    references, recipe = requirements.references, _bare_recipe(requirements)
    # uv would reinstall these if another tool installed them, or not as editable.
    recipe.excluded = [*recipe.excluded, *installed.installed_from(references.packages)]
    texts = " ".join([*references.lines, *references.files.values()])
    is_remote = references.is_dynamic or re.search(r"git|https?://", texts)
    with building.uv_inputs(recipe, indexes.pip_settings()) as (scratch, arguments):
        installed.describe_in(scratch / "installed")
        command = ["bash", "-c", 'exec "$@" <"$0"', str(scratch / "requirements.txt")]
        command += [building.find_uv() or "uv", "pip", "install", "--check", "--no-verify-hashes"]
        command += ["--python", sys.executable, "--target", str(scratch / "installed"), "-r", "-"]
        command += [x if x.startswith("-") else f"--requirements={x}" for x in arguments]
        attempts = [{"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}, *[{}] * bool(is_remote)]
        return any(not building.run(command, recipe.folder, os.environ | x)[0] for x in attempts)
