"""One Runner's private folder in the cache, which holds its copy of the project.

The copy is made once, so an executor that is replaced hours later runs the same code as the first,
and what tasks write can reach neither the user's files nor another run.
"""

import contextlib
import importlib.util
import json
import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from flame_runner.provision import cache

if TYPE_CHECKING:
    from flame_runner.provision.snapshot import Snapshot

OWN_PACKAGES = ("flame_runner", "flame_sdk", "flame_rl")
COPIED = "copied.json"

log = logging.getLogger("flame")


class Workspace:
    """A new folder in the cache, held until `close`."""

    def __init__(self) -> None:
        sweep()
        self.folder = cache.section("work") / uuid.uuid4().hex[:16]
        self.code = self.folder / "code"
        self.lock = cache.use(self.folder)

    def link_own_code(self) -> None:
        """Makes a folder that holds this project's packages and nothing else of the driver's."""
        (self.folder / "flame").mkdir(parents=True)
        for name, package in own_packages().items():
            (self.folder / "flame" / name).symlink_to(package)

    def copy(self, snapshot: "Snapshot") -> None:
        for name in ["", *snapshot.folders]:
            (self.code / name).mkdir(parents=True, exist_ok=True)
        for name in snapshot.files:
            with contextlib.suppress(FileNotFoundError):  # Removed since it was listed.
                shutil.copy2(snapshot.root / name, self.code / name)
        mark_copied(self.folder)

    def close(self) -> None:
        self.lock.close()
        remove(self.folder)


def own_packages() -> dict[str, Path]:
    specs = filter(None, map(importlib.util.find_spec, OWN_PACKAGES))
    return {spec.name: Path(spec.origin).resolve().parent for spec in specs if spec.origin}


def mark_copied(folder: Path) -> None:
    (folder / COPIED).write_text(json.dumps(_times(folder / "code")))


def remove(folder: Path) -> None:
    """Unless it is in use."""
    cache.remove_unused(folder, _keep_written)


def sweep() -> None:
    """Removes the folders of programs that were killed."""
    for lock in cache.section("work").glob("*.use"):
        remove(lock.with_suffix(""))


def _keep_written(folder: Path) -> None:
    try:
        copied = json.loads((folder / COPIED).read_text())
    except (OSError, ValueError):
        return  # No task ever ran here.
    written = [name for name, time in _times(folder / "code").items() if copied.get(name) != time]
    kept = cache.section("written") / folder.name
    for name in written:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "code" / name).replace(kept / name)
    if written:
        log.warning(
            "Tasks wrote %d file(s), such as %s, into their copy of the project. They are now in "
            "%s. Use absolute paths to write elsewhere.",
            *(len(written), written[0], kept),
        )


def _times(code: Path) -> dict[str, int]:
    walk = (found for found in os.walk(code) if os.path.basename(found[0]) != "__pycache__")
    paths = [Path(folder, name) for folder, _, names in walk for name in names]
    return {str(path.relative_to(code)): path.lstat().st_mtime_ns for path in paths}
