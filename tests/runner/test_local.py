"""What holds only on the local back end."""

import atexit
import errno
import functools
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from flame_runner.provision.cache import cache_folder
from flame_runner.resources import usable_cores
from flame_sdk import Runner, SetupError
from process_watch import descendants, is_gone, open_files, until
from wheelhouse import write_files


def shared_memory(pid="self"):
    return [name for name in open_files(pid) if name.startswith(("/memfd:flame", "/dev/shm"))]


@pytest.fixture
def runner():
    with Runner(workers=1) as runner:
        yield runner


@pytest.fixture
def at_start(tmp_path, monkeypatch):
    """Has executors run some code as Python starts."""

    def at_start(code):
        guarded = f"import os, sys\nif 'flame_runner.executor' in sys.orig_argv:\n    {code}"
        monkeypatch.setenv("PYTHONPATH", str(write_files("site", {"sitecustomize.py": guarded})))

    return at_start


def test_there_is_an_executor_for_each_usable_core():
    with Runner() as runner:
        assert runner.workers == usable_cores()


def test_an_idle_executor_is_not_retired_for_a_service_that_lacks_something_else():
    with Runner(workers=2, resources={"licence": 1, "cpu": 8}) as runner:
        pid = runner.service(os.getpid, resreq="cpu=1")
        before = pid().get()
        licensed = runner.service(abs, resreq="cpu=1,licence=1")
        assert runner.get([licensed(-1), licensed(-2)]) == [1, 2]
        assert pid().get() == before


def test_an_executor_is_fresh_light_and_opens_no_port(runner):
    pid, modules = runner.service(lambda: (os.getpid(), set(sys.modules)))().get()
    assert not modules & {"pytest", "numpy", "torch", "asyncio"}
    connections = psutil.Process(pid).net_connections("all")
    assert [(c.family.name, c.laddr) for c in connections] == [("AF_UNIX", "")]


def test_large_arrays_use_nameless_memory_so_the_size_of_dev_shm_is_no_limit(runner):
    def look(array):
        return array.sum(), [name.split()[0] for name in open_files()]

    total, files = runner.service(look)(np.ones(80 << 20, np.uint8)).get()
    assert total == 80 << 20
    assert "/memfd:flame" in files
    assert not any(name.startswith("/dev/shm") for name in files)


@pytest.mark.parametrize("call", ["memfd_create", "pwrite"])
def test_the_socket_carries_arrays_when_shared_memory_is_full(runner, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def double(array):
        setattr(os, call, full)
        return array * 2

    before = len(shared_memory())
    monkeypatch.setattr(os, call, full)
    future = runner.service(double)(np.arange(1_000_000))
    np.testing.assert_array_equal(future.get(), np.arange(1_000_000) * 2)
    assert len(shared_memory()) <= before


def test_more_large_results_than_descriptors_can_be_held():
    program = """if True:
        from flame_sdk import Runner
        with Runner(workers=1) as runner:
            make = runner.service(lambda n: bytes([n]) * 600_000)
            futures = [make(n) for n in range(150)]
            print(runner.service(lambda *parts: sum(part[-1] for part in parts))(*futures).get())
    """

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    output = subprocess.check_output([sys.executable, "-c", program], preexec_fn=limit)
    assert int(output) == sum(range(150))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('no licence server'); os._exit(3)", "status 3 while starting.*\n.*no licence"),
        (
            "import flame_runner.tasks; sys.version_info = (3, 99, 0)",
            rf"runs Python 3\.99 and the driver Python 3\.{sys.version_info.minor}",
        ),
    ],
)
def test_an_executor_that_cannot_serve_fails_every_call_with_the_reason(at_start, code, words):
    at_start(code)
    with Runner(workers=1) as runner:
        service = runner.service(abs)
        for _ in range(2):
            with pytest.raises(SetupError, match=words):
                service(1).get()


def test_an_executor_that_hangs_while_starting_is_reported(at_start, caplog, monkeypatch):
    monkeypatch.setattr("flame_runner.pools.REPORT_AFTER_SECONDS", 0.05)
    at_start("import time; time.sleep(600)")
    with Runner(workers=1):
        until(lambda: "Still waiting for executor 1 to start" in caplog.text)


def test_an_executor_goes_with_its_keeper_and_is_replaced(runner):
    service = runner.service(os.getpid)
    pid = service().get()
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
    until(lambda: is_gone(pid))
    assert service().get() != pid


def test_an_executor_stopped_inside_a_finalizer_still_exits_in_good_order(runner, tmp_path, capsys):
    class Slow:
        def __del__(self):
            (tmp_path / "finalizing").touch()
            until(lambda: signal.getsignal(signal.SIGTERM) == signal.SIG_IGN)

    def prepare(held):
        atexit.register((tmp_path / "exited").touch)
        held.append(Slow())

    service = runner.service(functools.partial(prepare, []))
    service().wait()
    service.close()
    until((tmp_path / "finalizing").exists)
    runner.close()
    assert (tmp_path / "exited").exists()
    assert capsys.readouterr().err == ""


def test_closing_at_once_leaves_no_process_or_workspace():
    processes, folders = descendants(), set(cache_folder().glob("work/*"))
    Runner(workers=2).close()
    assert descendants() <= processes
    assert set(cache_folder().glob("work/*")) <= folders
