"""Measures collection on a BatchedEnv, and the time from a large rollout to a gradient step.

    scripts/dev python benchmarks/batched.py [--against COMMIT]

Collection takes turns with a bare loop, in this process. With --against, the second measure takes
turns with that commit's. Run it with nothing else running.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import threadpoolctl
from records import table
from same_bits import ROOT, check_out

import flame_rl
from flame_rl.algorithms.ppo import PPO

sys.path += [
    str(ROOT / "tests"),
    str(Path(__file__).with_name("contestants")),
    str(ROOT / "examples/batched_env"),
]
ENVS, HORIZON, ROUNDS = 1024, 64, 30
ARRIVALS = ("CartPole-v1", "HalfCheetah-v5")


def bare_rollouts(kind):
    """Yields after each rollout of the same env and network. It checks and records nothing."""
    env, rng = kind(), np.random.default_rng(0)
    env.num_envs, ages = ENVS, np.zeros(ENVS, int)
    env.uniform = lambda low, high, *shape: rng.uniform(low, high, (ENVS, *shape))
    env.normal = lambda *shape: rng.standard_normal((ENVS, *shape))
    env.setup()
    env.reset(ages == 0)

    def observe():
        seen = env.observe()
        return (np.hstack([*seen.values()]) if isinstance(seen, dict) else seen).astype(np.float32)

    sizes = [observe().shape[1], 64, 64, env.action_space.shape[0]]
    layers = [
        (rng.standard_normal((m, n), np.float32) / np.float32(m**0.5), np.zeros(n, np.float32))
        for m, n in itertools.pairwise(sizes)
    ]
    layers[-1][0][:] *= 0.01
    while True:
        for _ in range(HORIZON):
            x = observe()
            for index, (weight, bias) in enumerate(layers):
                x = (np.tanh(x, out=x) if index else x) @ weight
                x += bias
            terms, terminated = env.step((x + rng.standard_normal(x.shape, np.float32)).clip(-1, 1))
            sum(terms.values())
            ages += 1
            if (ended := terminated | (ages >= env.max_episode_steps)).any():
                env.reset(ended)
                ages[ended] = 0
        yield


def collection(kind):
    """Each round's seconds for a rollout: ours, with its delivery, and the loop's."""
    bare, marks = bare_rollouts(kind), []

    def take_turns(run, metrics, episodes):
        marks.append(time.perf_counter())
        with threadpoolctl.threadpool_limits(1):
            start = time.perf_counter()
            next(bare)
            marks.append(time.perf_counter() - start)
        marks.append(time.perf_counter())

    how = {"envs": ENVS, "groups": 1, "horizon": HORIZON, "normalize_observations": False}
    from ours import Untrained

    train(Untrained, kind, iterations=ROUNDS + 1, callbacks=[take_turns], **how)
    ends, bares, starts = marks[::3], marks[1::3], marks[2::3]
    return np.subtract(ends[1:], starts[:-1]), np.array(bares[1:])


class Timed(PPO):
    """Ends each update at its first gradient step, and notes how long that took to reach."""

    arrived, in_critic, delays = 0.0, 0.0, []

    def _gradient_step(self, *arguments):
        Timed.delays.append(time.perf_counter() - Timed.arrived - Timed.in_critic)
        raise InterruptedError

    def update(self, experience, progress):
        def timed_values(critic, sequences):
            _ = experience.critic_inputs, experience.final_critic_inputs
            start, values = time.perf_counter(), type(experience).values(experience, critic)
            Timed.in_critic = time.perf_counter() - start
            return values

        experience.values = timed_values
        try:
            super().update(experience, progress)
        except InterruptedError:
            del experience.values
        return {}


def delays(env):
    """Seconds from the arrival of 4,096 x 24 steps, for each of a few iterations."""
    from flame_rl.training import trainer

    # What first sees an iteration's results, here and in release 0.1.
    is_now = hasattr(trainer, "TrainingReturns")
    owner, name = (trainer.TrainingReturns, "add") if is_now else (trainer, "episode_metrics")
    metrics = getattr(owner, name)

    def note_arrival(*arguments):
        Timed.arrived = time.perf_counter()
        return metrics(*arguments)

    setattr(owner, name, note_arrival)
    train(Timed, env, envs=4096, horizon=24, iterations=4)
    return Timed.delays[1:]


def train(algorithm, env, **settings):
    with tempfile.TemporaryDirectory() as out:
        flame_rl.train(algorithm, env, out=out, workers=0, quiet=True, **settings)


def delays_at(source, env):
    path = os.pathsep.join(str(source / name) for name in (".", "runner", "sdk"))
    command = [sys.executable, __file__, "--delays", env]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main(commit):
    from lander import Lander

    from batched_envs import Chase

    rows = []
    for kind in (Chase, Lander):
        ours, bare = collection(kind)
        rates = (f"{ENVS * HORIZON / np.median(seconds):,.0f}" for seconds in (ours, bare))
        low, median, high = statistics.quantiles(bare / ours)
        rows.append([kind.__name__, *rates, f"{median:.2f} ({low:.2f} to {high:.2f})"])
    print(table(["Env", "Ours", "A bare loop", "Ratio: median, and quartiles"], rows), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        sources, rows = [ROOT, *([check_out(commit, Path(folder))] if commit else [])], []
        for env in ARRIVALS:
            rounds = [delays_at(source, env) for source in sources]
            medians = 1000 * np.median(rounds, axis=1)
            rows.append([env, *(f"{x:.1f}" for x in medians), f"{medians[0] / medians[-1]:.2f}"])
    print(table(["Env", "Milliseconds", *([f"At {commit}"] if commit else []), "Ratio"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--delays", help=argparse.SUPPRESS)
    options = parser.parse_args()
    print(json.dumps(delays(options.delays))) if options.delays else main(options.against)
