"""A Runner's application on Flame: how it is registered and removed, even after a killed driver."""

import contextlib
import itertools
import logging
import math
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import flamepy

from flame_runner.backends.flame import connection
from flame_runner.backends.flame.cache import CacheError
from flame_runner.errors import SetupError
from flame_runner.resources import Amounts

LEASE_SECONDS = 60
"""How long a worker is kept without word from its driver, unless FLAME_LEASE_SECONDS is set."""
_LABEL = "flame-rl"
_NAME = re.compile(_LABEL + "-[0-9a-f]{16}")
_TOKEN_MEMORY = 1 << 26
"""Flame never places a session that asks for nothing."""
_FRESH_SECONDS, _PLACING_SECONDS = 0.05, 3.0
_RUN_BOOT = "import os; exec(os.environ.pop('FLAME_RL_BOOT'))"
# Flame 0.6 never takes back the room of a worker that has died, or that never opens its socket.
# So the first is started again, and the second leaves a file there, which fails the binding.
# When a binding fails before it connects, Flame deletes the working folder but leaves this running,
# and uses the socket's name again. A file left there then would fail the next binding too.
_KEEP_ALIVE = """
export FLAME_RL_MANAGER=$PPID
while true; do
    "$@"
    kill -0 $PPID && env pwd -P >/dev/null || exit
    if [ ! -S "$FLAME_INSTANCE_ENDPOINT" ]; then
        cat ./*.err >"$FLAME_INSTANCE_ENDPOINT.err"
        exec touch "$FLAME_INSTANCE_ENDPOINT"
    fi
    sleep 0.2
done
"""

log = logging.getLogger("flame")


class Application:
    """The job on one cluster. Its name is new each time, since Flame keeps what it has by name."""

    def __init__(self, bundle: dict[str, Any], address: str | None) -> None:
        self.lease = _lease_seconds()
        self.name = f"{_LABEL}-{bundle['id']}"
        self.bundle_key, self._bundle = f"{self.name}/job/bundle", pickle.dumps(bundle)
        self.client, self.cache, self._template = connection.connect(address, self.lease)
        self.closing = threading.Event()
        """Set once the Runner closes, when `close` is about to remove whatever sessions remain."""
        self._numbers = itertools.count(1)
        self._opening, self._opened = threading.Lock(), list[tuple[float, str, list[int]]]()
        self._placing, self._placed_at = threading.Lock(), -math.inf
        self._registering = threading.Lock()
        self._listing, self._listed = threading.Lock(), (time.monotonic(), list[Any]())

    def register(self) -> None:
        """Does nothing if Flame has it. A cluster that has restarted may have forgotten it."""
        with self._registering:
            if not self.client.get_application(self.name):
                self.client.register_application(self.name, self._attributes())
                self.upload()

    def upload(self) -> None:
        self.cache.put(self.bundle_key, self._bundle)

    def open_session(self, needs: Amounts) -> Any:
        """None while one of another size is being placed: Flame would mix their workers up.

        It reserves only whole CPUs and GPUs.
        """
        size = cpu, memory, gpu = [math.ceil(needs.get(k, 0)) for k in ("cpu", "memory", "gpu")]
        resreq = flamepy.ResourceRequirement(cpu, memory or (0 if cpu else _TOKEN_MEMORY), gpu)
        self.register()
        with self._opening:
            now = time.monotonic()
            self._opened = [x for x in self._opened if now < x[0] and not self.worker_states(x[1])]
            if any(other != size for _, _, other in self._opened):
                return None
            name = f"{self.name}-{next(self._numbers)}"
            self._opened.append((now + _PLACING_SECONDS, name, size))
        return self.client.create_session(
            flamepy.SessionAttributes(
                self.name, name, min_instances=1, max_instances=1, resreq=resreq
            )
        )

    def workers(self) -> list[Any]:
        """All that the cluster has. Sessions share one recent listing."""
        with self._listing:
            if time.monotonic() - self._listed[0] > _FRESH_SECONDS:
                with contextlib.suppress(flamepy.FlameError):  # The back end reports the outage.
                    self._listed = time.monotonic(), self.client.list_executors()
        return self._listed[1]

    def worker_states(self, session: str) -> list[int]:
        """Of the workers that Flame has given a session."""
        return [each.status.state for each in self.workers() if each.status.session_id == session]

    def check_answers(self, seconds: float) -> None:
        self.workers()
        if time.monotonic() - self._listed[0] > seconds:
            raise SetupError(
                f"Flame at {self.client.addr} has not answered for {seconds:g} s. Look at its "
                "session manager, and at the network."
            )

    def note_starting(self) -> None:
        """One of its sessions has a worker that has yet to answer."""
        self._placed_at = time.monotonic()

    def take_turn(self, seconds: float) -> bool:
        """Whether a session with no worker may be given a task: if none has been for `seconds`.

        While one waits for its worker to start, its task draws each new worker of the others.
        Flame then makes them another, and so on until the nodes are full.
        """
        with self._placing:
            if is_free := time.monotonic() - self._placed_at > seconds:
                self.note_starting()
            return is_free

    def remove_expired(self) -> None:
        """Removes the applications of drivers that have died. Every time here is the cluster's."""
        sessions = self.client.list_sessions()
        applications = {each.name: each for each in self.client.list_applications()}
        self._delete_orphans(sessions, applications.keys())
        sessions = self.open_sessions()
        placed = {executor.status.session_id for executor in self.client.list_executors()}
        now = applications.pop(self.name).creation_time

        def is_live(application: Any) -> bool:
            own = [session for session in sessions if session.application == application.name]
            if any(session.id in placed for session in own):
                return True
            tasks = (task for session in own if session.pending for task in session.list_tasks())
            latest = max(each.creation_time for each in [application, *own, *tasks])
            return bool((now - latest).total_seconds() < application.delay_release)

        for name, application in applications.items():
            with contextlib.suppress(flamepy.FlameError):  # Another driver may be at it too.
                if _LABEL in application.labels and not is_live(application):
                    self._remove(name)
                    log.warning("Removed %s from the Flame cluster: its driver has gone.", name)

    def open_sessions(self) -> list[Any]:
        return [s for s in self.client.list_sessions() if s.state == flamepy.SessionState.OPEN]

    def close(self) -> None:
        try:
            if self.client.get_application(self.name):
                self._remove(self.name)
        except (flamepy.FlameError, CacheError) as error:
            log.warning(
                "%s stays on the Flame cluster, for a later run or `flame doctor --backend flame` "
                "to remove: %s",
                *(self.name, getattr(error, "message", error)),
            )
        finally:
            self.client.close()
            self.cache.close()

    def _remove(self, name: str) -> None:
        """The application goes last, since its name is how the rest is found."""
        self.cache.delete(f"{name}/*")
        for session in self.client.list_sessions():
            if session.application == name:
                if session.state == flamepy.SessionState.OPEN:
                    session.close()
                # Unregistering would only hide it, until the session manager restarts.
                self.client.delete_session(session.id)
        self.client.unregister_application(name)

    def _delete_orphans(self, sessions: list[Any], applications: Collection[str]) -> None:
        """A session outlives an application that was unregistered by hand, or by an old release."""
        for session in sessions:
            if _NAME.fullmatch(session.application) and session.application not in applications:
                with contextlib.suppress(flamepy.FlameError):
                    self.client.delete_session(session.id)

    def _attributes(self) -> Any:
        """With no package to install, Flame only puts flamepy on the worker's path."""
        template = self._template
        python = [template.command, *template.arguments[:-2], "-c", _RUN_BOOT]
        variables = {
            "FLAME_PYTHON_VERSION": "{}.{}".format(*sys.version_info),
            "FLAME_RL_BOOT": Path(__file__).with_name("boot.py").read_text(encoding="utf-8"),
            "FLAME_RL_LEASE": str(self.lease),
        }
        return flamepy.ApplicationAttributes(
            image=template.image,
            description="The executors of one flame-rl Runner",
            labels=[*template.labels, _LABEL],
            command="bash",
            arguments=["--norc", "-c", _KEEP_ALIVE, "flame-rl-worker", *python],
            environments=template.environments | variables,
            delay_release=self.lease,
            installer=template.installer,
        )


def _lease_seconds() -> int:
    text = os.environ.get("FLAME_LEASE_SECONDS") or str(LEASE_SECONDS)
    if not text.strip().isdecimal() or not 5 <= int(text) <= 86400:
        raise SetupError(
            f"FLAME_LEASE_SECONDS must be a whole number from 5 to 86400, not {text!r}."
        )
    return int(text)
