"""Ten times the work runs ten times the lines of Python. benchmarks/growth.py has the timings."""

import os
import threading
import time

import pytest

from flame_sdk import Runner


def hold():
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.005)


def fan_in(runner, count):
    source = runner.service(abs)
    return [runner.service(lambda *values: len(values))(*map(source, range(count)))]


def closing_services(runner, count):
    services = [runner.service(abs) for _ in range(count)]
    futures = [service(1) for service in services]
    for service in services[::2]:
        service.close()
    return futures[1::2]


def lines_run(work, count, gate):
    """In the dispatch thread, with every call queued behind one that waits."""
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    before = threading.gettrace()
    threading.settrace(trace)
    try:
        with Runner(workers=1) as runner:
            runner.service(eval)("0").get()
            runner.service(eval)(hold.__code__, {"os": os, "time": time})
            start = lines
            futures = work(runner, count)
            gate.touch()
            runner.wait(futures)
            return lines - start
    finally:
        threading.settrace(before)
        gate.unlink()


@pytest.mark.parametrize("work", [fan_in, closing_services])
def test_the_dispatcher_does_linear_work(work, tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(gate := tmp_path / "open"))
    assert lines_run(work, 2000, gate) < 15 * lines_run(work, 200, gate)
