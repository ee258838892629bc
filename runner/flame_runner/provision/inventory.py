"""What the cache holds, and the removal of what nobody is using."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from flame_runner.provision import cache, workspace

_ABOUT = {"work": "a Runner's copy of its project", "written": "files that tasks wrote"}


class Entry(NamedTuple):
    """One folder of the cache."""

    path: Path
    size: int
    used: float
    in_use: bool
    about: str


def entries() -> list[Entry]:
    workspace.sweep()
    sections = (cache.section(name) for name in ("environments", "work", "written"))
    return [
        _describe(path)
        for section in sections
        for path in sorted(section.iterdir())
        if path.is_dir()
    ]


def prune(days: float) -> tuple[list[Entry], list[Entry]]:
    """Returns the environments that it removed, and those that it left for being in use."""
    removed: list[Entry] = []
    busy: list[Entry] = []
    for entry in entries():
        if entry.path.parent.name == "environments" and time.time() - entry.used >= days * 86400:
            (removed if cache.remove_unused(entry.path) else busy).append(entry)
    for verdict in cache.section("checks").iterdir():
        verdict.unlink(missing_ok=True)
    return removed, busy


def _describe(path: Path) -> Entry:
    size = 0
    for folder, _, names in os.walk(path):
        for name in names:
            try:
                size += os.lstat(os.path.join(folder, name)).st_size
            except OSError:
                continue  # Removed since it was listed.
    about = _ABOUT.get(path.parent.name)
    if about is None:
        try:
            lines = (path / "flame-resolved.txt").read_text().splitlines()
        except OSError:
            lines = []
        names = [line.split()[0].partition("==")[0] for line in lines if line[:1].isalnum()]
        ready = (path / "flame-ready").exists()
        about = ", ".join(names[:8]) + ", ..." * (len(names) > 8) if ready else "half built"
    return Entry(path, size, cache.last_used(path), cache.is_in_use(path), about)
