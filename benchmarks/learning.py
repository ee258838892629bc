"""Trains with default settings, and reports the final policy's mean over 100 fresh episodes.

    scripts/dev python benchmarks/learning.py [WORD ...] [--plot FILE]

Words choose rows, as in `ppo Hopper`. Delete benchmarks/results/learning to measure again.
"""

import argparse
import functools
import statistics
import tempfile

import numpy as np
from records import kept, table

import flame_rl

SEEDS = (0, 1, 2)
RUNS = [
    ("reinforce", "HalfCheetah-v5", 1_000_000, 800),
    ("reinforce", "Hopper-v5", 500_000, 400),
    ("ppo", "CartPole-v1", 100_000, 475),
    ("ppo", "Acrobot-v1", 100_000, -100),
    ("ppo", "Pendulum-v1", 200_000, -200),
    ("ppo", "HalfCheetah-v5", 1_000_000, 4000),
    ("ppo", "Hopper-v5", 1_000_000, 2400),
    ("ppo", "Walker2d-v5", 1_000_000, 3000),
    ("ppo", "Ant-v5", 1_000_000, 2000),
]


def measure(algorithm, env, steps, seed, workers):
    with tempfile.TemporaryDirectory() as out:
        run = flame_rl.train(
            algorithm, env, steps=steps, seed=seed, out=out, workers=workers, quiet=True
        )
        score = flame_rl.evaluate(run.policy, env, 100, seed, workers=workers).mean
    rows = [row for row in run.metrics if row["return_mean"] is not None]
    print(f"{algorithm} on {env}, seed {seed}: {score:,.1f}", flush=True)
    return {"score": score, "curve": [(row["env_steps"], row["return_mean"]) for row in rows]}


def plot(results, path):
    from matplotlib.figure import Figure

    shown = {(name, env): runs for (name, env), runs in results.items() if env.endswith("-v5")}
    envs = list(dict.fromkeys(env for name, env in shown if name == "ppo"))
    figure = Figure(figsize=(2.8 * len(envs), 2.6), layout="constrained")
    for axes, env in zip(figure.subplots(1, len(envs), squeeze=False)[0], envs, strict=True):
        for seed, run in zip(SEEDS, shown["ppo", env], strict=True):
            steps, returns = np.transpose(run["curve"])
            axes.plot(steps / 1e6, returns, linewidth=1, label=f"seed {seed}")
        axes.set(title=f"PPO on {env}", xlabel="million env steps")
    figure.axes[0].set_ylabel("training return")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--workers", type=int, help="does not change the results")
    parser.add_argument("--plot", metavar="FILE", help="draw PPO's curves on the MuJoCo tasks")
    args = parser.parse_args()
    rows, results = [], {}
    for algorithm, env, steps, target in RUNS:
        name = f"{algorithm} {env} {steps}"
        if all(word.lower() in name.lower() for word in args.words):
            train = functools.partial(measure, algorithm, env, steps, workers=args.workers)
            runs = [kept("learning", f"{name} {s}", functools.partial(train, s)) for s in SEEDS]
            scores = [run["score"] for run in runs]
            figures = [*scores, statistics.mean(scores), target]
            rows.append([algorithm, env, f"{steps:,}", *(f"{x:,.0f}" for x in figures)])
            results[algorithm, env] = runs
    seeds = [f"Seed {seed}" for seed in SEEDS]
    print(table(["Algorithm", "Env", "Steps", *seeds, "Mean", "Target"], rows))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
