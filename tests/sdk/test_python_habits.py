"""Callbacks, `await`, `map` and `logging`: the Runner beside the standard library."""

import asyncio
import itertools
import logging
import os
import queue
import signal
import sys
import threading
import time
from fractions import Fraction

import pytest

from flame_sdk import (
    CancelledError,
    ExecutorLostError,
    FlameError,
    Runner,
    TaskError,
    get_object,
)
from process_watch import is_gone, until

SECONDS = 30
log = logging.getLogger("habits.env")


def outcome(future):
    try:
        return future.get()
    except FlameError as error:
        return type(error)


def on_one_executor(runner, function):
    """Submits calls that wait for each other in one queue."""
    service = runner.service(function)
    return lambda *args: runner.submit(service, args, affinity="one")


# Callbacks


def test_a_callback_runs_once_however_the_call_ends_and_before_close_returns(open_runner, gate):
    runner, seen = open_runner(), []

    def note(future):
        time.sleep(0.02)
        seen.append((future, outcome(future)))

    hold = runner.service(gate.hold)
    expected = {
        hold(1): 1,
        runner.service(lambda: int("x"))(): TaskError,
        runner.service(os._exit, retries=0)(1): ExecutorLostError,
        (cancelled := hold(2)): CancelledError,
        runner.service(time.sleep)(60): CancelledError,
    }
    for future in expected:
        future.add_done_callback(note)
    cancelled.cancel()
    gate.open()
    until(lambda: len(seen) == 4)
    runner.close()
    assert len(seen) == 5
    assert dict(seen) == expected
    assert "flame-callbacks" not in [thread.name for thread in threading.enumerate()]


def test_a_callback_of_an_ended_call_runs_at_once_in_this_thread(runner, caplog):
    future, seen = runner.service(abs)(-1), []
    future.wait()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda ended: seen.append((ended, threading.current_thread())))
    assert seen == [(future, threading.current_thread())]
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(TypeError, match="callback must be a function"):
        future.add_done_callback(None)


def test_callbacks_keep_their_order_and_may_raise_or_wait_for_more_work(runner, gate, caplog):
    future, double = runner.service(gate.hold)(2), runner.service(lambda n: 2 * n)
    seen = queue.SimpleQueue()
    future.add_done_callback(lambda _: sys.exit("on purpose"))
    future.add_done_callback(lambda ended: seen.put(double(ended.get()).get(SECONDS)))
    future.add_done_callback(lambda _: seen.put("last"))
    gate.open()
    assert [seen.get(timeout=SECONDS) for _ in range(2)] == [4, "last"]
    assert "SystemExit: on purpose" in caplog.text


def test_a_slow_callback_holds_up_neither_get_nor_await(runner, gate):
    future, began, may_end = runner.service(gate.hold)(1), threading.Event(), threading.Event()
    absolute = runner.service(abs)
    future.add_done_callback(lambda _: began.set() or may_end.wait(2 * SECONDS))
    gate.open()
    try:
        assert began.wait(SECONDS)
        assert absolute(future).get(SECONDS) == 1
        assert asyncio.run(asyncio.wait_for(absolute(-2), SECONDS)) == 2
    finally:
        may_end.set()


# asyncio


def test_awaiting_blocks_no_loop_and_takes_no_threads(runner, gate):
    hold = runner.service(gate.hold)

    async def main():
        futures = [hold(n) for n in range(30)]
        threads = threading.active_count()
        gathered = asyncio.gather(*futures)
        await asyncio.sleep(0.02)
        assert threading.active_count() < threads + 3  # A cluster's client has some of its own.
        gate.open()
        assert await gathered == list(range(30))
        assert await futures[3] == 3
        with pytest.raises(TaskError, match="invalid literal"):
            await runner.service(lambda: int("x"))()

    asyncio.run(main())


def test_cancelling_a_task_cancels_only_a_call_that_has_not_started(runner, gate):
    hold = on_one_executor(runner, gate.hold)
    running, queued = hold(1), hold(2)
    until(gate.arrivals)
    for future in (running, queued):
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(future, 0.01))
    gate.open()
    assert [outcome(running), outcome(queued), outcome(hold(3))] == [1, CancelledError, 3]
    assert len(gate.arrivals()) == 2


def test_a_loop_that_closes_while_it_awaits_harms_nothing(runner, gate):
    future, loop = runner.service(gate.hold)(1), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # It would report the task that is left.
    task = asyncio.ensure_future(future, loop=loop)
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    gate.open()
    assert future.get(SECONDS) == 1
    assert runner.service(abs)(-2).get(SECONDS) == 2
    assert not task.done()


# map


@pytest.fixture(params=["executors", "inline"])
def any_runner(request, runner):
    if request.param == "executors":
        yield runner
    else:
        with Runner(workers=0) as inline:
            yield inline


def test_map_takes_functions_classes_services_and_methods(any_runner):
    naps = [0.05, 0, 0]
    assert list(any_runner.map(lambda t, n: time.sleep(t) or n, naps, range(9))) == [0, 1, 2]
    assert list(any_runner.map(int, "12")) == [1, 2]
    assert list(any_runner.map(abs, [])) == []
    stack, absolute = any_runner.service([1, 2, 3]), any_runner.service(abs)
    assert list(any_runner.map(stack.pop, [0, 0])) == [1, 2]
    assert list(any_runner.map(absolute, [-1, stack.pop()])) == [1, 3]
    assert absolute(-4).get() == 4


@pytest.mark.parametrize("buffersize", [None, 3])
def test_map_reads_an_endless_iterable_no_further_than_its_bound(any_runner, buffersize):
    numbers = itertools.count()
    results = any_runner.map(abs, numbers, buffersize=buffersize)
    assert next(numbers) == 0
    assert list(itertools.islice(results, 10)) == list(range(1, 11))
    assert next(numbers) == 10 + (buffersize or max(4 * any_runner.workers, 1))


def test_map_raises_each_kind_of_error_at_its_item(any_runner):
    for items, error, words in [
        ([1, 2, 0, 4], TaskError, r"\(item 2\) raised ZeroDivisionError"),
        ([1, 2, threading.Lock(), 4], FlameError, "Cannot pickle"),
        (map(int, "12x4"), ValueError, "invalid literal"),
    ]:
        results = any_runner.map(lambda n: 1 / n, items, buffersize=4)
        assert [next(results), next(results)] == [1, 0.5]
        with pytest.raises(error, match=words):
            next(results)
        assert list(results) == []


def test_closing_a_map_drops_queued_calls_and_lets_a_brief_one_end(runner, gate):
    def work(n):
        return gate.hold() if n else os.getpid()

    service = runner.service(work, autoscale=False)
    results = runner.map(service, itertools.count())
    pid = next(results)
    until(gate.arrivals)
    results.close()
    gate.open()
    assert service(0).get() == pid
    assert gate.arrivals() == [pid]
    service.close()


def test_dropping_a_map_stops_a_call_that_runs_on(runner, gate):
    for _ in runner.map(runner.service(lambda n: n and gate.hold()), [0, 1]):
        [pid] = until(gate.arrivals)
        break
    until(lambda: is_gone(pid), SECONDS)


def test_a_map_frees_its_own_service_even_if_it_never_began(runner):
    services = set(runner._dispatch._group_of)
    list(runner.map(abs, [1]))
    runner.map(abs, [1]).close()
    until(lambda: set(runner._dispatch._group_of) <= services, SECONDS)


def test_map_refuses_bad_arguments_at_once(runner):
    for arguments, buffersize, words in [
        ((abs, [1]), 0, "1 or more"),
        ((abs, [1]), 1.5, "whole number"),
        ((abs,), None, "at least one iterable"),
        ((abs, 5), None, "not iterable"),
        (([1], abs), None, "needs a function"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            runner.map(*arguments, buffersize=buffersize)


# logging


def test_a_record_arrives_whole_and_once_before_the_result(runner, caplog, capsys):
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

        def __str__(self):
            return "unloadable"

    def work():
        extra = {"share": Fraction(1, 3), "lock": threading.Lock(), "odd": Unloadable()}
        try:
            int("y")
        except ValueError:
            log.exception("step %d with %.9s", 5, threading.Lock(), extra=extra)
        return os.getpid()

    pid = runner.service(work)().get()
    [record] = caplog.records
    assert (record.name, record.levelname) == ("habits.env", "ERROR")
    assert (record.getMessage(), record.funcName) == ("step 5 with <unlocked", "work")
    assert (record.process, record.processName[:9]) == (pid, "executor ")
    assert (record.share, record.lock[:9], record.odd) == (
        Fraction(1, 3),
        "<unlocked",
        "unloadable",
    )
    assert "ValueError: invalid literal" in caplog.text
    assert capsys.readouterr() == ("", "")


def test_the_drivers_levels_decide_what_an_executor_emits(runner, caplog):
    def lowest_levels():
        loggers = [log, logging.getLogger("other")]
        loggers[0].debug("detail")
        return [min(filter(x.isEnabledFor, range(10, 60, 10))) for x in loggers]

    ask = on_one_executor(runner, lowest_levels)
    with caplog.at_level(logging.ERROR):
        assert ask().get() == [40, 40]
        with caplog.at_level(logging.DEBUG, "habits"):
            assert ask().get() == [10, 40]
        assert ask().get() == [40, 40]
    try:
        logging.disable(logging.ERROR)
        assert ask().get() == [50, 50]
    finally:
        logging.disable(logging.NOTSET)
    assert ask().get() == [30, 30]
    assert caplog.messages == ["detail"]


def test_the_drivers_filters_apply_and_a_faulty_one_ends_nothing(
    runner, caplog, capsys, monkeypatch
):
    monkeypatch.setattr(log, "filters", [lambda record: 1 / int(record.msg) < 1])
    runner.service(lambda: [log.warning(text) for text in "012"])().get()
    assert caplog.messages == ["2"]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_threads_log_while_the_call_reads_objects(runner, caplog):
    def chatter(name):
        for n in range(10):
            log.warning("%s %d %s", name, n, "x" * 300_000 * (n == 5))

    def work(refs):
        threads = [threading.Thread(target=chatter, args=[name]) for name in "abc"]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            assert get_object(refs[0]) == 7

    runner.service(work, retries=0)([runner.put_object(7)]).get(SECONDS)
    for name in "abc":
        numbers = [int(text.split()[1]) for text in caplog.messages if text[0] == name]
        assert numbers == list(range(10))


def test_signal_handlers_that_log_and_raise_garble_no_message(runner, caplog, capsys):
    class Alarm(BaseException):
        pass

    rings = iter(range(1000))

    def ring(_, frame):
        if frame.f_code.co_filename.endswith("channel.py"):
            signal.setitimer(signal.ITIMER_REAL, 0)
            log.warning("ring")
            if next(rings) % 2:
                raise Alarm
            signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)

    def work():
        signal.signal(signal.SIGALRM, ring)
        numbers = itertools.count()
        for _ in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
                while True:
                    log.warning("%d", next(numbers))
            except Alarm:
                pass

    runner.service(work, retries=0)().get(SECONDS)
    numbers = [text for text in caplog.messages if text != "ring"]
    assert caplog.messages.count("ring") == 40
    assert len(numbers) == len(set(numbers))
    assert capsys.readouterr() == ("", "")


def test_a_forked_child_prints_its_records_and_leaves_the_channel_alone(runner, caplog, capsys):
    def work():
        if os.fork():
            os.wait()
        else:
            log.warning("child")

    runner.service(work)().get()
    assert caplog.messages == []
    assert capsys.readouterr().err.count("] child\n") == 1


def test_set_up_on_an_executor_doubles_nothing_and_last_words_arrive(
    runner, caplog, capsys, tmp_path, monkeypatch
):
    shared, own = tmp_path / "shared.log", tmp_path / "own.log"
    monkeypatch.setattr(log, "handlers", [handler := logging.FileHandler(shared)])
    caplog.set_level(logging.INFO)

    def work():
        logging.basicConfig(level=logging.ERROR, force=True)
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.addHandler(logging.FileHandler(shared))
        log.addHandler(logging.FileHandler(own))
        log.info("once")
        os._exit(1)

    assert outcome(runner.service(work, retries=0)()) is ExecutorLostError
    handler.close()
    assert caplog.messages == ["once"]
    assert shared.read_text() == own.read_text() == "once\n"
    assert capsys.readouterr() == ("", "")


def test_without_handlers_a_record_looks_like_a_print_and_exit_runs_callbacks(start_driver):
    output, errors = start_driver("""
        import logging, time
        from flame_sdk import Runner

        def warn():
            logging.getLogger("flame").warning("two\\nlines")
            logging.getLogger("quiet").addHandler(logging.NullHandler())
            logging.getLogger("quiet").warning("unseen")
            logging.warning("root")

        runner = Runner()
        runner.service(warn)().get()
        runner.service(time.sleep)(60).add_done_callback(lambda _: print("at exit"))
    """).communicate()
    marked = [line for line in errors.splitlines() if line.startswith("[executor")]
    assert marked == [f"[executor 1] {x}" for x in ("two", "lines", "WARNING:root:root")]
    assert output == "at exit\n"
