"""Trains, and reports the final policy's mean over 100 fresh episodes.

    scripts/dev python benchmarks/learning.py [WORD ...] [--plot FILE]

Words choose rows, as in `ppo Hopper`. Delete benchmarks/results/learning to measure again.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from records import kept, table

import flame_rl

sys.path += [str(Path(__file__).resolve().parents[1] / "examples" / x) for x in ("memory", "td3")]
SEEDS = (0, 1, 2)
SPREAD = "mpe2.simple_spread_v4:parallel_env"
DOOR_KEY = "minigrid:MiniGrid-DoorKey-5x5-v0"
BLIND = "blind_pole:BlindPole"


class Run(NamedTuple):
    algorithm: str
    env: str
    steps: int
    target: float | str
    settings: dict | None = None
    seeds: tuple[int, ...] = SEEDS

    def __str__(self):
        changes = "".join(f" {key}={value}" for key, value in (self.settings or {}).items())
        return f"{self.algorithm} {self.env} {self.steps}{changes}"


def until(score, every):
    """Stops once an evaluation reaches the score. One group is the quickest on one core."""
    return {"stop_return": score, "eval_every": every, "eval_episodes": 16, "groups": 1}


ZOO_HOPPER = {"population": 16, "lr": 0.01, "sigma": 0.025, "survival_bonus": 1}
PGPE_HOPPER = {"population": 32, "survival_bonus": 1}
ES_SWIMMER = {"population": 32, "sigma": 0.5, "lr": 0.2}
LSTM = {"memory": "lstm", "sequence": 32}
LIGHT = {"epochs": 4, "hidden": 64}
HUMANOID = {"desired_kl": 0.05, "gamma": 0.98, "log_std": -1.0, "horizon": 256}
HUMANOID |= {"activation": "relu", "minibatch": 512, "epochs": 5}
RUNS = [
    Run("reinforce", "HalfCheetah-v5", 1_000_000, 800),
    Run("reinforce", "Hopper-v5", 500_000, 400),
    Run("ppo", "CartPole-v1", 100_000, 475),
    Run("ppo", "Acrobot-v1", 100_000, -100),
    Run("ppo", "Pendulum-v1", 200_000, -200),
    Run("ppo", "HalfCheetah-v5", 1_000_000, 4000),
    Run("ppo", "Hopper-v5", 1_000_000, 2400),
    Run("ppo", "Walker2d-v5", 1_000_000, 3000),
    Run("ppo", "Ant-v5", 1_000_000, 3800),
    Run("ppo", "Humanoid-v5", 300_000, "", seeds=(0,)),
    Run("ppo", "Humanoid-v5", 300_000, "", {"many_joints": False}, seeds=(0,)),
    Run("ppo", "Humanoid-v5", 5_000_000, 5000, HUMANOID | until(5500, every=25), seeds=(0,)),
    *(
        Run("ppo", f"{env}-v5", 1_000_000, "0.95 of the defaults'", {"scale": scale})
        for scale in (2, 16)
        for env in ("HalfCheetah", "Hopper", "Walker2d")
    ),
    Run("ppo", "HalfCheetah-v5", 300_000, "", {"engine": "gymnasium"}),
    Run("ppo", "HalfCheetah-v5", 300_000, "0.85 of that", {"engine": "gymnasium", "scale": 32}),
    Run("ppo", DOOR_KEY, 100_000, 0.9, {"connectors": "HideKeys(['mission'])"}),
    Run("dqn", "CartPole-v1", 100_000, 475),
    Run("dqn", "CartPole-v1", 50_000, ""),
    Run("sac", "Pendulum-v1", 10_000, -200),
    Run("td3:TD3", "Pendulum-v1", 20_000, -200),
    Run("sac", "HalfCheetah-v5", 100_000, 3500, seeds=(0,)),
    Run("crossq", "HalfCheetah-v5", 100_000, 7000),
    Run("flashsac", "HalfCheetah-v5", 100_000, 8500, {"compile": True}),
    Run("ppo", BLIND, 150_000, 475, LSTM | LIGHT | until(500, every=10)),
    Run("ppo", BLIND, 150_000, "", LSTM | LIGHT),
    Run("ppo", BLIND, 150_000, "under 100", LIGHT),
    Run("r2d2", BLIND, 30_000, 150),
    Run("r2d2", BLIND, 30_000, "under 100", {"memory": "none"}),
    Run("rnnsac", BLIND, 30_000, 150),
    Run("rnnsac", BLIND, 30_000, "under 100", {"memory": "none"}),
    Run("ppo", SPREAD, 50_000, "above random"),
    Run("ars", "HalfCheetah-v5", 6_000_000, 3400, until(3600, every=5)),
    Run("ars", "Hopper-v5", 8_000_000, 3000, until(3150, every=20) | ZOO_HOPPER),
    Run("pgpe", "Hopper-v5", 2_000_000, 2000, until(2400, every=10) | PGPE_HOPPER),
    Run("es", "Swimmer-v5", 2_000_000, 300, until(320, every=8) | ES_SWIMMER),
]


def measure(run, seed, workers):
    with tempfile.TemporaryDirectory() as out:
        how = {"steps": run.steps, "seed": seed, "out": out, "workers": workers, "quiet": True}
        trained = flame_rl.train(run.algorithm, run.env, **how, **run.settings or {})
        unseen = seed + 100 * bool(trained.settings.eval_every)  # Not those that stopped the run.
        score = flame_rl.evaluate(trained.policy, run.env, 100, unseen, workers=workers).mean
    rows = [row for row in trained.metrics if row["return_mean"] is not None]
    print(f"{run}, seed {seed}: {score:,.1f} after {rows[-1]['env_steps']:,} steps", flush=True)
    result = {"score": score, "curve": [(row["env_steps"], row["return_mean"]) for row in rows]}
    result["seconds"] = rows[-1]["seconds"]
    if run.env == SPREAD:
        result["random"] = flame_rl.evaluate(None, run.env, 100, seed, workers=workers).mean
    return result


def summary(scores):
    return ", ".join(f"{score:,.1f}" for score in scores), f"{statistics.mean(scores):,.1f}"


def plot(results, path):
    from matplotlib.figure import Figure

    whole = {key: runs for key, runs in results.items() if len(runs) == len(SEEDS)}
    shown = {(name, env): runs for (name, env), runs in whole.items() if env.endswith("-v5")}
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
    parser.add_argument("--seed", type=int, help="run only this one of each row's seeds")
    args = parser.parse_args()
    rows, results = [], {}
    for run in RUNS:
        if all(word.lower() in str(run).lower() for word in args.words):
            train = functools.partial(measure, run, workers=args.workers)
            seeds = run.seeds if args.seed is None else [args.seed]
            runs = [kept("learning", f"{run} {s}", functools.partial(train, s)) for s in seeds]
            rows.append([run, *summary([each["score"] for each in runs]), run.target])
            if run.env == SPREAD:
                rows.append(["at random", *summary([each["random"] for each in runs]), ""])
            results.setdefault((run.algorithm, run.env), runs)
    print(table(["Run", "By seed", "Mean", "Target"], rows))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
