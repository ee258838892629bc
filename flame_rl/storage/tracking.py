"""Sends runs' settings and metrics to MLflow or Weights & Biases.

Each tracker's client runs in a process of its own, which reads the run folder. So it can neither
stop nor slow training, and it draws from none of the run's generators. Each line on its standard
input names the next folder to follow, and an empty one ends it.
"""

import contextlib
import io
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from flame_rl.storage.files import write_atomically

TRACKERS = ("mlflow", "wandb")
TRACKED_ID = "tracked-id.txt"
_POLL_SECONDS, _RETRY_SECONDS, _LAST_SECONDS = 2.0, 30.0, 30.0
"""The last is for each folder that is left once the driver has ended."""

log = logging.getLogger("flame")


class Trackers:
    """The driver's end."""

    def __init__(self, names: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-m", __name__]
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


class _Follower:
    """The tracker's process."""

    def __init__(self, name: str) -> None:
        self._name, self._has_failed = name, False
        self._folders: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
        self._alive_at = time.monotonic()

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while folder := self._folders.get():
            self._follow(folder)
            self._alive_at = time.monotonic()

    def _follow(self, folder: Path) -> None:
        from flame_rl.storage.tracked_runs import TRACKED_RUNS

        tracked, due = None, 0.0
        while True:
            is_last = not self._folders.empty()
            if is_last or time.monotonic() >= due:
                try:
                    tracked = tracked or TRACKED_RUNS[self._name](folder)
                    tracked.catch_up()
                    if is_last:
                        tracked.finish()
                    due = time.monotonic() + _POLL_SECONDS
                except Exception as error:
                    self._warn(f"failed: {' '.join(str(error).split()):.300}")
                    due = time.monotonic() + _RETRY_SECONDS
            if is_last:
                return
            time.sleep(0.05)

    def _listen(self) -> None:
        for line in iter(lambda: io.FileIO(0, closefd=False).readline().strip(), b""):
            self._folders.put(Path(json.loads(line)))
        self._folders.put(None)
        self._alive_at = time.monotonic()
        while time.monotonic() - self._alive_at < _LAST_SECONDS:
            time.sleep(0.5)
        self._warn(f"has not finished within {_LAST_SECONDS:g} s")
        os.killpg(0, signal.SIGKILL)

    def _warn(self, what: str) -> None:
        if not self._has_failed:
            log.warning(
                "The tracker %s %s. Training does not depend on it. metrics.jsonl has every row, "
                "and `flame resume` sends those that are missing.",
                *(self._name, what.rstrip(".")),
            )
        self._has_failed = True


if __name__ == "__main__":
    os.dup2(2, 1)  # The driver's own output may be JSON.
    _Follower(sys.argv[1]).run()
