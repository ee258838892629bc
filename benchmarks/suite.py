"""Default settings on tasks that they were not made for, beside Stable-Baselines3's.

    scripts/dev python benchmarks/suite.py [--tuning] [--seeds N ...] [--set KEY=VALUE] [WORD ...]

Words choose runs by their algorithm, task and side, as in `ppo Pusher ours`. Each is kept as it
ends, and the tables have those that every side has finished. It installs the tasks and the peer
apart, in benchmarks/results.
"""

import argparse
import ast
import functools
import itertools
import logging
import logging.handlers
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.stats
import uv
from records import FOLDER, kept, table

import flame_rl
from flame_rl.errors import ContractError

PACKAGES = FOLDER / "suite_packages"
NEEDED = "stable-baselines3==2.9.2 shimmy==2.1.0 dm-control==1.0.54 box2d==2.3.10 dm-env dm-tree"
NEEDED += " labmaze lxml wrapt"
sys.path += [str(Path(__file__).with_name("contestants")), str(PACKAGES)]
STEPS = {"ppo": 51_200, "sac": 10_240, "dqn": 51_200, "reinforce": 204_800}
SIDES = {"ppo": ["ours", "sb3", "vecnormalize"], "reinforce": ["ours"]}
EPISODES, MOST_STEPS = 100, 10_000
"""Of a score: that many episodes, or as many as take that many steps."""


def score(name, act):
    from suite_tasks import make

    env, returns, steps = make(name), [], 0
    env.action_space.seed(0)
    while len(returns) < EPISODES and steps < MOST_STEPS:
        (observation, _), total, is_over = env.reset(seed=2 * len(returns) + 10**6 + 1), 0.0, False
        while not is_over:
            action = act(observation) if act else env.action_space.sample()
            observation, reward, terminated, truncated, _ = env.step(action)
            total, steps, is_over = total + float(reward), steps + 1, terminated or truncated
        returns.append(total)
    return statistics.mean(returns)


def ours(algorithm, name, seed, settings):
    from suite_tasks import make

    hints = logging.handlers.BufferingHandler(100)
    logging.getLogger("flame.hints").addHandler(hints)
    how = {"steps": STEPS[algorithm], "seed": seed, "workers": 0, "quiet": True} | settings
    with tempfile.TemporaryDirectory() as out:
        try:
            run = flame_rl.train(algorithm, functools.partial(make, name), out=out, **how)
        except ContractError as error:
            if "NaN" not in str(error):
                raise
            return {"score": score(name, None), "diverged": True}
    mean = score(name, functools.partial(run.policy.act, deterministic=True))
    return {"score": mean, "hints": [record.getMessage() for record in hints.buffer]}


def theirs(algorithm, name, seed, normalizes):
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
    from suite_tasks import make

    torch.set_num_threads(1)
    env = DummyVecEnv([functools.partial(make, name)])
    env = VecNormalize(env) if normalizes else env
    model = getattr(stable_baselines3, algorithm.upper())("MlpPolicy", env, seed=seed, device="cpu")
    model.learn(STEPS[algorithm])

    def act(observation):
        seen = env.normalize_obs(observation) if normalizes else observation
        return model.predict(seen, deterministic=True)[0][()]

    return {"score": score(name, act)}


def measure(algorithm, name, side, seed, settings):
    if side == "ours":
        result = ours(algorithm, name, seed, settings)
    else:
        result = theirs(algorithm, name, seed, normalizes=side == "vecnormalize")
    print(f"{algorithm} {name} {side} {settings or ''} seed {seed}: {result}", flush=True)
    return result


def report(algorithm, results):
    """`results` has, for each task and side, each seed's. The best side's mean counts as 1."""
    sides = SIDES.get(algorithm, ["ours", "sb3"])
    normalized, rows = {side: [] for side in sides}, []
    for name, by_side in results.items():
        random = kept("suite", f"random {name}", functools.partial(score, name, None))
        scores = {side: np.array([x["score"] for x in runs]) for side, runs in by_side.items()}
        span = max(each.mean() for each in scores.values()) - random
        shown = (", ".join(f"{x:,.4g}" for x in scores.get(side, ())) for side in sides)
        rows.append([name, f"{random:,.4g}", *shown])
        if len(scores) == len(sides) and span > 0:
            for side in sides:
                normalized[side].append((scores[side] - random) / span)
            rows[-1].append(f"{normalized['ours'][-1].mean():.2f}")
    print(table([algorithm, "At random", *sides, "Ours, normalized"], rows))
    if normalized["ours"]:
        means = (f"{k} {scipy.stats.trim_mean(x, 0.25, None):.2f}" for k, x in normalized.items())
        print(f"IQM over {len(normalized['ours'])} tasks: {', '.join(means)}")
    runs = [run for by_side in results.values() for run in by_side.get("ours", ())]
    counts = (sum(bool(run.get(key)) for run in runs) for key in ("diverged", "hints"))
    print("Of our {} runs, {} diverged and {} had a hint.\n".format(len(runs), *counts))


def install():
    if not PACKAGES.exists():
        command = [uv.find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--target", PACKAGES]
        subprocess.run([*command, "--python", sys.executable, *NEEDED.split()], check=True)
        sys.path_importer_cache.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--tuning", action="store_true", help="the half that may be tuned on")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--set", action="append", default=[], help="a setting of ours, to tune")
    args = parser.parse_args()
    if args.set and not args.tuning:
        parser.error("Settings may be tried only with --tuning.")
    install()
    from suite_tasks import PUBLISHED, TUNING

    settings = {k: ast.literal_eval(v) for k, _, v in (x.partition("=") for x in args.set)}
    seeds = args.seeds or ([10, 11, 12] if args.tuning else [0, 1, 2])
    for algorithm in STEPS:
        results = {}
        sides = SIDES.get(algorithm, ["ours", "sb3"])
        for task, side in itertools.product(TUNING if args.tuning else PUBLISHED, sides):
            label = f"{algorithm} {task.name} {side}"
            suits = algorithm != ("dqn" if task.is_continuous else "sac")
            if suits and all(word.lower() in label.lower() for word in args.words):
                own = settings if side == "ours" else {}
                run = functools.partial(measure, algorithm, task.name, side, settings=own)
                results.setdefault(task.name, {})[side] = [
                    kept("suite", f"{label} {own} {seed}", functools.partial(run, seed))
                    for seed in seeds
                ]
        if results:
            report(algorithm, results)


if __name__ == "__main__":
    main()
