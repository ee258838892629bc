"""Measures training against the number of cores, and on a GPU if there is one, and plots it.

    scripts/dev python benchmarks/cores.py [--plot FILE] [--against COMMIT] [--steps N]

Each run is a process of its own, held to its cores. Steps a second and the driver's CPU time leave
out the first tenth of a run; wall time has all of it. With --against, it compares the recipes with
that commit's defaults instead. Delete benchmarks/results/cores to measure again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from records import kept, table
from same_bits import ROOT, check_out

PROGRAM = """
import json, os, sys, time
cores, arguments = json.loads(sys.argv[1])
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
import flame_rl
marks = []
def mark(run, metrics, episodes):
    clocks = time.monotonic(), time.process_time()
    marks.append((metrics["env_steps"], *clocks, metrics["return_mean"]))
flame_rl.train(**arguments, callbacks=[mark], quiet=True)
print(json.dumps(marks))
"""
PPO = {"algorithm": "ppo", "env": "HalfCheetah-v5"}
SAC = {"algorithm": "sac", "env": "HalfCheetah-v5", "hidden": [256, 256], "minibatch": 256}
SAC |= {"intensity": 256, "warm_up": 0}  # So that compiling falls in the part that is left out.
TARGET = 5000
CORES = len(os.sched_getaffinity(0))


def measure(name, cores, arguments, source=ROOT):
    def run():
        path = os.pathsep.join(str(source / folder) for folder in (".", "runner", "sdk"))
        command, start = (
            [sys.executable, "-c", PROGRAM, json.dumps([cores, arguments])],
            time.monotonic(),
        )
        with tempfile.TemporaryDirectory() as folder:
            printed = subprocess.check_output(
                command, cwd=folder, env=os.environ | {"PYTHONPATH": path}
            )
        wall, marks = time.monotonic() - start, json.loads(printed.splitlines()[-1])
        steps, seconds, cpu = (
            b - a for a, b in zip(marks[len(marks) // 10][:3], marks[-1][:3], strict=True)
        )
        reached = (when - start for _, when, _, score in marks if (score or 0) >= TARGET)
        return {
            "rate": steps / seconds,
            "cpu": 1e6 * cpu / steps,
            "wall": wall,
            "to": next(reached, None),
        }

    return {"name": name, "cores": cores} | kept(
        "cores", f"{name} {cores} {arguments['steps']}", run
    )


def by_cores(steps):
    import torch

    counts = sorted({CORES, *(2**n for n in range(CORES.bit_length()))})
    for label, work in (("PPO", PPO | {"steps": steps}), ("SAC", SAC | {"steps": steps // 100})):
        for cores in counts:
            yield measure(f"{label}, defaults", cores, work)
            yield measure(f"{label}, scale auto", cores, work | {"scale": "auto"})
        if torch.cuda.is_available():
            yield measure(
                f"{label}, scale auto, GPU", CORES, work | {"scale": "auto", "device": "cuda"}
            )


def against(commit, steps):
    with tempfile.TemporaryDirectory() as folder:
        source = check_out(commit, Path(folder))
        yield measure(f"PPO, defaults at {commit}", CORES, PPO | {"steps": steps}, source)
    yield measure("PPO, scale 2", CORES, PPO | {"steps": steps, "scale": 2})
    yield measure("PPO, scale 16", CORES, PPO | {"steps": steps, "scale": 16})


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, label in zip(figure.subplots(1, 2), ("PPO", "SAC"), strict=True):
        for name in dict.fromkeys(
            each["name"] for each in results if each["name"].startswith(label)
        ):
            cores, rates = zip(
                *((x["cores"], x["rate"]) for x in results if x["name"] == name), strict=True
            )
            axes.plot(cores, rates, marker="o", label=name.partition(", ")[2])
        axes.set(
            title=f"{label} on HalfCheetah", xlabel="cores", ylabel="env steps a second", ylim=0
        )
        axes.set_xticks(sorted({each["cores"] for each in results}))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument(
        "--steps", type=int, default=1_000_000, help="of PPO; SAC takes a hundredth"
    )
    args = parser.parse_args()
    results = list(against(args.against, args.steps) if args.against else by_cores(args.steps))
    header = [
        "Run",
        "Cores",
        "Steps a second",
        "Driver's µs a step",
        "Wall seconds",
        f"To {TARGET}",
    ]
    rows = [
        [
            x["name"],
            x["cores"],
            *(f"{x[k]:,.1f}" if x[k] else "" for k in ("rate", "cpu", "wall", "to")),
        ]
        for x in results
    ]
    print(table(header, rows))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
