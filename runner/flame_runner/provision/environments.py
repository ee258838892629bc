"""Decides whether a job needs an environment of its own, and what must be in it."""

import hashlib
import os
import re
import sys
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from flame_runner.errors import SetupError
from flame_runner.provision.building import Recipe, digest
from flame_runner.provision.job import COLLECTOR_NEEDS, EXECUTOR_NEEDS, Job
from flame_runner.provision.requirements import name_of
from flame_runner.provision.snapshot import take_snapshot


def is_met(job: Job) -> bool:
    """Whether the running interpreter will do."""
    # `flame run` has already met these, perhaps from paths that cannot be checked from here.
    met = os.environ.get("FLAME_REQUIREMENTS_MET", "").split("\n")
    unmet = [line for line in job.requirements if met[0] != sys.prefix or line not in met]
    if job.isolated or not unmet:
        return not job.isolated
    from flame_runner.provision import installed  # Slow to import, and often not needed.

    return installed.satisfies(unmet)


def recipe_of(job: Job, needs: Sequence[str] = ()) -> Recipe:
    """`needs` are packages of ours to add, beyond those of an executor."""
    from flame_runner.provision import installed

    pins = installed.versions()
    ours = [*EXECUTOR_NEEDS, *needs]
    if job.uses_rl or "flame_rl.envs" in sys.modules:
        ours += COLLECTOR_NEEDS
        if any(name_of(pin) == "mujoco" for pin in pins):
            ours.append("gymnasium[mujoco]")
    # Pickles are not portable between versions of cloudpickle.
    ours += [pin for pin in pins if name_of(pin) == "cloudpickle"]
    lines = [*job.requirements, *sorted(set(ours))]
    contents = [
        f"{name} {hashlib.sha256((path / name).read_bytes()).hexdigest()}"
        for path in local_sources(lines).values()
        for name in files_of(path)
    ]
    about = ", ".join(line for line in job.requirements if not line.startswith("-"))
    return Recipe(lines, pins, digest([*lines, *pins, *contents]), about or "an environment")


def local_sources(lines: list[str]) -> dict[str, Path]:
    """The local packages and files that the lines name, by their URLs."""
    sources = {}
    for line in lines:
        match = re.search(r"(?<!\+)file://([^\s\[#]+)", line)
        if match and not line.startswith(("-f", "--find-links", "-i", "--index", "--extra")):
            path = sources[match[0]] = Path(urllib.parse.unquote(match[1]))
            if not path.exists():
                raise SetupError(f"The requirement {line!r} names {path}, which does not exist.")
    return sources


def files_of(source: Path) -> list[str]:
    """Relative to it, less what building leaves behind in a source folder."""
    names = take_snapshot(source).files if source.is_dir() else [""]
    return sorted(name for name in names if not re.search(r"^build/|\.egg-info/", name))
