"""What contestants share. Each is a script: `python NAME.py FUNCTION JSON_ARGUMENTS`."""

import itertools
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

CORES = 2
HORIZON = 128
"""Steps of each env between two deliveries to the driver."""
MARK = "result: "


def serve(functions):
    print(MARK + json.dumps(functions[sys.argv[1]](**json.loads(sys.argv[2]))), flush=True)


def rate(collect, seconds):
    """Steps a second, from a function that collects some and says how many, after a warm-up."""
    collect()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        steps += collect()
    return steps / (time.perf_counter() - start)


def on_each_core(function, *args):
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(function, *args) for _ in range(CORES)]]


def numpy_policy(observation_space, action_space):
    """An untrained 64x64 tanh policy, with a deviation of 1, for a batch of observations."""
    rng = np.random.default_rng(0)
    discrete = hasattr(action_space, "n")
    sizes = [
        observation_space.shape[0],
        64,
        64,
        action_space.n if discrete else action_space.shape[0],
    ]
    first, second, last = (
        rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)
        for rows, columns in itertools.pairwise(sizes)
    )
    last *= 0.01

    def act(observations):
        outputs = np.tanh(np.tanh(observations.astype(np.float32) @ first) @ second) @ last
        if discrete:
            return (outputs + rng.gumbel(size=outputs.shape)).argmax(axis=1)
        noisy = outputs + rng.standard_normal(outputs.shape, np.float32)
        return noisy.clip(action_space.low, action_space.high)

    return act
