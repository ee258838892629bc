"""Sets a job up on this machine, and says how to start Python in it."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from flame_runner.provision import cache
from flame_runner.provision.environments import prepare, script
from flame_runner.provision.job import Job
from flame_runner.provision.workspace import Workspace


class Launch:
    """An environment and a workspace, both held until `close`."""

    def __init__(self, job: Job, *, copy_project: bool = True, needs: Sequence[str] = ()) -> None:
        self._snapshot = job.snapshot if copy_project else None
        self.python, self._environment_lock = prepare(job, needs)
        built = self._environment_lock is not None
        self.prefix = str(self.python.parents[1]) if built else sys.prefix
        self._workspace = Workspace()
        self._code = self._workspace.code
        try:
            own_code = self._workspace.link_own_code()
            if self._snapshot:
                self._workspace.copy(self._snapshot)
        except BaseException:
            self.close()
            raise
        job.copies.append(self._code)

        self.working_folder = self._in_copy(Path.cwd())
        if self._snapshot and not self.working_folder.is_relative_to(self._code):
            self.working_folder = self._code
        self.import_path = [str(own_code), *self._import_path(built)]
        self.variables = os.environ | {
            "FLAME_PYTHON": str(self.python),
            "FLAME_CACHE_DIR": str(cache.cache_folder()),
            "FLAME_CODE": str(self._code if self._snapshot else job.project.root or ""),
            "FLAME_CODE_LINKS": str(self._workspace.folder / "libraries"),
            "PYTHONPATH": ":".join(filter(None, [str(own_code), os.environ.get("PYTHONPATH")])),
        }
        if built:
            self.variables["VIRTUAL_ENV"] = self.prefix
            self.variables["PATH"] = f"{self.python.parent}:{os.environ.get('PATH', os.defpath)}"

    def command(self, *arguments: str) -> list[str]:
        """Runs Python with these arguments, once flame-env.sh has set the library path."""
        shell = 'source "$0" && exec "$FLAME_PYTHON" "$@"'
        return ["bash", "--norc", "-c", shell, str(script("flame-env.sh")), *arguments]

    def hand_down(self) -> None:
        """Keeps everything marked as in use by the program that this process is about to become."""
        for lock in filter(None, (self._environment_lock, self._workspace.lock)):
            os.set_inheritable(lock.fileno(), True)

    def close(self) -> None:
        self._workspace.close()
        if self._environment_lock:
            self._environment_lock.close()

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
