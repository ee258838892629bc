"""Sets a job up on the driver's own machine."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from flame_runner.provision import environments
from flame_runner.provision.job import Job
from flame_runner.provision.site import Layout, Site
from flame_runner.provision.snapshot import Snapshot
from flame_runner.provision.workspace import Workspace
from flame_runner.store import DRIVER_STORE


class Launch:
    """An environment and a workspace, both held until `close`."""

    def __init__(self, job: Job, *, copy_project: bool = True, needs: Sequence[str] = ()) -> None:
        snapshot = job.snapshot if copy_project else None
        python, self._environment_lock = Path(sys.executable), None
        if built := not environments.is_met(job):
            python, self._environment_lock = environments.build(job, needs)
        self._workspace = workspace = Workspace()
        try:
            workspace.link_own_code()
            if snapshot:
                workspace.copy(snapshot)
        except BaseException:
            self.close()
            raise
        project = workspace.code if snapshot else job.project.root
        self.site = Site(python, built, workspace.folder, layout_of(snapshot), project)

    def hand_down(self) -> None:
        """Keeps everything marked as in use by the program that this process is about to become."""
        for lock in filter(None, (self._environment_lock, self._workspace.lock)):
            os.set_inheritable(lock.fileno(), True)

    def close(self) -> None:
        self._workspace.close()
        if self._environment_lock:
            self._environment_lock.close()


def layout_of(snapshot: Snapshot | None) -> Layout:
    """This process's working folder and import path, moved into the copy of the project."""
    folders = [Path.cwd(), *(Path(entry).resolve() for entry in sys.path)]
    if not snapshot:
        return Layout(str(folders[0]), list(map(str, folders[1:])), DRIVER_STORE.endpoint)
    copied = {snapshot.root / name: name for name in (".", *snapshot.folders)}
    import_path = [copied.get(folder, str(folder)) for folder in folders[1:]]
    import_path += [name for name in (".", "src") if name in copied.values()]
    return Layout(copied.get(folders[0], "."), import_path, DRIVER_STORE.endpoint)
