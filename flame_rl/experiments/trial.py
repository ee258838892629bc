"""One trial of a sweep, on an executor. Its run folder travels as a stored object.

The object always has the latest checkpoint. So the driver keeps its own folder up to date, and a
call that is tried again goes on from there.
"""

import contextlib
import dataclasses
import logging
import os
import tempfile
import time
import tomllib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import tomli_w

from flame_rl.launch.start import launch
from flame_rl.storage import checkpoints, tensorboard
from flame_rl.storage.files import CONFIG, write_atomically
from flame_rl.storage.run_folder import read_config, read_metrics
from flame_rl.storage.tracking import TRACKED_ID
from flame_rl.training.config import RunConfig
from flame_rl.training.progress import ProgressDisplay
from flame_sdk import ObjectRef, get_object, update_object

RECORD = "trial.json"
Files = dict[str, bytes]
_DRIVERS_OWN = (RECORD, TRACKED_ID, tensorboard.FOLDER, "wandb")
_STATUS_SECONDS = 1.0


class Status(NamedTuple):
    env_steps: int = 0
    progress: float = 0.0
    sent: int = 0
    """The iteration of the checkpoint that is in the object of files."""


class TrialRequest(NamedTuple):
    name: str
    config: RunConfig
    pause_at: float
    objective: str
    files: ObjectRef
    status: ObjectRef
    init: ObjectRef | None
    """The files of the run or the policy that it starts from."""
    registrations: list[Any]
    data: dict[str, ObjectRef]
    """The DataSpecs of `data` and `demos`, with their episodes read."""


class TrialResult(NamedTuple):
    score: float | None
    """The objective's last value."""
    metrics: list[str]
    warnings: list[str]
    error: str = ""
    traceback: str = ""


def run_trial(request: TrialRequest) -> TrialResult:
    gymnasium.registry.update((each.id, each) for each in request.registrations)
    with tempfile.TemporaryDirectory(prefix="flame-trial-") as scratch, _warnings() as warnings:
        folder, config, failure = Path(scratch, "run"), request.config, ["", ""]
        unpack(folder, files := get_object(request.files))
        if request.init:
            unpack(start := Path(scratch, "init"), get_object(request.init))
            start = start if (start / checkpoints.FOLDER).exists() else start / checkpoints.POLICY
            config = dataclasses.replace(config, init=None if files else start)
        data = {name: get_object(ref) for name, ref in request.data.items()}
        config = dataclasses.replace(config, settings=config.settings | data)
        relay = _Relay(request, folder)
        try:
            launch(config, folder, True, {"workers": 0}, relay, request.pause_at)
        except (Exception, SystemExit) as error:
            failure = [f"{type(error).__name__}: {error}", traceback.format_exc()]
        relay.send_files()
        rows = read_metrics(folder)
    scores = [x for row in rows if isinstance(x := row.get(request.objective), int | float)]
    told = [x.replace(str(folder), request.name) for x in warnings if not x.startswith("Stopped")]
    failure = [text.replace(str(folder), request.name) for text in failure]
    names = [*{name: None for row in rows for name in row}]
    return TrialResult(float(scores[-1]) if scores else None, names, told, *failure)


class _Relay(ProgressDisplay):
    """Shows nothing, and tells the driver instead."""

    def __init__(self, request: TrialRequest, folder: Path) -> None:
        super().__init__(quiet=True)
        self._request, self._folder = request, folder
        self._status, self._told_at = get_object(request.status), time.monotonic()

    def report(self, row: dict[str, Any], done: float) -> None:
        self._status = self._status._replace(env_steps=row["env_steps"], progress=done)
        if time.monotonic() - self._told_at >= _STATUS_SECONDS:
            self.send_files()

    def send_files(self) -> None:
        if (latest := max(checkpoints.iterations(self._folder), default=0)) > self._status.sent:
            files = pack(self._folder)
            if init := self._request.config.init:  # As the driver knows it.
                record = tomllib.loads(files[CONFIG].decode()) | {"init": os.fspath(init)}
                files[CONFIG] = tomli_w.dumps(record).encode()
            update_object(self._request.files, files)
            self._status = self._status._replace(sent=latest)
        update_object(self._request.status, self._status)
        self._told_at = time.monotonic()


def pack(folder: Path) -> Files:
    """All that a run needs to go on. Of its checkpoints, only the latest, and that comes last."""
    saved = [checkpoints.path_of(folder, number) for number in checkpoints.iterations(folder)]
    if not saved:
        return {}
    paths = [
        path
        for path in folder.rglob("*")
        if path.is_file() and path not in saved and not path.name.startswith(".")
        if path.relative_to(folder).parts[0] not in _DRIVERS_OWN
    ]
    return {str(path.relative_to(folder)): path.read_bytes() for path in (*paths, saved[-1])}


def pack_start(init: Any) -> Files:
    """What `init=` reads: a run's latest checkpoint, or a policy file."""
    source, policy = Path(init).expanduser(), checkpoints.choose(init, None)
    files = {} if source.is_file() else pack(source)
    return {k: x for k, x in files.items() if k != CONFIG} | {
        checkpoints.POLICY: policy.read_bytes()
    }


def unpack(folder: Path, files: Files) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, data)
    if CONFIG in files:
        for old in checkpoints.iterations(folder)[
            : -read_config(folder)["settings"]["keep_checkpoints"]
        ]:
            checkpoints.path_of(folder, old).unlink()


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """Holds them back, since every trial is likely to give the same."""
    held: list[str] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record.getMessage())
        return False

    logging.getLogger("flame").addFilter(hold)
    try:
        yield held
    finally:
        logging.getLogger("flame").removeFilter(hold)
