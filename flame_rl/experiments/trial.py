"""One trial of a sweep, on an executor. Its run folder travels as a stored object.

The object always has the latest checkpoint. So the driver keeps its own folder up to date, and a
call that is tried again goes on from there.
"""

import contextlib
import dataclasses
import errno
import gc
import logging
import os
import tempfile
import time
import tomllib
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import tomli_w

from flame_rl.envs.indices import BESIDE_OTHER_RUNS
from flame_rl.errors import is_out_of_memory
from flame_rl.launch.start import launch
from flame_rl.storage import checkpoints, tensorboard
from flame_rl.storage.files import CONFIG, write_atomically
from flame_rl.storage.run_folder import METRICS, read_config
from flame_rl.storage.scores import Score, last_score
from flame_rl.storage.tracking import TRACKED_FILES
from flame_rl.training.config import RunConfig
from flame_rl.training.progress import ProgressDisplay
from flame_rl.training.protocols import Pause
from flame_sdk import ObjectRef, get_object, update_object

RECORD = "trial.json"
Files = dict[str, bytes]
_DRIVERS_OWN = (RECORD, *TRACKED_FILES, tensorboard.FOLDER, "wandb")
_STATUS_SECONDS = 1.0
_OF_THE_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EIO)


class Status(NamedTuple):
    env_steps: int = 0
    progress: float = 0.0
    sent: int = 0
    """How many times the object of files has been replaced."""
    later_metrics: bytes = b""
    """The lines of `metrics.jsonl` that follow those in that object."""


class TrialRequest(NamedTuple):
    name: str
    config: RunConfig
    pause: Pause
    objective: str
    files: ObjectRef
    status: ObjectRef
    init: ObjectRef | None
    """The files of the run or the policy that it starts from."""
    registrations: list[Any]
    data: dict[str, ObjectRef]
    """The DataSpecs of `data` and `demos`, with their episodes read."""
    is_alone: bool
    """Whether no other trial runs at the same time."""


class TrialResult(NamedTuple):
    score: Score | None = None
    """Of the objective, where the run now stands."""
    has_learned: bool = False
    """Whether an update has come before its last row of metrics."""
    has_finished: bool = False
    metrics: Sequence[str] = ()
    warnings: Sequence[str] = ()
    error: str = ""
    traceback: str = ""
    is_machine_fault: bool = False


def run_trial(request: TrialRequest) -> TrialResult:
    gymnasium.registry.update((each.id, each) for each in request.registrations)
    with _scratch() as scratch, _warnings() as warnings, contextlib.ExitStack() as undo:
        if not request.is_alone:
            os.environ[BESIDE_OTHER_RUNS] = "1"
            undo.callback(os.environ.pop, BESIDE_OTHER_RUNS)
        folder = Path(scratch, "run")
        result = _train(request, folder)
        gc.collect()  # A run's parts refer to each other, and may hold a whole replay buffer.

    def renamed(text: str) -> str:
        return text.replace(str(folder), request.name)

    told = [renamed(text) for text in warnings if not text.startswith("Stopped")]
    return result._replace(
        warnings=told, error=renamed(result.error), traceback=renamed(result.traceback)
    )


def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Within the folder that an executor's supervisor removes, should the executor be killed."""
    if parent := os.environ.get("FLAME_SCRATCH"):
        os.makedirs(parent, 0o700, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="flame-trial-", dir=parent)


def _train(request: TrialRequest, folder: Path) -> TrialResult:
    config, relay = request.config, _Relay(request, folder)
    unpack(folder, get_object(request.files))
    if request.init:
        unpack(start := folder.with_name("init"), get_object(request.init))
        start = start if (start / checkpoints.FOLDER).exists() else start / checkpoints.POLICY
        config = dataclasses.replace(config, init=None if folder.exists() else start)
    data = {name: get_object(ref) for name, ref in request.data.items()}
    config = dataclasses.replace(config, settings=config.settings | data)
    try:
        run = launch(config, folder, True, {"workers": 0}, relay, request.pause)
    except (Exception, SystemExit) as error:
        relay.send_files()
        failure = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        return TrialResult(**failure, is_machine_fault=_is_machine_fault(error))  # type: ignore[arg-type]
    relay.send_files()
    rows, score = run.metrics, last_score(run.metrics, request.objective)
    if (played := run._played) and request.objective in played:
        weights, value = rows[-1]["iteration"], played[request.objective]
        score = Score(value, weights, weights, played.get("task_id", ""), played["episodes"])
    return TrialResult(
        score,
        has_learned=any(row.get("replayed_steps", True) for row in rows[:-1]),
        has_finished=bool(run._state.stopped_under) or request.pause.at >= 1,
        metrics=[*{name: None for row in rows for name in row}],
    )


def _is_machine_fault(error: BaseException | None) -> bool:
    seen = set()  # An executor's own error and the TaskError that carried it lead to each other.
    while error and id(error) not in seen:
        seen.add(id(error))
        if is_out_of_memory(error) or getattr(error, "errno", None) in _OF_THE_MACHINE:
            return True
        error = error.__cause__ or error.__context__
    return False


class _Relay(ProgressDisplay):
    """Shows nothing, and tells the driver instead."""

    def __init__(self, request: TrialRequest, folder: Path) -> None:
        super().__init__(quiet=True)
        self._request, self._folder = request, folder
        self._status, self._told_at = get_object(request.status), time.monotonic()
        self._sent_checkpoint, self._sent_metrics = -1, 0

    def report(self, row: dict[str, Any], done: float) -> None:
        self._status = self._status._replace(env_steps=row["env_steps"], progress=done)
        if time.monotonic() - self._told_at < _STATUS_SECONDS:
            return
        if checkpoints.iterations(self._folder)[-1] > self._sent_checkpoint:
            self.send_files()
            return
        with (self._folder / METRICS).open("rb") as file:
            file.seek(self._sent_metrics)
            self._tell(later_metrics=file.read())

    def send_files(self) -> None:
        if not (files := pack(self._folder)):
            return
        if init := self._request.config.init:  # As the driver knows it.
            record = tomllib.loads(files[CONFIG].decode()) | {"init": os.fspath(init)}
            files[CONFIG] = tomli_w.dumps(record).encode()
        update_object(self._request.files, files)
        self._sent_checkpoint = checkpoints.iterations(self._folder)[-1]
        self._sent_metrics = len(files[METRICS])
        self._tell(sent=self._status.sent + 1, later_metrics=b"")

    def _tell(self, **changes: Any) -> None:
        self._status, self._told_at = self._status._replace(**changes), time.monotonic()
        update_object(self._request.status, self._status)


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
