"""Times a sweep beside the same runs in turn, and counts the steps that a search takes.

    scripts/dev python benchmarks/experiments.py [sweep | search]

Run the first with nothing else running. Load does not change the second.
"""

import subprocess
import sys
import tempfile
import time

from records import kept, table

import flame_rl

SHORT = ["ppo", "--env=CartPole-v1", "--steps=5k"]
TRIALS, STEPS, RATES = 24, 40_000, "log(1e-7, 10)"


def seconds(*commands):
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        for arguments in commands:
            command = [sys.executable, "-m", "flame_rl", *arguments]
            subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def sweep():
    def measure():
        in_turn = seconds(*(["train", *SHORT, f"--seed={seed}"] for seed in range(8)))
        return seconds(["sweep", *SHORT, "--seeds=8", "--out=sweep"]), in_turn

    rounds = [kept("experiments", f"sweep {number}", measure) for number in range(2)]
    rows = [[f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"] for ours, theirs in rounds]
    print(table(["A sweep of 8, s", "8 commands in turn, s", "Ratio"], rows))


def search():
    def measure(seed):
        with tempfile.TemporaryDirectory() as out:
            how = {"vary": {"lr": RATES}, "trials": TRIALS, "steps": STEPS, "seed": seed}
            how["seeds"] = 3
            result = flame_rl.sweep("ppo", "CartPole-v1", out=out, quiet=True, **how)
            fresh = [flame_rl.load_policy(trial.folder) for trial in result.trials[TRIALS:]]
        scores = [flame_rl.evaluate(policy, "CartPole-v1", 100, workers=0).mean for policy in fresh]
        share = sum(trial.env_steps for trial in result.trials) / (TRIALS * STEPS)
        return [seed, result.winner["lr"], f"{share:.2f}", f"{result.score:.0f}", str(scores)]

    rows = [kept("experiments", f"search {s}", lambda s=s: measure(s)) for s in (0, 10, 20)]
    print(table(["Seed", "Winner", "Share of the steps", "Its score", "Over 100 episodes"], rows))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("sweep", "search"):
        {"sweep": sweep, "search": search}[name]()
