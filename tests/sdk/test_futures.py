import math
import os
import time

import numpy as np
import pytest

from flame_sdk import CallTimeoutError, CancelledError, FlameError, TaskError, get_object
from process_watch import is_gone, until


def test_get_keeps_the_input_order_and_select_the_order_of_ending(runner, gate):
    slow, quick = runner.service(gate.hold)("slow"), runner.service(str.lower)("QUICK")
    ending = runner.select([slow, quick])
    assert next(ending) is quick
    gate.open()
    assert list(ending) == [slow]
    assert runner.get([slow, quick, slow]) == ["slow", "quick", "slow"]
    assert runner.wait([slow, quick]) is None
    assert [get_object(ref) for ref in runner.ref([slow, quick])] == ["slow", "quick"]


def test_no_futures_give_nothing(runner):
    assert runner.get([]) == runner.ref([]) == list(runner.select([])) == []


def test_the_first_failure_raises_without_waiting_for_the_rest(runner, gate):
    futures = [runner.service(gate.hold)(), runner.service(lambda: int("x"))()]
    for wait in (runner.get, runner.wait, runner.ref):
        with pytest.raises(TaskError, match="invalid literal"):
            wait(futures)


def test_what_is_not_a_list_of_futures_is_refused(runner):
    for wrong in (runner.service(abs)(1), [runner.put_object(1)], None):
        with pytest.raises(FlameError, match="list of futures"):
            runner.get(wrong)


def test_a_future_as_an_argument_blocks_neither_the_submitter_nor_an_executor(runner, gate):
    source, join = runner.service(gate.hold)(2), runner.service(lambda a, b: (a, b))
    dependents = [join(source, b=source) for _ in range(4)]
    assert join(0, 1).get() == (0, 1)
    assert not any(future.done() for future in dependents)
    gate.open()
    assert runner.get(dependents) == [(2, 2)] * 4


@pytest.mark.parametrize("start", ["0", "x"])
def test_a_chain_deeper_than_the_stack_passes_on_its_value_or_error(runner, gate, start, volume):
    future = runner.service(lambda: int(gate.hold(start)))()
    step = runner.service(lambda n: n + 1)
    for _ in range(volume(1200)):
        future = step(future)
    gate.open()
    if start == "0":
        assert future.get() == volume(1200)
    else:
        with pytest.raises(TaskError) as caught:
            future.get()
        assert isinstance(caught.value.__cause__, ValueError)


def test_a_future_of_one_runner_feeds_another(runner, open_runner):
    assert open_runner().service(np.sum)(runner.service(np.ones)(200_000)).get() == 200_000


def test_a_nested_future_is_refused_with_the_remedy(runner):
    with pytest.raises(FlameError, match=r"argument 0\[0\].*\.ref\(\)"):
        runner.service(len)([runner.service(abs)(1)])


def test_a_wait_that_times_out_leaves_the_call_running(runner, gate):
    future = runner.service(gate.hold)(7)
    for wait in (future.get, future.wait, lambda seconds: runner.get([future], seconds)):
        with pytest.raises(TimeoutError, match=r"hold did not end within 0\.01 s"):
            wait(0.01)
    gate.open()
    assert future.get() == 7
    assert runner.get([future], timeout=0) == [7]
    assert not future.cancel()


def test_cancelling_stops_a_running_call_and_spares_a_queued_one_from_starting(open_runner, gate):
    runner = open_runner()
    hold = runner.service(gate.hold)
    running, queued = hold(), hold()
    dependent, later = hold(queued), runner.service(os.getpid)()
    [pid] = until(gate.arrivals)
    assert queued.cancel()
    assert running.cancel()
    for future in (running, queued, dependent):
        with pytest.raises(CancelledError):
            future.get()
    assert later.get() != pid
    assert gate.arrivals() == [pid]
    assert is_gone(pid)


def test_a_cancelled_call_cleans_up(runner, gate, tmp_path):
    def tidy():
        try:
            gate.hold()
        finally:
            (tmp_path / "tidied").touch()

    future = runner.service(tidy)()
    until(gate.arrivals)
    future.cancel()
    until((tmp_path / "tidied").exists)


def test_a_call_that_is_cancelled_within_a_finalizer_cleans_up_too(runner, gate, tmp_path, capsys):
    class Slow:
        def __del__(self):
            gate.hold()

    def tidy():
        try:
            Slow()
            time.sleep(60)
        finally:
            (tmp_path / "tidied").touch()

    future = runner.service(tidy)()
    until(gate.arrivals)
    future.cancel()
    until((tmp_path / "tidied").exists)
    assert "Exception ignored" not in capsys.readouterr().err


def test_a_running_call_on_an_instance_cannot_be_cancelled(runner, gate):
    service = runner.service(gate)
    running, queued, last = service.hold(1), service.hold(2), service.hold(3)
    until(gate.arrivals)
    assert (running.cancel(), queued.cancel()) == (False, True)
    gate.open()
    assert runner.get([running, last]) == [1, 3]


def test_a_time_limit_ends_a_call_stuck_in_native_code_and_names_it(runner, gate):
    service = runner.service(lambda: gate.arrive() and sum(range(10**14)), timeout=1)
    with pytest.raises(CallTimeoutError, match="episode 5 passed its time limit of 1 s"):
        runner.submit(service, label="episode 5").get()
    [pid] = until(gate.arrivals)
    until(lambda: is_gone(pid))
    assert runner.service(abs)(-1).get() == 1


def test_time_in_the_queue_does_not_count_against_the_limit(open_runner):
    runner = open_runner()
    runner.service(time.sleep)(1.2)
    assert runner.service(abs, timeout=1)(-1).get() == 1


def test_a_long_wait_is_reported_and_the_call_completes(runner, gate, caplog, monkeypatch):
    monkeypatch.setattr("flame_runner.pools.REPORT_AFTER_SECONDS", 0.05)
    future = runner.submit(runner.service(gate.hold), [1], label="episode 2")
    until(lambda: "Still waiting for episode 2" in caplog.text)
    gate.open()
    assert future.get() == 1


def test_closing_and_cancelling_at_any_moment_print_nothing(open_runner, capsys):
    runner = open_runner(workers=2)
    service = runner.service(lambda array: array)
    for _ in range(3):
        futures = [service(np.ones(100_000)) for _ in range(20)]
        futures[3].wait()
        for future in reversed(futures):
            future.cancel()
    runner.close()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("timeout", [math.inf, 1e300, 10**400])
def test_an_endless_timeout_is_none(runner, timeout):
    nap = runner.service(time.sleep, timeout=timeout)
    assert nap(0.05).get(timeout) is None
    assert runner.get([nap(0.05)], timeout) == [None]


@pytest.mark.parametrize("timeout", [math.nan, "5"])
def test_a_timeout_that_is_no_number_is_refused(runner, timeout):
    with pytest.raises(ValueError, match="timeout must be a number"):
        runner.service(abs)(1).get(timeout)
