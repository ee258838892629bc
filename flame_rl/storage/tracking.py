"""Sends runs' settings and metrics to MLflow or Weights & Biases.

Each tracker's client runs in a process of its own, which reads the run folder. So it can neither
stop nor slow training, and it draws from none of the run's generators. Each line on its standard
input gives a folder and its run's status, and an empty one ends it.
"""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from flame_rl.storage.files import write_atomically

TRACKERS = ("mlflow", "wandb")
TRACKED_ID, _TRACKED_FROM = TRACKED_FILES = "tracked-id.txt", "tracked-from.txt"
Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
"""The user's own values of these win."""


class Trackers:
    """The driver's end."""

    def __init__(self, names: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-m", "flame_rl.storage.tracked_runs"]
        path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        variables = _NO_TELEMETRY | dict(os.environ) | path
        self._processes = [
            subprocess.Popen(
                [*command, name], 0, stdin=subprocess.PIPE, env=variables, start_new_session=True
            )
            for name in names
        ]

    def tell(self, folder: Path, status: Status) -> None:
        """Once it has its config.toml. Its rows are followed for as long as it is running."""
        if self._processes:
            _identify(folder)
        self._send(json.dumps([str(folder), status]))

    def close(self) -> None:
        """Waits for what is left to be sent. A run that is still running counts as killed."""
        self._send("")
        for process in self._processes:
            try:
                process.communicate()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _send(self, line: str) -> None:
        for process in self._processes:
            with contextlib.suppress(OSError):  # It has ended, and said why.
                process.stdin.write(f"{line}\n".encode())  # type: ignore[union-attr]


def _identify(folder: Path) -> None:
    """A copy has another path and another inode, and gets an id of its own. A move keeps one."""
    marks = os.fsencode(folder.resolve()), b"%d" % folder.stat().st_ino
    now, path = [hashlib.sha256(mark).hexdigest()[:16] for mark in marks], folder / _TRACKED_FROM
    was = path.read_text().split() if path.exists() else []
    if not (folder / TRACKED_ID).exists() or (was and not set(was) & set(now)):
        write_atomically(folder / TRACKED_ID, uuid.uuid4().hex.encode())
    if was != now:
        write_atomically(path, " ".join(now).encode())
