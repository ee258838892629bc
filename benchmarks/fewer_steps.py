"""Learning from datasets, demonstrations and goals. Scores are over 100 fresh episodes.

    scripts/dev python benchmarks/fewer_steps.py [WORD ...] [--seeds N ...]

Words choose rows, as in `maze`. Delete benchmarks/results/fewer_steps to measure again.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from records import kept, table

import flame_rl

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "goals"))
HERE = {"workers": 0}
MAZE = {"env": "gymnasium_robotics:PointMaze_UMaze-v3", "env_kwargs": {"continuing_task": False}}
UNTIL_SOLVED = {"steps": 100_000, "stop_return": 1, "eval_every": 50, "eval_episodes": 30}
BITS = {"env": "bit_flip:BitFlip"}


def train(algorithm, **how):
    with tempfile.TemporaryDirectory() as out:
        return flame_rl.train(algorithm, **how, **HERE, out=out, quiet=True)


def score(policy, seed, **env):
    """On other episodes than those of any dataset, or of an evaluation in training."""
    return flame_rl.evaluate(policy, **env, episodes=100, seed=seed + 100, **HERE)


def cheetah(seed):
    env = {"env": "HalfCheetah-v5"}
    expert = train("ppo", **env, steps=1_000_000, seed=seed).policy
    data = flame_rl.collect(**env, policy=expert, episodes=50, seed=seed, **HERE)
    clone = train("bc", **env, data=data, steps=10_000, seed=seed).policy
    return {"PPO": score(expert, seed, **env).mean, "bc": score(clone, seed, **env).mean}


def pendulum(seed):
    env = {"env": "Pendulum-v1"}
    expert = train("sac", **env, steps=10_000, seed=seed).policy
    data = [
        *flame_rl.collect(**env, policy=None, episodes=180, seed=seed, **HERE),
        *flame_rl.collect(**env, policy=expert, episodes=20, seed=seed + 50, **HERE),
    ]
    runs = {x: train(x, **env, data=data, steps=20_000, seed=seed) for x in ("iql", "bc")}
    policies = {"SAC": expert} | {name: run.policy for name, run in runs.items()}
    return {name: score(policy, seed, **env).mean for name, policy in policies.items()}


def push_along(obs):
    return np.float32([1 if obs[1] > 0 else -1])


def mountain(seed):
    env = {"env": "MountainCarContinuous-v0"}
    demos = flame_rl.collect(**env, policy=push_along, episodes=20, seed=seed, **HERE)
    policies = {"the controller": push_along}
    for name, given in {"with demos": {"demos": demos}, "without": {}}.items():
        policies[name] = train("sac", **env, **given, steps=20_000, seed=seed).policy
    return {name: score(policy, seed, **env).mean for name, policy in policies.items()}


def goals(algorithm, env, settings, seed):
    found = {}
    for name, her in {"with her": True, "without": False}.items():
        run = train(algorithm, **env, **settings, her=her, seed=seed)
        found[f"{name}, % success"] = 100 * score(run.policy, seed, **env).success_rate
        found[f"{name}, steps"] = run.metrics[-1]["env_steps"]
    return found


ROWS = {
    "cheetah": cheetah,
    "pendulum": pendulum,
    "mountain": mountain,
    "bits": functools.partial(goals, "dqn", BITS, {"steps": 12_000}),
    "maze": functools.partial(goals, "sac", MAZE, UNTIL_SOLVED),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", default=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, rows = parser.parse_args(), []
    for word in args.words:
        measure = ROWS[word]
        runs = [
            kept("fewer_steps", f"{word} {x}", functools.partial(measure, x)) for x in args.seeds
        ]
        for name in runs[0]:
            scores = [run[name] for run in runs]
            rows.append([word, name, *(f"{x:,.1f}" for x in (*scores, statistics.mean(scores)))])
    print(table(["Task", "Measure", *(f"Seed {seed}" for seed in args.seeds), "Mean"], rows))


if __name__ == "__main__":
    main()
