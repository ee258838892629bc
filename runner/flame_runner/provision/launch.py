"""Sets a job up on this machine, and says how to start Python in it."""

import contextlib
import importlib.util
import logging
import os
import shutil
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from flame_runner.provision import cache
from flame_runner.provision.environments import prepare, script
from flame_runner.provision.job import Job

_OWN_PACKAGES = ("flame_runner", "flame_sdk", "flame_rl")

log = logging.getLogger("flame")


class Launch:
    """An environment, and a private copy of the project.

    The copy is made once, so an executor that is replaced hours later runs the same code as the
    first, and what tasks write can reach neither the user's files nor another run.
    """

    def __init__(self, job: Job, *, copy_project: bool = True, needs: Sequence[str] = ()) -> None:
        self._snapshot = job.snapshot if copy_project else None
        self._locks = contextlib.ExitStack()
        self._folder = cache.section("work") / uuid.uuid4().hex[:16]
        self._code = self._folder / "code"
        self._copied: dict[Path, int] = {}
        self._locks.enter_context(cache.use(self._folder))
        try:
            self.python, environment_lock = prepare(job, needs)
            if environment_lock:
                self._locks.enter_context(environment_lock)
            own_code = self._link_own_code()
            self._copy_project()
        except BaseException:
            self._copied = self._files()
            self.close()
            raise
        job.copies.append(self._code)

        self.working_folder = self._in_copy(Path.cwd())
        if self._snapshot and not self.working_folder.is_relative_to(self._code):
            self.working_folder = self._code
        self.import_path = [str(own_code), *self._import_path(built=bool(environment_lock))]
        self.variables = os.environ | {
            "FLAME_PYTHON": str(self.python),
            "FLAME_CACHE_DIR": str(cache.cache_folder()),
            "FLAME_CODE": str(self._code if self._snapshot else job.project.root or ""),
            "FLAME_CODE_LINKS": str(self._folder / "libraries"),
            "PYTHONPATH": ":".join(filter(None, [str(own_code), os.environ.get("PYTHONPATH")])),
        }
        if environment_lock:
            self.variables["VIRTUAL_ENV"] = str(self.python.parents[1])
            self.variables["PATH"] = f"{self.python.parent}:{os.environ.get('PATH', os.defpath)}"

    def command(self, *arguments: str) -> list[str]:
        """Runs Python with these arguments, once flame-env.sh has set the library path."""
        shell = 'source "$0" && exec "$FLAME_PYTHON" "$@"'
        return ["bash", "--norc", "-c", shell, str(script("flame-env.sh")), *arguments]

    def close(self) -> None:
        """Removes the copy, unless tasks wrote files into it."""
        written = [path for path, time in self._files().items() if self._copied.get(path) != time]
        if written:
            kept = cache.section("written") / self._folder.name
            for path in written:
                target = kept / path.relative_to(self._code)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
            log.warning(
                "Tasks wrote %d file(s), such as %s, into their copy of the project. They are "
                "now in %s. Use absolute paths to write elsewhere.",
                *(len(written), written[0].relative_to(self._code), kept),
            )
        self._locks.close()
        cache.remove_unused(self._folder)

    def _files(self) -> dict[Path, int]:
        walk = (found for found in os.walk(self._code) if "__pycache__" not in found[0])
        paths = [Path(folder, name) for folder, _, names in walk for name in names]
        return {path: path.lstat().st_mtime_ns for path in paths}

    def _link_own_code(self) -> Path:
        """A folder that holds this project's packages and nothing else of the driver's."""
        folder = self._folder / "flame"
        folder.mkdir(parents=True)
        for name in _OWN_PACKAGES:
            if (spec := importlib.util.find_spec(name)) and spec.origin:
                (folder / name).symlink_to(Path(spec.origin).resolve().parent)
        return folder

    def _copy_project(self) -> None:
        if not self._snapshot:
            return
        for name in ["", *self._snapshot.folders]:
            (self._code / name).mkdir(parents=True, exist_ok=True)
        for name in self._snapshot.files:
            with contextlib.suppress(FileNotFoundError):  # Removed since it was listed.
                shutil.copy2(self._snapshot.root / name, self._code / name)
        self._copied = self._files()

    def _in_copy(self, folder: Path) -> Path:
        if self._snapshot and folder.is_relative_to(self._snapshot.root):
            copy = self._code / folder.relative_to(self._snapshot.root)
            if copy.exists():
                return copy
        return folder

    def _import_path(self, built: bool) -> list[str]:
        """The driver's own, in the copy. A built environment has its own installed packages."""
        entries = [Path(entry).resolve() for entry in sys.path]
        if built:
            installed = {"site-packages", "dist-packages"}
            entries = [entry for entry in entries if installed.isdisjoint(entry.parts)]
        folders = [self._in_copy(entry) for entry in entries]
        if self._snapshot:
            folders += [path for path in (self._code, self._code / "src") if path.is_dir()]
        return [str(folder) for folder in folders]
