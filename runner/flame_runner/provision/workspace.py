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

from flame_runner.provision import cache
from flame_runner.provision.snapshot import Snapshot

OWN_PACKAGES = ("flame_runner", "flame_sdk", "flame_rl")

log = logging.getLogger("flame")


class Workspace:
    def __init__(self) -> None:
        sweep()
        self.folder = cache.section("work") / uuid.uuid4().hex[:16]
        self.code = self.folder / "code"
        self.lock = cache.use(self.folder)

    def link_own_code(self) -> Path:
        """A folder that holds this project's packages and nothing else of the driver's."""
        folder = self.folder / "flame"
        folder.mkdir(parents=True)
        for name in OWN_PACKAGES:
            if (spec := importlib.util.find_spec(name)) and spec.origin:
                (folder / name).symlink_to(Path(spec.origin).resolve().parent)
        return folder

    def copy(self, snapshot: Snapshot) -> None:
        for name in ["", *snapshot.folders]:
            (self.code / name).mkdir(parents=True, exist_ok=True)
        for name in snapshot.files:
            with contextlib.suppress(FileNotFoundError):  # Removed since it was listed.
                shutil.copy2(snapshot.root / name, self.code / name)
        (self.folder / "copied.json").write_text(json.dumps(_times(self.code)))

    def close(self) -> None:
        self.lock.close()
        cache.remove_unused(self.folder, _keep_written)


def sweep() -> None:
    """Removes the folders of programs that were killed."""
    for lock in cache.section("work").glob("*.use"):
        cache.remove_unused(lock.with_suffix(""), _keep_written)


def _keep_written(folder: Path) -> None:
    try:
        copied = json.loads((folder / "copied.json").read_text())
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
