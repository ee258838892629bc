"""Measures engine="device". On a GPU it also runs tests/gpu, and stops after ten minutes in all.

    scripts/dev python benchmarks/device.py [WORD ...] [--results FOLDER]

Words choose rows. Each is a process of its own, and is kept as it ends, so a second call goes on
where the first stopped. Run it with nothing else running.
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import records
import torch

import flame_rl

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / x) for x in ("benchmarks/contestants", "examples/batched_env", "tests")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SECONDS_ON_A_GPU = 570
ENVS, HORIZON, EPOCHS, MINIBATCHES, WARM_UPS = 4096, 24, 5, 4, 2
LARGE, SMALL = (512, 256, 128), (128, 128)


def train(env, **settings):
    with tempfile.TemporaryDirectory() as out:
        usual = {"engine": "device", "device": DEVICE, "out": out, "quiet": True}
        return flame_rl.train("ppo", env, **usual | settings)


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def beside_rsl_rl(ours, theirs, hidden, rounds, **settings):
    """The two take turns, an iteration each, with the same network, minibatches and threads."""
    import with_rsl_rl

    threads, marks = 2 if DEVICE == "cpu" else 1, []
    torch.set_num_threads(threads)
    peer = with_rsl_rl.iterations(theirs, HORIZON, hidden, EPOCHS, MINIBATCHES)

    def take_turns(run, metrics, episodes):
        marks.append(now())
        next(peer)
        marks.append(now())

    settings |= {"envs": ENVS, "horizon": HORIZON, "epochs": EPOCHS, "learner_threads": threads}
    settings |= {"hidden": hidden, "activation": "elu", "minibatch": ENVS * HORIZON // MINIBATCHES}
    train(ours, iterations=rounds + WARM_UPS, callbacks=[take_turns], **settings)
    seconds = [b - a for a, b in itertools.pairwise(marks)][2 * WARM_UPS - 1 :]
    ratios = [b / a for a, b in zip(seconds[::2], seconds[1::2], strict=True)]
    rates = (ENVS * HORIZON / statistics.median(each) for each in (seconds[::2], seconds[1::2]))
    return "{:,.0f} steps a second, and rsl_rl {:,.0f}: {:.2f} ({:.2f} to {:.2f})".format(
        *rates, statistics.median(ratios), min(ratios), max(ratios)
    )


def torch_env(hidden, rounds):
    from with_rsl_rl import Springs

    how = {"env_kwargs": {"device": DEVICE}}
    return beside_rsl_rl(Springs, Springs(ENVS, DEVICE), hidden, rounds, **how)


def quadruped_speed(is_deterministic):
    from plain_walk import PlainWalk
    from with_rsl_rl import TaskOnWarp

    theirs = TaskOnWarp(PlainWalk, ENVS, DEVICE, is_deterministic)
    return beside_rsl_rl(PlainWalk, theirs, LARGE, 7, deterministic_physics=is_deterministic)


def quadruped_learning(seed):
    import plain_walk

    start = time.perf_counter()
    policy = train(plain_walk.PlainWalk, steps=10_000_000, seed=seed).policy
    seconds = time.perf_counter() - start
    error = plain_walk.mean_error(lambda seen: policy.act_batch(seen, deterministic=True))
    return f"an error of {error:.3f} after {seconds:.0f} s"


def cartpole_speed():
    rows = train("CartPole-v1", envs=65_536, iterations=20).metrics
    steps, seconds = (rows[-1][key] - rows[WARM_UPS][key] for key in ("env_steps", "seconds"))
    return f"{steps / seconds:,.0f} steps a second"


def returns(name, steps):
    """Both with their defaults, scored in NumPy."""
    module, _, attribute = name.partition(":")
    env, means = getattr(__import__(module), attribute), []
    for how in ({}, {"engine": "auto", "device": "cpu", "workers": 0}):
        policies = [train(env, steps=steps, seed=seed, **how).policy for seed in (0, 1, 2)]
        means.append([flame_rl.evaluate(x, env, 100, workers=0).mean for x in policies])
    ours, theirs = (", ".join(f"{mean:.3f}" for mean in each) for each in means)
    return f"{ours}, and in NumPy {theirs}: {sum(means[0]) / sum(means[1]):.3f}"


def tests(name):
    command = [sys.executable, "-m", "pytest", f"tests/gpu/{name}.py", "-q", "--numprocesses=6"]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
    print(printed, file=sys.stderr)
    return printed.splitlines()[-1]


ON_A_CPU = {
    "A torch env, 128x128": lambda: torch_env(SMALL, 9),
    "A torch env, 512x256x128": lambda: torch_env(LARGE, 5),
    "Return of the lander": lambda: returns("lander:Lander", 300_000),
    "Return of Chase": lambda: returns("batched_envs:Chase", 100_000),
}
ON_A_GPU = {
    "Tests of rollouts": lambda: tests("test_rollouts_on_a_gpu"),
    "The quadruped's speed": lambda: quadruped_speed(True),
    "The quadruped's speed, not deterministic": lambda: quadruped_speed(False),
    "CartPole's speed": cartpole_speed,
    "Tests of the learner": lambda: tests("test_gpu"),
    **{f"The quadruped, seed {n}": lambda n=n: quadruped_learning(n) for n in (0, 1, 2)},
    "A torch env, 512x256x128": lambda: torch_env(LARGE, 15),
}
ROWS = ON_A_GPU if DEVICE == "cuda" else ON_A_CPU


def measure(name, deadline):
    command = [sys.executable, __file__, "--here", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            printed, _ = process.communicate(timeout=deadline and deadline - time.monotonic())
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, name)
    return json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--results", type=Path, default=records.FOLDER)
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(json.dumps(ROWS[args.here]()))
        return
    records.FOLDER = args.results
    deadline = time.monotonic() + SECONDS_ON_A_GPU if DEVICE == "cuda" else None
    for name in (name for name in ROWS if all(word in name for word in args.words)):
        try:
            result = records.kept(f"device_{DEVICE}", name, lambda x=name: measure(x, deadline))
        except subprocess.TimeoutExpired:
            sys.exit(f"The time ran out in: {name}. Run it again for the rest.")
        except subprocess.CalledProcessError:
            result = "failed"
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
