"""Drivers to signal and kill: real processes, forked from one that has already imported torch."""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import uuid
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import psutil

_TAG = "TEST_DRIVER"
_PRELOADED = ("flame_rl.cli", "flame_rl.api", "flame_rl.algorithms.api", "small_runs")


class Driver:
    """Runs a function in the working folder. Only one Driver runs at a time."""

    def __init__(self, function, *, stdout=None):
        self._tag = uuid.uuid4().hex
        self._logs = [stdout or os.path.abspath(f".{self._tag}.out")]
        self._logs.append(os.path.abspath(f".{self._tag}.err"))
        environment = os.environ | {_TAG: self._tag}
        _server().send((os.getcwd(), environment, self._logs, cloudpickle.dumps(function)))
        self.pid, self.status = _server().recv(), None

    @property
    def stdout(self):
        return Path(self._logs[0]).read_text()

    @property
    def stderr(self):
        return Path(self._logs[1]).read_text()

    def wait(self):
        """Waits until it has ended, and all that it started has too."""
        self.status = _server().recv() if self.status is None else self.status
        wait_until(lambda: not self.descendants())
        return self

    def descendants(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get(_TAG) == self._tag]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.wait()


def drive(function, /, *args, **kwargs):
    """Calls a function in a new process, and checks that it leaves no other behind."""
    with Driver(functools.partial(function, *args, **kwargs)) as driver:
        return driver.wait()


def command(*arguments):
    """The `flame` command, as a function for a Driver."""

    def main():
        sys.argv = ["flame", *map(str, arguments)]
        importlib.import_module("flame_rl.cli").main()

    return main


def flame(*arguments):
    return drive(command(*arguments))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.run(
            [sys.executable, __file__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )
    return Connection(ours.detach())


def _serve(connection):
    """Returns only in a forked driver, with its job. It ends when the tests do."""
    if os.fork():  # So that tests which count their own children do not see it.
        os._exit(0)
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        while job := connection.recv():
            if not (pid := os.fork()):
                connection.close()
                return job
            connection.send(pid)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(folder, environment, logs, function):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_NOCTTY), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1) for descriptor in (1, 2))
    pickle.loads(function)()


if __name__ == "__main__":
    _run(*_serve(Connection(int(sys.argv[1]))))
