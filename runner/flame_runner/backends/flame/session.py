"""The Flame session that hosts one executor after another, and the tasks that it is sent."""

import contextlib
import json
import logging
import math
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import flamepy

from flame_runner.backends.flame.application import Application
from flame_runner.backends.flame.boot import BOUND, SURPLUS, TASK_RUNS, UNBINDING, fail_task, unbind
from flame_runner.backends.flame.cache import CacheError
from flame_runner.backends.remote import Host
from flame_runner.errors import SetupError

_RETRY_SECONDS, _PATIENCE_SECONDS = 0.2, 1.5
_BINDING_FAILED, _GIVEN_UP = 1001, 1002
"""The codes of a session's events: for one failure, and for the fifth."""
_LEAST_START_SECONDS = 120.0
_LASTING_FAILURES, _LASTING_SECONDS = 10, 5.0
"""Failures to bind this many times, and for this long, are taken to be for good. Flame words a
passing one, as after a node's restart, just as it does a worker that can never start."""
_DRAINING_SECONDS, _FORCING_SECONDS = 5.0, 2.0
"""How long a closing session waits for its last task, and for each step after that."""

log = logging.getLogger("flame")


class WorkerLost(Exception):
    """The session can no longer reach the worker that it began with. The message says why."""


class Session(Host):
    """Its thread makes flamepy's blocking calls, one task at a time."""

    def __init__(self, application: Application, needs: dict[str, float]) -> None:
        super().__init__(needs)
        self.application = application
        self.is_placed = False
        """Whether Flame has given it a worker, which may still be starting."""
        self._session: Any = None
        self._task: Any = None
        """The task that has been sent and has not ended."""
        self._number = 0
        self._failed_at: dict[tuple[str, int], float] = {}
        """When each failure to bind was first seen, by its Flame session and its place there."""
        self._released = threading.Event()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="flame-session", daemon=True)
        self.thread.start()

    @property
    def id(self) -> str:
        return str(self._session.id) if self._session else ""

    @property
    def is_waiting(self) -> bool:
        return not self.is_placed and time.monotonic() >= self.due

    def open(self) -> Future[None]:
        """Waits for a worker, and gives it the job."""
        return self._submit(self._open)

    def ask(self, *request: Any) -> Future[Any]:
        """Calls a method of the Worker."""
        return self._submit(lambda: self._ask(request))

    def leave(self) -> Future[list[str]]:
        return self.ask("leave")

    def release(self) -> None:
        self._released.set()
        self._jobs.put(None)

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.put((future := Future[Any](), job))
        return future

    def _serve(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            del future, job
        self._remove()

    def _open(self) -> None:
        while (output := self._greet()) is None or (misfits := self._workers_short_of_gpus()):
            self._remove()
            self._session = self._task = None
            if output is not None:
                self._wait_for_release(misfits)
        greeting = json.loads(output)
        self.node, self.is_placed, self._number = greeting["node"], True, 1
        if tuple(greeting["python"]) != sys.version_info[:2]:
            theirs, ours = ("{}.{}".format(*v) for v in (greeting["python"], sys.version_info))
            raise SetupError(
                f"Its Flame worker runs Python {theirs} and the driver Python {ours}, but pickled "
                "code runs only on its own minor version. Use the same one for both."
            )
        key, seconds = self.application.bundle_key.encode(), self._start_seconds
        if (answer := self._run(key, seconds)).startswith(b"ArrowKeyError"):
            self.application.upload()  # The cache has dropped the job, to make room.
            answer = self._run(key, seconds)
        if answer != b"boarded":
            raise SetupError(f"Its Flame worker could not take the job: {answer.decode():.500}")

    def _workers_short_of_gpus(self) -> set[str]:
        """Flame binds an idle worker whatever its size, and on whichever node it is."""
        return {
            each.metadata.id
            for each in self.application.workers()
            if each.status.session_id == self.id
            and each.status.state == BOUND
            and each.spec.resreq.gpu < self.needs.get("gpu", 0)
        }

    def _wait_for_release(self, workers: set[str]) -> None:
        """While they are idle, Flame would bind them to the next session too."""
        deadline = time.monotonic() + _FORCING_SECONDS
        while time.monotonic() < deadline:
            if not any(each.metadata.id in workers for each in self.application.workers()):
                return
            self._pause(_RETRY_SECONDS / 4)

    @property
    def _start_seconds(self) -> float:
        return max(self.application.lease, _LEAST_START_SECONDS)

    def _greet(self) -> bytes | None:
        """Waits for room as long as the Runner will, but not for a worker that cannot start.

        Returns None if Flame gives this session no more workers, so that it takes a new one.
        """
        began = time.monotonic()
        while not self._session:
            with contextlib.suppress(flamepy.FlameError):  # The back end reports the outage.
                self._session = self.application.open_session(self.needs)
            self._check_answers(began)
            self._pause(0 if self._session else _RETRY_SECONDS)
        opened = unplaced = checked = time.monotonic()
        asked = -math.inf
        while True:
            states, now = self.application.worker_states(self.id), time.monotonic()
            self.is_placed = bool(states)
            unplaced = unplaced if states else now
            if now - unplaced > self._start_seconds:
                raise SetupError(
                    f"Flame gave the session {self.id} a worker, which did not start within "
                    f"{self._start_seconds:g} s. See the executor manager's log on that node."
                )
            if now - checked > 2 * _RETRY_SECONDS:
                checked = now
                self._check_answers(began)
                events = self._events()
                self._check_binding(events)
                if not states and any(event.code == _GIVEN_UP for event in events):
                    return None
            # A pending task draws other idle workers to the session, so it waits for ours if it
            # can. But some policies place a session only for a task, and a recent one shows other
            # drivers that this one lives.
            is_due = now - opened > _PATIENCE_SECONDS and now - asked > self.application.lease / 3
            if states:
                self.application.note_starting()
                is_due = BOUND in states and not self._task
            elif is_due and not self._task:
                is_due = self.application.take_turn(_PATIENCE_SECONDS)
            if is_due:
                asked, self._task = now, self._create(b"0\n", now + self.application.lease)
            if BOUND not in states:
                self._pause(_RETRY_SECONDS / 4)
            elif (output := self._watch()) is not None:
                return output

    def _check_answers(self, since: float) -> None:
        if time.monotonic() - since > self._start_seconds:
            self.application.check_answers(self._start_seconds)

    def _events(self) -> list[Any]:
        try:
            session = self.application.client.get_session(self.id)
        except flamepy.FlameError:
            return []
        if session.state != flamepy.SessionState.OPEN:
            raise WorkerLost("its Flame session has been closed")
        return list(session.events)

    def _check_binding(self, events: list[Any]) -> None:
        failures = [
            event.message
            for event in events
            if event.code == _BINDING_FAILED and SURPLUS not in (event.message or "")
        ]
        for number in range(len(failures)):
            self._failed_at.setdefault((self.id, number), time.monotonic())
        times = self._failed_at.values()
        if len(times) >= _LASTING_FAILURES and max(times) - min(times) >= _LASTING_SECONDS:
            version = "python{}.{}".format(*sys.version_info)
            raise SetupError(
                f"Flame could not start a worker, in {len(times)} attempts: {failures[-1]}\n"
                f"Each node needs {version}, as the driver has, with flamepy 0.6 in "
                f"$FLAME_HOME/lib/{version}/site-packages. What the worker printed is on the node, "
                "in a file named as its socket with .err added."
            )

    def _ask(self, request: tuple[Any, ...]) -> Any:
        cache, prefix = self.application.cache, f"{self.application.name}/{self.id}"
        try:
            output = self._run(cache.send(f"{prefix}/request", request), self.application.lease)
            return cache.receive(f"{prefix}/reply", output)
        except CacheError as error:
            raise WorkerLost(str(error)) from None

    def _run(self, body: bytes, seconds: float) -> bytes:
        """A worker answers within a second or so, however long its executor's call takes."""
        deadline = time.monotonic() + seconds
        self._task = self._create(b"%d\n%b" % (self._number, body), deadline)
        while (output := self._watch()) is None:
            if time.monotonic() > deadline:
                raise WorkerLost(f"Flame brought no answer for {seconds:g} s")
        self._number += 1
        return output

    def _create(self, data: bytes, deadline: float) -> Any:
        """If a failed attempt did get through, the worker sees the same number twice."""
        while True:
            try:
                return self._session.create_task(data)
            except flamepy.FlameError as error:
                if time.monotonic() > deadline or self._is_closed():
                    raise WorkerLost(error.message) from None
            self._pause(_RETRY_SECONDS)

    def _watch(self) -> bytes | None:
        """The task's output, or None if it has not ended within a few seconds."""
        self._pause(0)
        started = time.monotonic()
        with contextlib.suppress(flamepy.FlameError):  # Time is up, or the cluster is away.
            for task in self._session.watch_task(self._task.id):
                if task.is_failed():
                    self._task = None
                    raise WorkerLost(self._failure(task))
                if task.is_completed():
                    self._task = None
                    return task.output or b""
        if self._is_closed():
            raise WorkerLost("its Flame session has been closed")
        self._pause(started + _RETRY_SECONDS - time.monotonic())
        return None

    def _failure(self, task: Any) -> str:
        with contextlib.suppress(flamepy.FlameError):  # Only this call gives the events.
            task = self._session.get_task(task.id)
        reasons = [event.message for event in task.events if event.code == task.state]
        return f"{reasons[-1] if reasons else 'its Flame worker failed':.300}"

    def _is_closed(self) -> bool:
        try:
            self.application.client.open_session(self.id)
        except flamepy.FlameError as error:
            codes = flamepy.FlameErrorCode
            return bool(error.code != codes.INTERNAL or "not open" in error.message)
        return False

    def _pause(self, seconds: float) -> None:
        if self._released.wait(max(0, seconds)):
            raise WorkerLost("it was given up")

    def _remove(self) -> None:
        """What cannot be removed now goes with the application."""
        if not self._session:
            return
        with contextlib.suppress(flamepy.FlameError, CacheError):
            self._close()
            has_left = self._see_worker_off()
            self.application.cache.delete(f"{self.application.name}/{self.id}")
            if has_left:  # Flame's scheduler stumbles over a worker whose session is deleted.
                self.application.client.delete_session(self.id)

    def _see_worker_off(self) -> bool:
        """Waits for the closed session's worker to leave. False if the Runner closes first.

        An executor manager that has restarted misses the first worker that Flame tells it of, which
        would keep its room for ever. So Flame is made to repeat itself.
        """
        application, leaving = self.application, set[str]()
        due = time.monotonic() + _FORCING_SECONDS
        while True:
            workers = [
                each
                for each in application.workers()
                if each.status.session_id == self.id
                or (each.metadata.id in leaving and each.status.state == UNBINDING)
            ]
            if not workers:
                return True
            leaving = {w.metadata.id for w in workers if w.status.state in (BOUND, UNBINDING)}
            is_due = time.monotonic() > due
            if is_due:
                for worker in leaving:
                    unbind(application.client.addr, worker)
                due = time.monotonic() + _FORCING_SECONDS
            if application.closing.is_set() and (is_due or not leaving):
                return False
            time.sleep(_RETRY_SECONDS / 4)

    def _close(self) -> None:
        """Flame refuses to close a session while a task of it runs, even on a worker now dead."""
        client, began = self.application.client, time.monotonic()
        while True:
            try:
                self._session.close()
                return
            except flamepy.FlameError as error:
                if TASK_RUNS not in error.message:
                    raise
                if time.monotonic() - began > _DRAINING_SECONDS + _FORCING_SECONDS:
                    log.warning(
                        "Flame keeps the room of a worker on %s that no longer answers, since the "
                        "port after %s cannot be reached from here. To free it, keep that node's "
                        "executor manager stopped for 30 s.",
                        *(self.node or "a node", client.addr),
                    )
                    raise
            if time.monotonic() - began > _DRAINING_SECONDS:
                for worker in client.list_executors():
                    if worker.status.session_id == self.id:
                        fail_task(client.addr, worker.metadata.id, "its driver has given it up")
            time.sleep(_RETRY_SECONDS / 4)
