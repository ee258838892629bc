"""Finds the user's project: the folder whose code and data go to executors."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from flame_runner.provision.cache import home_folder

_MARKERS = ("pyproject.toml", "requirements.txt", ".flameignore", ".git")


@dataclass(frozen=True)
class Project:
    """The user's folder, and the script that was run."""

    root: Path | None
    """None for a home folder and the like, which is never copied."""
    script: Path | None


def find_project() -> Project:
    """The project of the running program."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    script = Path(main).resolve() if main and os.path.isfile(main) else None
    if script and _is_installed(script):
        script = None
    return project_of(script)


def project_of(script: Path | None) -> Project:
    """The nearest marked folder above the script or the working folder, or else the script's."""
    start = script.parent if script else Path.cwd()
    for folder in (start, *start.parents):
        if is_too_broad(folder):
            break
        if any((folder / marker).exists() for marker in _MARKERS):
            return Project(folder, script)
    return Project(start if script and not is_too_broad(start) else None, script)


def is_too_broad(folder: Path) -> bool:
    home = (home_folder() or Path("/")).resolve()
    return home.is_relative_to(folder) or folder == Path(tempfile.gettempdir()).resolve()


def _is_installed(script: Path) -> bool:
    """Whether this is a tool such as pytest or a notebook's kernel, and not the user's script."""
    prefixes = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    folders = [prefix / name for prefix in prefixes for name in ("bin", "lib")]
    folders += [home / ".local" / "bin"] if (home := home_folder()) else []
    return any(script.is_relative_to(folder) for folder in folders) or not {
        "site-packages",
        "dist-packages",
        "flame_rl",
    }.isdisjoint(script.parts[-4:-1])
