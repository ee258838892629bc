"""Measures what ten times the work costs, and prints a Markdown table.

    scripts/dev python benchmarks/growth.py [CASE ...]

Each round is a new process, which times the small size, the large one, and the small one again.
The ratio is the large time over the mean of the small ones. The goal is at most 12.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import gymnasium
import numpy as np

from flame_sdk import Runner

ROUNDS = 3


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def poll(_, futures):
    for future in futures:
        while not future.done():
            time.sleep(0.001)


WAITS = {
    "get, in order": lambda _, futures: [future.get() for future in futures],
    "get, in reverse": lambda _, futures: [future.get() for future in reversed(futures)],
    "get, with a timeout": lambda _, futures: [future.get(600) for future in futures],
    "done, polled": poll,
    "runner.get": Runner.get,
    "runner.wait": Runner.wait,
    "runner.ref": Runner.ref,
    "runner.select": lambda runner, futures: list(runner.select(futures)),
    "arguments of one call": lambda runner, futures: runner.service(max)(*futures).get(),
}


def queued(case, count):
    """All calls are queued behind two that hold the executors."""
    with Runner(workers=2) as runner, tempfile.TemporaryDirectory() as folder:
        service, hold, gate = runner.service(abs), runner.service(wait_for), f"{folder}/open"
        runner.get([runner.submit(service, [0], affinity=key) for key in "ab"])
        hold(gate), hold(gate)
        start = time.perf_counter()
        if case == "a chain":
            futures = [service(0)]
            for _ in range(count):
                futures.append(service(futures[-1]))
        else:
            futures = [service(number) for number in range(count)]
        os.mkdir(gate)
        WAITS.get(case, Runner.wait)(runner, futures)
        return time.perf_counter() - start


class Endless(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (20,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), 0.0, False, False, {}


def episode(_, steps):
    """One episode, all of which is kept for replay. The time is that of the training loop."""
    import flame_rl

    settings = {"envs": 1, "horizon": 256, "epochs": 1, "recovery_steps": 10**7, "workers": 1}
    with tempfile.TemporaryDirectory() as out:
        run = flame_rl.train("ppo", Endless, steps=steps, out=out, quiet=True, **settings)
    return run.metrics[-1]["seconds"]


CASES = dict.fromkeys([*WAITS, "a chain"], (queued, 10_000)) | {"one episode": (episode, 100_000)}


def one_round(case):
    measure, size = CASES[case]
    before, large, after = (measure(case, size * factor) for factor in (1, 10, 1))
    return (before + after) / 2, large


def main(cases):
    print("| Case | Size | Seconds | At ten times the size | Ratio, by round |")
    print("|---|--:|--:|--:|--:|")
    for case in cases or CASES:
        command = [sys.executable, __file__, "--round", case]
        rounds = [json.loads(subprocess.check_output(command)) for _ in range(ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        ratios = ", ".join(f"{large / small:.1f}" for small, large in rounds)
        print(f"| {case} | {CASES[case][1]:,} | {small:.1f} | {large:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--round"]:
        print(json.dumps(one_round(sys.argv[2])))
    else:
        main(sys.argv[1:])
