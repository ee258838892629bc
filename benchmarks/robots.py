"""Measures the quadruped: learning beside a plain loop, collection, and distillation.

    scripts/dev python benchmarks/robots.py [learning | collection | distillation] [SEED ...]

Each run of `learning` is a process of its own, timed from its start. Run it with nothing else.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from records import kept, table

import flame_rl
from flame_rl.connectors import HideKeys

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE / "contestants"), str(HERE.parent / "examples/quadruped")]
STEPS, STUDENT_STEPS, ENVS, HORIZON, ROUNDS = 1_000_000, 500_000, 256, 16, 30


def train(algorithm, env, **settings):
    with tempfile.TemporaryDirectory() as out:
        return flame_rl.train(algorithm, env, out=out, quiet=True, **settings)


def learn_here(side, seed):
    """Prints when training ended, and the tracking error."""
    import plain_walk

    if side == "plain":
        act = plain_walk.plain_loop(STEPS, seed)
    else:
        policy = train("ppo", plain_walk.PlainWalk, steps=STEPS, seed=seed).policy

        def act(observations):
            return policy.act_batch(observations, deterministic=True)

    print(time.time(), plain_walk.mean_error(act))


def learning(seeds):
    def measure(side, seed):
        start = time.time()
        printed = subprocess.check_output([sys.executable, __file__, side, str(seed)])
        end, error = map(float, printed.split()[-2:])
        return end - start, error

    rows = []
    for seed in seeds:
        ours, plain = kept(
            "robots", f"learning {seed}", lambda s=seed: [measure(x, s) for x in ("ours", "plain")]
        )
        figures = (f"{ours[1]:.3f}", f"{plain[1]:.3f}", f"{ours[0]:.0f}", f"{plain[0]:.0f}")
        rows.append([seed, *figures, f"{ours[0] / plain[0]:.2f}"])
    return table(["Seed", "Error", "The loop's", "Seconds", "The loop's", "Ratio"], rows)


def collection(_):
    """Both have two cores. The bare Batch is given the controls of an untrained policy."""
    import plain_walk
    from ours import Untrained

    bare, rng, marks = plain_walk.BareWalk(ENVS, 2, 0), np.random.default_rng(0), []

    def take_turns(run, metrics, episodes):
        marks.append(time.perf_counter())
        seconds = 0.0
        for _ in range(HORIZON):
            bare.control(rng.standard_normal((ENVS, 12)).clip(-1, 1))
            start = time.perf_counter()
            bare.data.step(nstep=bare.substeps)
            seconds += time.perf_counter() - start
            bare.restart(bare.terminated())
        marks.extend([seconds, time.perf_counter()])

    how = {"envs": ENVS, "horizon": HORIZON, "groups": 2, "workers": 2, "iterations": ROUNDS + 1}
    train(Untrained, plain_walk.PlainWalk, callbacks=[take_turns], **how)
    ours, theirs = np.subtract(marks[3::3], marks[2:-1:3]), np.array(marks[4::3])
    low, median, high = statistics.quantiles(theirs / ours)
    rates = (f"{ENVS * HORIZON / np.median(seconds):,.0f}" for seconds in (ours, theirs))
    row = [*rates, f"{median:.2f} ({low:.2f} to {high:.2f})"]
    return table(["Ours", "Bare mujoco.batch", "Ratio: median, and quartiles"], [row])


def distillation(seeds):
    from walk import Walk

    def measure(seed):
        teacher = train("ppo", Walk, steps=STEPS, seed=seed).policy
        how = {"teacher": teacher, "connectors": [HideKeys(["privileged"])], "memory": "gru"}
        student = train("distill", Walk, steps=STUDENT_STEPS, seed=seed, **how).policy
        return [flame_rl.evaluate(policy, Walk, 100).mean for policy in (teacher, student)]

    rows = []
    for seed in seeds:
        teacher, student = kept("robots", f"distillation {seed}", lambda s=seed: measure(s))
        rows.append([seed, f"{teacher:.0f}", f"{student:.0f}", f"{student / teacher:.2f}"])
    return table(["Seed", "Teacher's return", "Student's", "Ratio"], rows)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (learning, collection, distillation)}
    chosen, seeds = sys.argv[1:2], list(map(int, sys.argv[2:])) or [0, 1, 2]
    if chosen in (["ours"], ["plain"]):
        learn_here(chosen[0], seeds[0])
    else:
        for name in chosen or parts:
            print(parts[name](seeds), flush=True)
