"""Sends runs' settings and metrics to MLflow or Weights & Biases.

Each tracker's client runs in a process of its own, which reads the run folder. So it can neither
stop nor slow training, and it draws from none of the run's generators. Each line on its standard
input names the next folder to follow, and an empty one ends it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from flame_rl.storage.files import write_atomically

TRACKERS = ("mlflow", "wandb")
TRACKED_ID = "tracked-id.txt"


class Trackers:
    """The driver's end."""

    def __init__(self, names: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-m", "flame_rl.storage.tracked_runs"]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._processes = [
            subprocess.Popen(
                [*command, name], 0, stdin=subprocess.PIPE, env=variables, start_new_session=True
            )
            for name in names
        ]

    def follow(self, folder: Path) -> None:
        """Once it has its config.toml. The folder before it is finished first."""
        if self._processes and not (folder / TRACKED_ID).exists():
            write_atomically(folder / TRACKED_ID, uuid.uuid4().hex.encode())
        self._send(json.dumps(str(folder)))

    def close(self) -> None:
        """Waits for what is left to be sent."""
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
