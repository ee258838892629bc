import functools
import importlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flame_sdk import CancelledError, FlameError, FlameErrorCode, Runner, SetupError, TaskError
from process_watch import is_gone, until


class Counter:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount=1):
        self.count += amount
        return self.count

    def meet(self, gate):
        return gate.hold((os.getpid(), self.add()))

    def pid(self):
        return os.getpid()


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("flame_sdk.runner", "Runner RunnerService ObjectFuture ObjectFutureIterator"),
        ("flame_sdk.core", "ObjectRef get_object put_object update_object patch_object"),
    ],
)
def test_names_are_where_flamepy_has_them_and_at_the_top(module, names):
    top, inner = importlib.import_module("flame_sdk"), importlib.import_module(module)
    assert all(getattr(top, name) is getattr(inner, name) for name in names.split())


@pytest.mark.parametrize(
    "function",
    [lambda x: 2**x, functools.partial(pow, 2), (2).__pow__],
    ids=["lambda", "partial", "method"],
)
def test_any_callable_is_a_service(runner, function):
    service = runner.service(function)
    assert runner.get([service(n) for n in range(5)]) == [1, 2, 4, 8, 16]


def test_keywords_reach_the_function_whatever_their_names(runner):
    keywords = {"self": 1, "timeout": 2, "label": 3, "affinity": 4}
    assert runner.service(lambda **given: given)(**keywords).get() == keywords


def test_services_and_arguments_are_frozen_when_given(runner, gate):
    captured, argument = [1], np.ones(200_000)
    service = runner.service(lambda array, _: (captured, array.sum()))
    future = service(argument, runner.service(gate.hold)())
    captured.append(2)
    argument[:] = 0
    gate.open()
    assert future.get() == ([1], 200_000)


def test_a_class_is_built_on_every_executor(runner, gate):
    service = runner.service(Counter)
    futures = [service.meet(gate) for _ in range(2)]
    until(lambda: len(gate.arrivals()) == 2)
    gate.open()
    pids, counts = zip(*runner.get(futures), strict=True)
    assert counts == (1, 1)
    assert len({*pids, os.getpid()}) == 3


@pytest.mark.parametrize(("warmup", "executors"), [(0, 1), (3, 3)])
def test_a_fixed_class_has_as_many_executors_as_its_warmup(runner, gate, warmup, executors):
    service = runner.service(Counter, autoscale=False, warmup=warmup)
    futures = [service.meet(gate) for _ in range(6)]
    until(lambda: len(gate.arrivals()) >= executors)
    gate.open()
    assert len({pid for pid, _ in runner.get(futures)}) == executors
    service.close()


def test_an_instance_keeps_its_state_and_the_order_of_calls(runner, gate):
    original = Counter(10)
    service = runner.service(original)
    futures = [service.add(runner.service(gate.hold)(5)), *(service.add() for _ in range(20))]
    gate.open()
    assert runner.get(futures) == list(range(15, 36))
    assert original.count == 10


def test_a_busy_instance_does_not_hold_up_functions(open_runner, gate):
    runner = open_runner()
    held = runner.service(Counter()).meet(gate)
    assert runner.service(abs)(-1).get() == 1
    assert not held.done()


@pytest.mark.parametrize("options", [{"autoscale": True}, {"warmup": 2}])
def test_an_instance_cannot_scale(runner, options):
    with pytest.raises(ValueError, match="always fixed"):
        runner.service(Counter(), **options)


@pytest.mark.parametrize(
    "options", [{"warmup": -1}, {"retries": 1.5}, {"timeout": 0}, {"timeout": "1"}, {"resreq": 1}]
)
def test_a_bad_option_is_named(runner, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        runner.service(abs, **options)


def test_a_wrong_call_is_refused_with_the_right_one(runner):
    service = runner.service(Counter)
    with pytest.raises(AttributeError, match="Did you mean 'add'"):
        service.ad()
    with pytest.raises(TypeError, match="add, meet, pid"):
        service()


def test_closing_a_service_ends_its_calls_and_executor_and_no_others(runner, gate):
    service, other = runner.service(Counter()), runner.service(abs)
    running, queued = service.meet(gate), service.add()
    [pid] = until(gate.arrivals)
    service.close()
    service.close()
    for future in (running, queued):
        with pytest.raises(CancelledError):
            future.get()
    with pytest.raises(FlameError, match="closed"):
        service.add()
    until(lambda: is_gone(pid))
    assert other(-1).get() == 1


def test_closing_a_runner_ends_its_calls_and_keeps_finished_results(open_runner, gate):
    runner = open_runner()
    service = runner.service(gate.hold)
    finished = runner.service(np.arange)(200_000)
    finished.wait()
    running = service()
    unfinished = [running, service(), service(running)]
    [pid] = until(gate.arrivals)
    runner.close()
    runner.close()
    assert is_gone(pid)
    assert finished.get()[-1] == 199_999
    for future in unfinished:
        with pytest.raises(CancelledError):
            future.get(timeout=0)
    for use in (service, lambda: runner.service(abs), lambda: runner.put_object(1)):
        with pytest.raises(FlameError, match="closed") as caught:
            use()
        assert caught.value.code == FlameErrorCode.INVALID_STATE


def test_a_name_in_use_is_refused_only_on_request(runner, open_runner):
    with pytest.raises(FlameError) as caught:
        open_runner(runner.name, fail_if_exists=True)
    assert caught.value.code == FlameErrorCode.ALREADY_EXISTS
    assert open_runner(runner.name).service(abs)(-1).get() == 1


def test_another_python_version_is_refused_with_both_named(open_runner):
    with pytest.raises(SetupError, match=rf"3\.9.*3\.{sys.version_info.minor}"):
        open_runner(python_version="3.9")


def test_calls_with_one_affinity_key_share_an_executor(runner):
    service = runner.service(os.getpid)
    pids = runner.get([runner.submit(service, affinity=n % 2) for n in range(20)])
    assert len(set(pids[::2])) == len(set(pids[1::2])) == 1
    assert pids[0] != pids[1]


def test_threads_may_submit_and_wait_at_once(runner):
    counter, start = runner.service(Counter()), threading.Barrier(8)

    def work(thread):
        start.wait()
        own = runner.service(lambda n: (thread, n))
        assert runner.get([own(n) for n in range(50)]) == [(thread, n) for n in range(50)]
        return [counter.add().get() for _ in range(25)]

    with ThreadPoolExecutor(8) as threads:
        counts = [count for counts in threads.map(work, range(8)) for count in counts]
    assert sorted(counts) == list(range(1, 201))


def test_every_future_ends_when_a_runner_closes_under_submitting_threads(open_runner):
    runner, futures = open_runner(), []
    service = runner.service(abs)

    def submit():
        while True:
            futures.append(service(-1))

    with ThreadPoolExecutor(3) as threads:
        submitters = [threads.submit(submit) for _ in range(3)]
        until(lambda: len(futures) > 200)
        runner.close()
    assert all(isinstance(submitter.exception(), FlameError) for submitter in submitters)
    assert all(future.done() for future in futures)


def test_what_a_task_prints_arrives_marked_before_its_result(runner, capsys):
    def talk():
        print("héllo\nno newline", end="")
        os.write(2, b"from C \xff\n")
        return os.environ["FLAME_EXECUTOR"]

    name = runner.service(talk)().get()
    output, errors = capsys.readouterr()
    assert output == f"[{name}] héllo\n[{name}] no newline\n"
    assert f"[{name}] from C \ufffd\n" in errors


def test_a_flood_of_output_arrives_whole(runner, capsys):
    runner.service(lambda: print("\n".join(map(str, range(50_000)))))().get()
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.rpartition(" ")[2]) for line in lines] == list(range(50_000))


def test_a_task_that_reads_its_input_finds_the_end(runner):
    assert runner.service(lambda: sys.stdin.read())().get() == ""


def test_a_runner_inside_a_task_is_refused_unless_it_is_inline(runner):
    def nest(workers):
        with Runner("inner", workers=workers) as inner:
            return inner.service(abs)(inner.put_object(-3)).get()

    assert runner.service(nest)(0).get() == 3
    for workers in (None, 1):
        with pytest.raises(TaskError, match="pass workers=0"):
            runner.service(nest)(workers).get()
