import ctypes
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

from flame_runner import blobs, objects
from flame_runner.channel import Message
from flame_sdk import CallTimeoutError, ExecutorLostError, FlameError, FlameErrorCode, TaskError
from process_watch import descendants, is_gone, open_files, until


def refuse():
    raise RuntimeError("no way back")


class NeverLoads:
    def __reduce__(self):
        return refuse, ()


class PickyError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class MuteError(Exception):
    def __str__(self):
        raise RuntimeError


def test_an_exception_keeps_its_type_file_and_source_line_and_is_not_retried(runner, gate):
    def look_up(key):
        gate.arrive()
        return {"present": 1}[key]

    with pytest.raises(TaskError, match="look_up raised KeyError: 'absent'") as caught:
        runner.service(look_up)("absent").get()
    error = caught.value
    assert (error.remote_type, error.__cause__.args) == ("KeyError", ("absent",))
    assert f'File "{__file__}", line {look_up.__code__.co_firstlineno + 2}' in str(error)
    assert 'return {"present": 1}[key]' in error.remote_traceback
    assert "flame_runner" not in error.remote_traceback
    assert len(gate.arrivals()) == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt, "KeyboardInterrupt"),
        (lambda: PickyError(1, 2), "PickyError: 1 and 2"),
        (MuteError, "MuteError"),
        (lambda: ValueError(threading.Lock()), "ValueError: <unlocked"),
        (lambda: ExceptionGroup("both", [OSError("inner")]), "OSError: inner"),
    ],
)
def test_an_awkward_exception_fails_its_call_and_spares_the_executor(runner, make, words):
    def fail():
        raise make()

    pid = runner.submit(runner.service(os.getpid), affinity="same")
    with pytest.raises(TaskError, match=words):
        runner.submit(runner.service(fail), affinity="same").get()
    assert runner.submit(runner.service(os.getpid), affinity="same").get() == pid.get()


def test_what_cannot_be_pickled_is_refused_at_once_by_its_path(runner):
    cfg = types.SimpleNamespace(lr=1, logger=types.SimpleNamespace(lock=threading.Lock()))
    with pytest.raises(FlameError, match=r"cfg\.logger\.lock") as caught:
        runner.service(lambda: cfg.lr)
    assert caught.value.code == FlameErrorCode.INVALID_ARGUMENT
    with pytest.raises(FlameError, match=r"argument options\['cfg'\]\.logger\.lock"):
        runner.service(print)(1, options={"cfg": cfg})


@pytest.mark.parametrize(
    ("function", "argument", "words"),
    [
        (lambda _: [threading.Lock()], 0, r"could not return its result.*the result\[0\]"),
        (lambda _: NeverLoads(), 0, "cannot be unpickled here.*no way back"),
        (id, NeverLoads(), "could not unpickle its arguments.*no way back"),
        (lambda _, held=NeverLoads(): 0, 0, "could not be unpickled.*no way back"),  # noqa: B008
    ],
)
def test_a_pickling_fault_fails_that_one_call_with_its_cause(runner, function, argument, words):
    failing, healthy = runner.service(function)(argument), runner.service(abs)(-1)
    with pytest.raises(FlameError, match=words):
        failing.get()
    assert healthy.get() == 1


def test_a_class_that_cannot_be_built_says_so(runner):
    class Needy:
        def __init__(self, size): ...
        def work(self): ...

    with pytest.raises(TaskError, match=r"could not be built.*'size'"):
        runner.service(Needy).work().get()


def test_a_call_whose_executor_dies_once_is_tried_again_with_its_inputs(runner, gate, caplog):
    def flaky(first, second):
        if gate.arrive() == 1:
            os._exit(9)
        return first.sum() + second

    future = runner.service(flaky)(runner.service(np.ones)(200_000), runner.put_object(1))
    assert future.get() == 200_001
    assert "exited with status 9 during flaky" in caplog.text


@pytest.mark.parametrize(
    ("crash", "options", "attempts", "words"),
    [
        (lambda: os._exit(7), {}, 4, "exited with status 7"),
        (lambda: os._exit(0), {"retries": 1}, 2, "exited with status 0"),
        (lambda: ctypes.string_at(0), {"retries": 0}, 1, "SIGSEGV"),
    ],
)
def test_a_call_that_always_crashes_stops_at_the_limit(
    runner, gate, crash, options, attempts, words
):
    with pytest.raises(ExecutorLostError, match=words):
        runner.service(lambda: gate.arrive() and crash(), **options)().get()
    assert len(gate.arrivals()) == attempts
    assert runner.service(abs)(-1).get() == 1


@pytest.mark.parametrize("busy", [True, False])
def test_an_instance_whose_executor_died_never_starts_again(runner, gate, busy):
    service = runner.service(gate)
    service.arrive().wait()
    futures = [service.hold(), service.arrive()] if busy else []
    until(lambda: len(gate.arrivals()) == 1 + busy)
    os.kill(gate.arrivals()[0], signal.SIGKILL)
    for future in [*futures, service.arrive()]:
        with pytest.raises(ExecutorLostError, match=r"state of Gate is lost.*SIGKILL"):
            future.get()
    assert len(gate.arrivals()) == 1 + busy


@pytest.mark.parametrize("ending", ["close", "crash"])
def test_a_daemon_that_a_task_started_ends_with_the_executor(open_runner, ending):
    def start_daemon():
        command = [sys.executable, "-c", "import time; time.sleep(600)"]
        return subprocess.Popen(command, start_new_session=True).pid

    runner = open_runner()
    pid = runner.service(start_daemon)().get()
    assert not is_gone(pid)
    if ending == "close":
        runner.close()
    else:
        runner.service(os._exit, retries=0)(1)
    until(lambda: is_gone(pid))


def test_fifty_kills_in_two_thousand_calls_change_no_result_and_leave_nothing(
    open_runner, gate, backend, volume
):
    def work(n, table, payload):
        gate.folder.joinpath(os.environ["FLAME_EXECUTOR"], str(os.getpid())).touch()
        return n * table[n % 7], payload

    def living():
        return sorted(pid for pid in seen() - killed if not is_gone(pid))

    def seen():
        return {int(path.name) for path in gate.folder.glob("executor */*")}

    def payload(n):
        return bytes([n % 256]) * (600_000 if n % 20 == 0 else 10)

    def holdings():
        gc.collect()
        # A cluster's own library keeps a pool of connections.
        kinds = ("pipe:", "/memfd:", *["socket:"] * (backend["backend"] == "local"))
        return {name for name in open_files() if name.startswith(kinds)}

    processes, files = descendants(), holdings()
    rng, killed = random.Random(0), set()
    for number in (1, 2, 3):
        (gate.folder / f"executor {number}").mkdir()
    with open_runner(workers=3) as runner:
        service, table = runner.service(work, retries=50), runner.put_object(list(range(7)))
        for numbers in np.arange(2000).reshape(50, 40)[: volume(50)].tolist():
            futures = [service(n, table, payload(n)) for n in numbers]
            futures[rng.randrange(30)].wait()
            victim = rng.choice(until(living))
            os.kill(victim, signal.SIGKILL)
            killed.add(victim)
            assert runner.get(futures) == [(n * (n % 7), payload(n)) for n in numbers]
    del futures, table
    assert len(killed) == volume(50)
    assert all(map(is_gone, seen()))
    assert descendants() <= processes
    assert holdings() <= files


@pytest.mark.parametrize(
    ("leave", "status"),
    [(sys.exit, 7), (str, 0), (lambda _: 1 / 0, 1)],
    ids=["exit", "return", "raise"],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_forked_child_that_leaves_its_call_answers_nothing(open_runner, workers, leave, status):
    def job(number):
        if not (child := os.fork()):
            return leave(7)
        return number, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    runner = open_runner(workers=workers)
    service = runner.service(job)
    assert runner.get([service(n) for n in range(4)], 60) == [(n, status) for n in range(4)]


def test_a_reply_that_names_another_call_is_not_taken(open_runner, gate):
    def job():
        if gate.arrive() == 1:
            stray = Message("result", (-1,), [blobs.dump("stray", "")])
            objects._store._channel.send(stray)
            gate.hold()
        return "own"

    assert open_runner().service(job)().get(60) == "own"


def test_a_stopped_executor_is_timed_out_replaced_and_closed(open_runner):
    runner = open_runner()
    where = runner.service(lambda: (os.getpid(), os.getpgrp()), timeout=1)
    first, group = where().get(60)
    os.killpg(group, signal.SIGSTOP)
    with pytest.raises(CallTimeoutError, match="time limit"):
        where().get(60)
    second, group = where().get(60)
    os.killpg(group, signal.SIGSTOP)
    runner.close()
    until(lambda: is_gone(first) and is_gone(second))


def test_a_stopped_executor_ends_with_its_killed_driver(start_driver):
    driver = start_driver("""
        import os, time, flame_sdk
        print(*flame_sdk.Runner().service(lambda: (os.getpid(), os.getpgrp()))().get())
        time.sleep(999)
    """)
    executor, group = map(int, driver.stdout.readline().split())
    os.killpg(group, signal.SIGSTOP)
    driver.kill()
    until(lambda: is_gone(executor))
