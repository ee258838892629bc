"""Measures the Runner beside ProcessPoolExecutor, and prints a Markdown table.

    scripts/dev python benchmarks/runner.py

Both have two workers, and take turns. Each cell is a median, with the lowest and highest round.
Queues are measured in new processes, so that one round's memory does not count in the next.
"""

import functools
import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

from flame_sdk import Runner

WORKERS = 2


def nothing():
    pass


def echo(value):
    return value


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


class Flame:
    def __init__(self):
        self.runner = Runner("benchmark", workers=WORKERS)
        self.services = {}

    def submit(self, function, *args):
        """Starts a call, and returns a function that waits for its value."""
        if function not in self.services:
            self.services[function] = self.runner.service(function)
        return self.services[function](*args).get

    def close(self):
        self.runner.close()


class Pool:
    def __init__(self):
        # Like executors, its workers start fresh. Forking is unsafe beside threads.
        self.pool = ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"))

    def submit(self, function, *args):
        return self.pool.submit(function, *args).result

    def close(self):
        self.pool.shutdown()


KINDS = {"Flame": Flame, "Pool": Pool}


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def round_trip(side):
    return statistics.median(timed(lambda: side.submit(nothing)()) for _ in range(1000)) * 1e6


def calls_per_second(side, count=3000):
    return count / timed(lambda: [get() for get in [side.submit(nothing) for _ in range(count)]])


def large_array(side):
    array = np.ones(100_000_000 // 8)

    def there_and_back():
        for get in [side.submit(echo, array) for _ in range(WORKERS)]:
            assert get().sum() == len(array)  # Reading it counts the cost of mapping its pages.

    return timed(there_and_back) * 1e3


def first_result(kind):
    start = time.perf_counter()
    side = kind()
    side.submit(nothing)()
    seconds = time.perf_counter() - start
    side.close()
    return seconds


def queue_up(kind, count):
    """The seconds to queue and finish `count` calls, and the driver's MB for the full queue."""
    side, driver = kind(), psutil.Process()
    calls_per_second(side, 100)
    with tempfile.TemporaryDirectory() as folder:
        gate = os.path.join(folder, "open")
        for _ in range(WORKERS):
            side.submit(wait_for, gate)
        before, start = driver.memory_info().rss, time.perf_counter()
        results = [side.submit(nothing) for _ in range(count)]
        megabytes = (driver.memory_info().rss - before) / 1e6
        os.mkdir(gate)
        for get in results:
            get()
        seconds = time.perf_counter() - start
    side.close()
    return seconds, megabytes


def queue_in_new_process(name, count):
    return json.loads(subprocess.check_output([sys.executable, __file__, name, str(count)]))


def take_turns(measure, sides, rounds):
    """A list of figures for each of the two sides. Who goes first alternates."""
    figures = [], []
    for turn in range(rounds):
        for index in (0, 1) if turn % 2 else (1, 0):
            figures[index].append(measure(sides[index]))
    return figures


def report(what, figures, digits, goal=""):
    medians = [statistics.median(side) for side in figures]
    cells = [
        f"{median:,.{digits}f} ({min(side):,.{digits}f} to {max(side):,.{digits}f})"
        for median, side in zip(medians, figures, strict=True)
    ]
    print(f"| {what} | {' | '.join(cells)} | {medians[0] / medians[1]:.2f} | {goal} |", flush=True)


def main():
    load = os.getloadavg()[0]
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {load:.1f}\n")
    print("| Measure | Runner | ProcessPoolExecutor | Ratio | Goal |\n|---|--:|--:|--:|---|")
    sides = Flame(), Pool()
    take_turns(calls_per_second, sides, 1)  # Until every worker has started.
    report("Empty call's round trip, µs", take_turns(round_trip, sides, 7), 0, "ratio at most 1")
    report("Calls per second", take_turns(calls_per_second, sides, 5), 0, "ratio at least 1")
    figures = take_turns(large_array, sides, 3)
    report("100 MB to 2 workers and back, ms", figures, 0, "ratio at most 0.33")
    for side in sides:
        side.close()
    report("Start to first result, s", take_turns(first_result, (Flame, Pool), 5), 2, "under 0.5")
    for count, rounds, goal in ((10_000, 3, ""), (100_000, 1, "10 times that of 10,000")):
        both = take_turns(functools.partial(queue_in_new_process, count=count), [*KINDS], rounds)
        for column, unit in enumerate(("s", "MB")):
            figures = [[row[column] for row in side] for side in both]
            report(f"{count:,} queued calls, {unit}", figures, 2 - column, goal)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(queue_up(KINDS[sys.argv[1]], int(sys.argv[2]))))
    else:
        main()
