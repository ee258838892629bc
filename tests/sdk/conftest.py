"""The tests in this folder are what every back end must pass. They get Runners only from here.

TEST_BACKEND names the back end, as in tests/conformance.py. Its executors must see
this machine's files and process ids, and it must have 8 CPUs, 2 GPUs and 1 licence to give.
"""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import cloudpickle
import pytest

from flame_sdk import Runner
from process_watch import until


@pytest.fixture(scope="session")
def backend():
    """The arguments that put a Runner on the back end."""
    arguments = {"backend": os.environ.get("TEST_BACKEND", "local"), "address": None}
    with contextlib.ExitStack() as stack:
        if arguments["backend"] == "ray":  # Connecting once saves a second for each Runner.
            import ray

            stack.enter_context(ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False))
        yield arguments


@pytest.fixture(scope="session")
def volume(backend):
    """Scales a count down for a cluster, where each call costs ten times as much."""
    return lambda count: count if backend["backend"] == "local" else count // 5


@pytest.fixture(scope="module", autouse=True)
def send_tests_by_value(request):
    """Executors cannot import test modules."""
    modules = [request.module, sys.modules[__name__]]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in modules:
        cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(scope="module")
def runner(backend):
    """Two executors, shared by a module's tests."""
    with Runner("shared", workers=2, **backend) as runner:
        pid = runner.service(os.getpid)
        until(lambda: len(set(runner.get([runner.submit(pid, affinity=k) for k in "ab"]))) == 2)
        yield runner


@pytest.fixture
def open_runner(backend):
    """Opens Runners of the test's own, with one executor unless told otherwise."""
    with contextlib.ExitStack() as stack:

        def open_runner(name="own", *args, workers=1, **options):
            return stack.enter_context(Runner(name, *args, workers=workers, **backend, **options))

        yield open_runner


@pytest.fixture
def equipped_runner(open_runner, monkeypatch):
    """Two executors, on a back end that has one licence and two GPUs in all."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return open_runner(workers=2, resources={"licence": 1, "gpu": 2})


@pytest.fixture
def driver_variables(backend):
    """The environment of a new program whose Runners are on the back end."""
    chosen = {f"FLAME_{name.upper()}": value for name, value in backend.items() if value}
    return os.environ | chosen | {"FLAME_WORKERS": "1"}


@pytest.fixture
def start_driver(driver_variables):
    """Saves a program as project/main.py, and starts it from another folder."""
    started = []

    def start_driver(source):
        Path("project").mkdir(exist_ok=True)
        Path("project/main.py").write_text(textwrap.dedent(source))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-u", "project/main.py"]
        started.append(subprocess.Popen(command, env=driver_variables, process_group=0, **pipes))
        return started[-1]

    yield start_driver
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_driver(start_driver):
    """Runs a program that must succeed, and returns what it printed."""

    def run_driver(source):
        process = start_driver(source)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output

    return run_driver


class Gate:
    """Holds calls until the test opens it, and records which processes came."""

    def __init__(self, folder):
        self.folder = folder

    def arrive(self):
        """Returns how many arrivals there have been, with this one."""
        with (self.folder / "arrivals").open("a") as file:
            file.write(f"{os.getpid()}\n")
        return len(self.arrivals())

    def hold(self, value=None):
        self.arrive()
        while not (self.folder / "open").exists():
            time.sleep(0.005)
        return value

    def arrivals(self):
        path = self.folder / "arrivals"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def open(self):
        (self.folder / "open").touch()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
