"""What contestants share. Each is a script: `python NAME.py FUNCTION JSON_ARGUMENTS`."""

import itertools
import json
import sys
import time

import numpy as np

CORES = 2
HORIZON = 128
"""Steps of each env between two deliveries to the driver."""
OFF_POLICY = {
    "dqn": {"minibatch": 64, "intensity": 32},
    "sac": {"minibatch": 256, "intensity": 256},
}
"""The minibatch and the replay ratio of the RL Zoo's settings for CartPole and HalfCheetah."""
POPULATION = 32
"""Candidates in a generation. Each is a linear policy, and plays one episode."""
MARK = "result: "


def serve(functions):
    """Runs the named function. One that takes turns reports as it goes, and returns nothing."""
    if (result := functions[sys.argv[1]](**json.loads(sys.argv[2]))) is not None:
        report(result)


def report(result):
    print(MARK + json.dumps(result), flush=True)


class Turns:
    """Times the work between calls, and after each turn waits on stdin for the next one's length.

    The first call ends the warm-up. A call gives False when there are no more turns. With
    `free`, each turn's clock starts only at its first call.
    """

    def __init__(self, free=False):
        self._free = self._is_waiting = free
        self._steps = self._seconds = self._start = 0

    def __call__(self, steps):
        if self._is_waiting and self._seconds:
            self._is_waiting, self._start = False, time.perf_counter()
            return True
        self._steps += steps
        if (elapsed := time.perf_counter() - self._start) < self._seconds:
            return True
        report(self._steps / elapsed)
        line = sys.stdin.readline()
        self._steps, self._seconds, self._start = 0, float(line or 0), time.perf_counter()
        self._is_waiting = self._free
        return bool(line)


def rate(collect):
    """Reports steps a second for each turn, from a function that takes some and says how many."""
    turns = Turns()
    while turns(collect()):
        pass


def numpy_policy(observation_space, action_space):
    """An untrained 64x64 tanh policy, with a standard deviation of 1, for a batch."""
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
