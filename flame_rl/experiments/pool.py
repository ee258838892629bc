"""The driver's side of a sweep's trials: it sends them to executors, and keeps their folders."""

import contextlib
import json
import logging
import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import InputError
from flame_rl.experiments import trial as on_executor
from flame_rl.experiments.plan import SweepPlan
from flame_rl.experiments.trial import RECORD, Status, TrialRequest, TrialResult
from flame_rl.storage import checkpoints
from flame_rl.storage.data_spec import DataSpec, summary
from flame_rl.storage.files import CONFIG, holding, write_atomically
from flame_rl.storage.run_folder import METRICS, read_metrics
from flame_rl.storage.scores import OF_EPISODES
from flame_rl.storage.tensorboard import TensorBoardWriter
from flame_rl.storage.tracking import TRACKERS, Trackers
from flame_rl.training import contents
from flame_rl.training.config import RunConfig
from flame_rl.training.executors import Executors
from flame_rl.training.progress import ProgressDisplay
from flame_rl.training.protocols import Pause
from flame_sdk import (
    ExecutorLostError,
    FlameError,
    FlameErrorCode,
    ObjectFuture,
    ObjectRef,
    get_object,
)
from flame_sdk.internal import suggest

_POLL_SECONDS = 0.02
_CRASH = re.compile("SIGSEGV|SIGABRT|SIGFPE|SIGILL|exited with status")
"""Deaths that a trial's own code brings about."""

log = logging.getLogger("flame")


@dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        folder: Its run folder.
        settings: Its values of those that vary.
        score: The objective's last value, or None if it has none or has failed.
        error: Why it failed, or None.
    """

    folder: Path
    settings: dict[str, Any]
    seed: int
    score: float | None = None
    env_steps: int = 0
    error: str | None = None
    _scores: dict[str, float | None] = field(default_factory=dict, repr=False)
    """By the share of its budget at which it was paused or had finished."""
    _details: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """Likewise: the rest of that Score, and the flags of its TrialResult."""
    _task: str = field(default="", repr=False)
    _is_earned: bool = field(default=True, repr=False)
    """Whether it has a score that its settings can have touched."""


class _Call(NamedTuple):
    trial: Trial
    request: TrialRequest
    future: ObjectFuture
    lock: contextlib.ExitStack


class TrialPool(contextlib.ExitStack):
    """`budget` is the work that is planned, in whole runs."""

    def __init__(
        self,
        plan: SweepPlan,
        folder: Path,
        workers: Executors,
        display: ProgressDisplay,
        budget: float,
    ) -> None:
        super().__init__()
        self._plan, self._folder, self._workers = plan, folder, workers
        self._display, self._budget = display, budget
        self._calls: list[_Call] = []
        self._told, self._reported = set[str](), set[Path]()
        self._starts: dict[str, ObjectRef] = {}
        self._services: dict[str | None, Any] = {}
        self._status: dict[Path, Status] = {}
        self._metrics: dict[str, None] = {}
        self._checked = set[str]()
        self._shown_at = 0.0
        self.trials: list[Trial] = []
        self._trackers = Trackers([name for name in TRACKERS if plan.reports.get(name)])
        self.callback(self._trackers.close)
        self.callback(self._abandon)
        for path in folder.glob(f"**/{RECORD}"):
            record = _read_record(path.parent)
            self._status[path.parent] = Status(record["env_steps"], record["progress"])
        display.begin(*self._totals())
        self.enter_context(display)

    def add(self, name: str, settings: dict[str, Any], seed: int) -> Trial:
        folder = self._folder / name
        # In format 3, a trial had no record until it was first paused.
        may_be_ours = 0 <= seed - self._plan.first_seed <= self._plan.earlier.get("seeds", -1)
        if not (may_be_ours or (folder / RECORD).exists()):
            refuse_foreign_run(folder)
        record = _read_record(folder)
        trial = Trial(folder, settings, seed, None, record["env_steps"], record["error"])
        trial._scores, trial._details = record["scores"], record["details"]
        self.trials.append(trial)
        return trial

    def run(self, trials: Sequence[Trial], until: float, tries_again: bool) -> None:
        """Takes each to this share of its budget, and sets its `score` to that point's.

        With `tries_again`, so also those that had failed when the sweep last ran.
        """
        rung = f"{until:.4g}"
        for trial in trials:  # One that has stopped early stays as it is.
            for stopped in [k for k, x in trial._details.items() if x["has_finished"]][:1]:
                trial._scores[rung], trial._details[rung] = (
                    trial._scores[stopped],
                    trial._details[stopped],
                )
        due = (x for x in trials if rung not in x._scores and (tries_again or not x.error))
        waiting = deque(due)
        while waiting or self._calls:
            while waiting and len(self._calls) < max(1, 2 * self._workers.runner.workers):
                self._calls.append(self._submit(waiting.popleft(), until))
            for call in list(self._calls):
                has_ended = call.future.done()
                self._take_files(call)
                if has_ended:
                    self._finish(call, rung)
            self._show(len(trials), len(waiting) + len(self._calls))
            time.sleep(_POLL_SECONDS)
        for trial in trials:
            trial.score, details = trial._scores.get(rung), trial._details.get(rung, {})
            trial._task = details.get("task", "")
            trial._is_earned = trial.score is not None and details.get("has_learned", True)
            if trial.folder not in self._reported:
                self._report(trial, details.get("has_finished", until >= 1))
        if self._plan.objective.endswith("success_rate"):
            # An env that tells only of a success gives a run no rate until it has had one.
            is_told = any(trial.score is not None for trial in self.trials)
            for trial in (x for x in self.trials if is_told and x.score is None and not x.error):
                trial.score = 0.0

    def check_scored(self, trials: Sequence[Trial], may_come_later: bool = False) -> None:
        if any(trial.score is not None for trial in trials):
            return
        if all(trial.error for trial in trials):
            raise InputError(f"Every trial failed. The first: {trials[0].error}")
        objective = self._plan.objective
        known = [*self._metrics] or [*{k: 0 for x in read_metrics(trials[0].folder) for k in x}]
        if not self._plan.trials or (may_come_later and objective in known):
            return
        hint = suggest(objective, known)
        if objective in known:
            hint = "It is NaN, or too few episodes have ended. Give them more steps."
        elif objective.startswith("eval_"):
            hint = "A run evaluates only with the setting eval_every."
        raise InputError(
            f"No trial had a value of {objective!r} where the search compared them. {hint}"
        )

    def _submit(self, trial: Trial, until: float) -> _Call:
        runner, lock = self._workers.runner, contextlib.ExitStack()
        config = self._plan.config(trial.settings | {"seed": trial.seed})
        self._check_contents(config)
        data = {
            k: self._send(x, config.env)
            for k, x in config.settings.items()
            if isinstance(x, DataSpec)
        }
        config.settings = {k: x for k, x in config.settings.items() if k not in data}
        lock.enter_context(holding(trial.folder))
        if len(checkpoints.iterations(trial.folder)) > 1:  # Only the latest is sent.
            checkpoints.latest(trial.folder, set_aside=True)
        status = self._status[trial.folder] = Status(*self._status.get(trial.folder, Status())[:2])
        self._write_record(trial)  # It marks the folder as the sweep's own.
        if config.init and (init := str(config.init)) not in self._starts:
            self._starts[init] = runner.put_object(on_executor.pack_start(init))
        ids = [
            env for env in (config.env, config.eval_env) if isinstance(env, str) and ":" not in env
        ]
        name, plan = str(trial.folder.relative_to(self._folder)), self._plan
        is_scored = bool(plan.trials and not plan.earlier) and plan.objective in OF_EPISODES
        request = TrialRequest(
            *(name, config, Pause(until, is_scored), plan.objective),
            runner.put_object(on_executor.pack(trial.folder)),
            runner.put_object(status),
            self._starts.get(str(config.init)),
            [EnvSpec(env).to_register for env in ids],
            data,
            is_alone=runner.workers <= 1,
        )
        devices = config.device, config.settings.get("act_device")
        has_gpu = any(str(device).startswith("cuda") for device in devices)
        resreq = "cpu=1,gpu=1" if has_gpu and not self._workers.is_local else None
        if resreq not in self._services:
            self._services[resreq] = runner.service(on_executor.run_trial, resreq=resreq)
            self._workers.services.append(self._services[resreq])
        return _Call(
            trial, request, runner.submit(self._services[resreq], [request], label=name), lock
        )

    def _check_contents(self, config: RunConfig) -> None:
        """Refuses to go on if the code or the files that a trial starts from have changed."""
        record = config.record()
        for name in ("env", "eval_env", "init", "wrappers", "env_kwargs", "eval_env_kwargs"):
            given = config.given().get(name)
            key = f"{name}={(record | record['settings']).get(name)}"
            if not given or key in self._checked:
                continue
            self._checked.add(key)
            if name == "init":
                found = {key: contents.of_file(checkpoints.choose(given, None))}
            elif name.endswith("kwargs"):
                found = contents.files_in(given)
            else:
                found = {
                    key: contents.of_code(given) if name == "wrappers" else contents.of_env(given)
                }
            for what in filter(found.get, found):
                self._plan.check_data(self._folder, what, f"the fingerprint {found[what]}")

    def _send(self, data: DataSpec, env: Any) -> ObjectRef:
        """Once for the whole sweep, since executors may not have the driver's files."""
        data.check_env(env)
        if (key := repr(data)) not in self._starts:
            whole = data.in_memory()
            self._plan.check_data(self._folder, key, summary(whole.parts))
            self._starts[key] = self._workers.runner.put_object(whole)
        return self._starts[key]

    def _take_files(self, call: _Call) -> None:
        status, folder = get_object(call.request.status), call.trial.folder
        before, self._status[folder] = self._status[folder], status
        if status.sent > before.sent:
            on_executor.unpack(folder, get_object(call.request.files))
            self._trackers.tell(folder, "RUNNING")
            self._write_events(folder)
        taken = len(before.later_metrics) if status.sent == before.sent else 0
        if lines := status.later_metrics[taken:]:
            with (folder / METRICS).open("ab") as file:
                file.write(lines)

    def _finish(self, call: _Call, rung: str) -> None:
        trial = call.trial
        try:
            result = call.future.get()
        except ExecutorLostError as error:
            is_crash = bool(_CRASH.search(str(error)))
            result = TrialResult(error=f"ExecutorLostError: {error}", is_machine_fault=not is_crash)
        if result.is_machine_fault and self._plan.trials:
            raise FlameError(
                FlameErrorCode.INVALID_STATE,
                f"{call.request.name} met a fault of its machine, which must not decide the "
                f"search: {result.error.rstrip('.')}. Once that is put right, the same command "
                "goes on.",
            )
        trial.error, trial.env_steps = result.error or None, self._status[trial.folder].env_steps
        if not result.error:
            details = result.score._asdict() if result.score else {"value": None}
            trial._scores[rung] = details.pop("value")
            flags = {"has_learned": result.has_learned, "has_finished": result.has_finished}
            trial._details[rung] = details | flags
        self._metrics |= dict.fromkeys(result.metrics)
        self._write_record(trial, result.traceback)
        self._calls.remove(call)
        call.lock.close()
        for warning in result.warnings:
            self._warn_once(warning, warning)
        if trial.error:
            self._warn_once(
                trial.error,
                f"{call.request.name} failed, and its {RECORD} says more: {trial.error}",
            )
        self._report(trial, result.has_finished)

    def _write_record(self, trial: Trial, traceback: str = "") -> None:
        status = self._status[trial.folder]
        record = {"scores": trial._scores, "details": trial._details, "error": trial.error}
        rest = {"traceback": traceback, "env_steps": status.env_steps, "progress": status.progress}
        write_atomically(trial.folder / RECORD, json.dumps(record | rest, indent=1).encode())

    def _report(self, trial: Trial, has_finished: bool) -> None:
        """A trial that is paused, and may never go on, is shown as stopped."""
        if (trial.folder / CONFIG).exists():
            self._reported.add(trial.folder)
            ending: Any = "FINISHED" if has_finished else "KILLED"
            self._trackers.tell(trial.folder, "FAILED" if trial.error else ending)
            self._write_events(trial.folder)

    def _write_events(self, folder: Path) -> None:
        if self._plan.reports.get("tensorboard"):
            TensorBoardWriter(folder, read_metrics(folder)).close()

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._told:
            self._told.add(key)
            log.warning("%s", message)

    def _show(self, count: int, left: int) -> None:
        if time.monotonic() - self._shown_at < 0.25 and left:
            return
        self._shown_at, (steps, done) = time.monotonic(), self._totals()
        parts = [f"{count - left} of {count} runs done"]
        if failed := sum(bool(trial.error) for trial in self.trials):
            parts.append(f"{failed} failed")
        self._display.show("", steps, parts, done)

    def _totals(self) -> tuple[int, float]:
        steps, progress, *_ = zip(Status(), *self._status.values(), strict=True)
        return sum(steps), min(1.0, sum(progress) / self._budget)

    def _abandon(self) -> None:
        for call in self._calls:
            call.future.cancel()
            call.lock.close()


def _read_record(folder: Path) -> dict[str, Any]:
    """Without one, the trial goes on from its checkpoint, if it has any."""
    blank: dict[str, Any] = {
        "scores": {},
        "details": {},
        "error": None,
        "env_steps": 0,
        "progress": 0.0,
    }
    with contextlib.suppress(OSError, ValueError, TypeError):
        blank |= json.loads((folder / RECORD).read_bytes())
    return blank


def forget_scores(folder: Path, only_if_none: bool) -> bool:
    """For a new objective. The trials keep their runs, and are scored again."""
    paths = list(folder.glob(f"**/{RECORD}"))
    scores = (x for path in paths for x in _read_record(path.parent)["scores"].values())
    if only_if_none and any(score is not None for score in scores):
        return False
    for path in paths:
        write_atomically(path, b"{}")
    return True


def refuse_foreign_run(folder: Path) -> None:
    if any((folder / name).exists() for name in (CONFIG, METRICS, checkpoints.POLICY)):
        raise InputError(
            f"{folder} holds a run that this sweep did not start, where one of its trials would "
            "go. Move that run, or choose another folder."
        )
