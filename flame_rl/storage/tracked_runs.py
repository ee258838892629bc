"""A tracker's process, which mirrors run folders in MLflow or in Weights & Biases.

The trackers' own environment variables say where to.
"""

import abc
import contextlib
import io
import json
import logging
import os
import queue
import re
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from flame_rl.spaces.infos import flattened
from flame_rl.storage.run_folder import METRICS, parse_metrics, read_config
from flame_rl.storage.tracking import TRACKED_ID, Status

_PROJECT = "flame-rl"
_MOST_PARAMS, _MOST_METRICS, _LONGEST_PARAM = 100, 1000, 500
"""In one of MLflow's requests."""
_POLL_SECONDS, _RETRY_SECONDS, _LAST_SECONDS = 2.0, 30.0, 30.0
"""The last is for each folder that is left once the driver has ended."""

log = logging.getLogger("flame")


class TrackedRun(abc.ABC):
    """Rows go out against env steps. Those that a resume makes again are not sent twice."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._offset, self._inode = folder, 0, 0
        config = read_config(folder)
        settings = {k: v for k, v in (config | config["settings"]).items() if k != "settings"}
        name = f"{folder.parent.name}/{folder.name}"
        self._next_step = self._open((folder / TRACKED_ID).read_text().strip(), name, settings)

    def catch_up(self) -> None:
        with (self._folder / METRICS).open("rb") as file:
            if self._inode != (inode := os.fstat(file.fileno()).st_ino):  # It has been rewritten.
                self._offset, self._inode = 0, inode
            file.seek(self._offset)
            whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
        rows = (row for row in parse_metrics(whole_lines) if row["env_steps"] >= self._next_step)
        self._send([{k: v for k, v in row.items() if isinstance(v, int | float)} for row in rows])
        self._offset += len(whole_lines)

    @abc.abstractmethod
    def finish(self, status: Status) -> None: ...

    @abc.abstractmethod
    def _open(self, own_id: str, name: str, settings: dict[str, Any]) -> int:
        """Starts or resumes it, and returns the least step that it lacks."""

    @abc.abstractmethod
    def _send(self, rows: list[dict[str, Any]]) -> None: ...


class MLflowRun(TrackedRun):
    """The server picks a run's id, so ours is a tag."""

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self._id, status)

    def _open(self, own_id: str, name: str, settings: dict[str, Any]) -> int:
        import mlflow
        from mlflow.entities import Param

        client = self._client = mlflow.MlflowClient()
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            known = client.get_experiment_by_name(title)
            experiment = known.experiment_id if known else client.create_experiment(title)
        found = client.search_runs([experiment], f"tags.flame_id = '{own_id}'")
        run = found[0] if found else client.create_run(experiment, None, {"flame_id": own_id}, name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        pairs = (pair for key in settings for pair in flattened(settings[key], key))
        params = {_allowed(key): str(value)[:_LONGEST_PARAM] for key, value in pairs}
        new = [Param(key, value) for key, value in params.items() if key not in run.data.params]
        for start in range(0, len(new), _MOST_PARAMS):
            client.log_batch(self._id, params=new[start : start + _MOST_PARAMS])
        for key, value in params.items():
            if run.data.params.get(key, value) != value:  # A param cannot be changed.
                client.set_tag(self._id, f"resumed_with/{key}", value)
        return int(run.data.metrics.get("env_steps", -1)) + 1

    def _send(self, rows: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        # A row's env_steps goes last, as it shows how far the tracked run has come.
        metrics = [
            Metric(_allowed(key), float(row[key]), now, row["env_steps"])
            for row in rows
            for key in sorted(row, key=lambda key: key == "env_steps")
        ]
        for start in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(self._id, part := metrics[start : start + _MOST_METRICS])
            self._next_step = part[-1].step + (part[-1].key == "env_steps")


class WandbRun(TrackedRun):
    def finish(self, status: Status) -> None:
        self._run.finish({"FINISHED": 0, "FAILED": 1, "KILLED": 255}[status])

    def _open(self, own_id: str, name: str, settings: dict[str, Any]) -> int:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=own_id,
            name=os.environ.get("WANDB_NAME", name),
            resume="allow",
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR", self._folder),
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(settings, allow_val_change=True)
        return int(self._run.step)

    def _send(self, rows: list[dict[str, Any]]) -> None:
        for row in (row for row in rows if row["env_steps"] >= self._next_step):
            self._run.log(row, step=row["env_steps"], commit=True)
            self._next_step = row["env_steps"] + 1


TRACKED_RUNS = {"mlflow": MLflowRun, "wandb": WandbRun}


def _allowed(key: str) -> str:
    """As MLflow's names may be: of some characters, and no path that leads elsewhere."""
    return re.sub(r"[^\w. /-]|^[/.]|/$|(?<=/)[/.]", "_", key)[:240] or "_"


class _Follower:
    """The tracker's process."""

    def __init__(self, name: str) -> None:
        self._name, self._has_failed = name, False
        self._news: queue.SimpleQueue[tuple[Path, Status] | None] = queue.SimpleQueue()
        self._tracked: dict[Path, TrackedRun] = {}
        self._due: dict[Path, float] = {}
        """When each folder that is running is next to be read."""
        self._alive_at = time.monotonic()

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            with contextlib.suppress(queue.Empty):
                if not (news := self._news.get(timeout=0.05)):
                    break
                if news[1] == "RUNNING":
                    self._due.setdefault(news[0], 0.0)
                else:
                    self._update(*news)
                continue
            for folder in [folder for folder, due in self._due.items() if due <= time.monotonic()]:
                self._update(folder, "RUNNING")
        for folder in list(self._due):
            self._update(folder, "KILLED")

    def _update(self, folder: Path, status: Status) -> None:
        try:
            if folder not in self._tracked:
                self._tracked[folder] = TRACKED_RUNS[self._name](folder)
            self._tracked[folder].catch_up()
            if status != "RUNNING":
                self._tracked[folder].finish(status)
            self._due[folder] = time.monotonic() + _POLL_SECONDS
        except Exception as error:
            self._warn(f"failed: {' '.join(str(error).split()):.300}")
            self._due[folder] = time.monotonic() + _RETRY_SECONDS
        if status != "RUNNING":
            self._tracked.pop(folder, None)
            del self._due[folder]
            self._alive_at = time.monotonic()

    def _listen(self) -> None:
        for line in iter(lambda: io.FileIO(0, closefd=False).readline().strip(), b""):
            folder, status = json.loads(line)
            self._news.put((Path(folder), status))
        self._news.put(None)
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
