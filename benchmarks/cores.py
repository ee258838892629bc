"""Measures training against the number of cores, and predicts it for larger machines.

    scripts/dev python benchmarks/cores.py [--plot FILE] [--seconds N] [--rounds N] [WORD ...]
    scripts/dev python benchmarks/cores.py --race SCALE [--rounds SEEDS] [WORD ...]

Each run is a process of its own, held to its cores, and a row's runs take turns. Steps a second and
the driver's CPU time leave out start-up and the first iterations. Words choose rows. Run it with
nothing else running, and delete benchmarks/results/cores to measure again.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from records import kept, table

CORES = len(os.sched_getaffinity(0))
COUNTS = sorted({CORES, *(2**n for n in range(CORES.bit_length()))})
WARM_UP_ITERATIONS = 3
CHEETAH = {"algorithm": "ppo", "env": "HalfCheetah-v5"}
QUADRUPED = {"algorithm": "ppo", "env": "plain_walk:PlainWalk", "hidden": [256, 128]}
SAC = {"algorithm": "sac", "env": "HalfCheetah-v5", "hidden": [256, 256], "minibatch": 256}
SAC |= {"intensity": 256, "warm_up": 0}  # So that compiling falls in the part that is left out.
ROWS = {
    "PPO on HalfCheetah, defaults": CHEETAH,
    "PPO on HalfCheetah, scale=2": CHEETAH | {"scale": 2},
    "PPO on HalfCheetah, scale=16": CHEETAH | {"scale": 16},
    "PPO on the quadruped": QUADRUPED,
    "PPO on the quadruped, shards=2": QUADRUPED | {"shards": 2},
    "PPO on the quadruped, scale=16": QUADRUPED | {"scale": 16},
    "SAC on HalfCheetah, defaults": SAC,
    "SAC on HalfCheetah, scale=auto": SAC | {"scale": "auto"},
}
if CORES > 2:
    ROWS["PPO on HalfCheetah, scale=auto"] = CHEETAH | {"scale": "auto"}
    ROWS["PPO on the quadruped, scale=auto"] = QUADRUPED | {"scale": "auto"}


RACES = {
    "HalfCheetah, to a return of 5,000": CHEETAH | {"steps": 2_000_000, "stop_return": 5000},
    "The quadruped, 1M steps": {"algorithm": "ppo", "env": QUADRUPED["env"], "steps": 1_000_000},
}


class Measured(Exception):
    """Ends a run."""


def train_here(cores, seconds, arguments):
    """Prints steps a second and, for a step, this process's CPU seconds and exchanges."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import flame_rl
    from flame_rl.nn.collectives import Round
    from flame_rl.training.progress import ProgressDisplay

    marks, sizes, begin_round = [], [], Round.__init__

    def count(self, contributions):
        sizes.append(getattr(contributions[0].value, "size", 0))
        begin_round(self, contributions)

    def mark(display, row, done):  # A callback would have the shards send their steps.
        if row["iteration"] >= WARM_UP_ITERATIONS:
            marks.append((row["env_steps"], time.monotonic(), time.process_time(), len(sizes)))
            if marks[-1][1] - marks[0][1] > seconds:
                raise Measured

    ProgressDisplay.report = mark
    Round.__init__ = count
    with contextlib.suppress(Measured):
        flame_rl.train(**arguments, steps=1_000_000, quiet=True)
    steps, wall, cpu, rounds = (b - a for a, b in zip(marks[0], marks[-1], strict=True))
    found = {"rate": steps / wall, "cpu": cpu / steps, "exchanges": rounds / steps}
    print(json.dumps(found | {"values": int(statistics.mean(sizes or [0]))}))


def race(name, seed, scale):
    """The wall time of a whole run, from its first executor on, and what its policy scores."""
    os.environ["PYTHONPATH"] = str(Path(__file__).with_name("contestants"))
    sys.path.append(os.environ["PYTHONPATH"])
    import plain_walk

    import flame_rl

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        policy = flame_rl.train(**RACES[name], seed=seed, scale=scale, out=out, quiet=True).policy
    seconds = time.monotonic() - start
    if "quadruped" in name:
        error = plain_walk.mean_error(lambda seen: policy.act_batch(seen, deterministic=True))
        return f"{seconds:.0f} s, error {error:.3f}"
    return f"{seconds:.0f} s, return {flame_rl.evaluate(policy, CHEETAH['env'], 100).mean:,.0f}"


def exchange_seconds(shards, values, count=2000):
    """Of one exchange and its sum, between two processes that each bring half of the shards."""
    import numpy as np

    from flame_rl.nn.collectives import Contribution, Round
    from flame_rl.shards.exchange import SharedMemoryExchange, listen

    own = [Contribution("", 1, np.ones(values, np.float32)) for _ in range(shards // 2)]

    def take_part(rank):
        exchange = SharedMemoryExchange(rank, listeners[rank], locations, 10)
        start = time.perf_counter()
        for _ in range(count):
            assert Round(exchange.all_gather(own, 10)).mean[0] == 1
        return (time.perf_counter() - start) / count

    with tempfile.TemporaryDirectory() as folder:
        ends = []
        for rank in range(2):
            os.environ["FLAME_SCRATCH"] = f"{folder}/{rank}"
            ends.append(listen())
        listeners, locations = zip(*ends, strict=True)
        peer = multiprocessing.get_context("fork").Process(target=take_part, args=[1])
        peer.start()
        seconds = take_part(0)
        peer.join()
    return seconds


def prediction(name, rounds):
    """With a core for each shard, of which none is ever slower than the others."""
    shards = ROWS[name].get("shards") or ROWS[name]["scale"]
    step, driver = 1 / median(rounds, 0, "rate"), median(rounds, -1, "cpu")
    exchange = exchange_seconds(shards, rounds[0][0]["values"])
    seconds = step / shards + driver + median(rounds, 0, "exchanges") * exchange
    return [name, f"{1e6 * step:.0f}", f"{1e6 * exchange:.0f}", shards, f"{1 / seconds:,.0f}"]


def measure(cores, seconds, arguments):
    command = [sys.executable, __file__, "--here", json.dumps([cores, seconds, arguments])]
    path = {"PYTHONPATH": str(Path(__file__).with_name("contestants"))}
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output(command, cwd=folder, env=os.environ | path)
    return json.loads(printed.splitlines()[-1])


def row(name, seconds, rounds):
    """For each round, the result on each count of cores. One core needs no executor."""

    def one_round():
        alone = measure(1, seconds, ROWS[name] | {"workers": 0})
        return [alone, *(measure(cores, seconds, ROWS[name]) for cores in COUNTS[1:])]

    return [kept("cores", f"{name} {number}", one_round) for number in range(rounds)]


def median(rounds, index, key):
    return statistics.median(each[index][key] for each in rounds)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, rounds in results.items():
        rates = [median(rounds, index, "rate") for index in range(len(COUNTS))]
        axes.plot(COUNTS, [rate / rates[0] for rate in rates], marker="o", label=name)
    axes.set(xlabel="cores", ylabel="speed, as a multiple of one core's", xticks=COUNTS, ylim=0)
    axes.legend(frameon=False, fontsize=7)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--seconds", type=float, default=10, help="measured in each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--race", metavar="SCALE", help="time whole runs, as with --race auto")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        train_here(*json.loads(args.here))
        return
    if args.race:
        for name in (name for name in RACES if all(word in name for word in args.words)):
            for seed in range(args.rounds):
                run = functools.partial(race, name, seed, args.race)
                print(f"{name}, seed {seed}:", kept("cores", f"{name} {args.race} {seed}", run))
        return
    names = [name for name in ROWS if all(word in name for word in args.words)]
    results, lines = {name: row(name, args.seconds, args.rounds) for name in names}, []
    for name, rounds in results.items():
        rates = (f"{median(rounds, index, 'rate'):,.0f}" for index in range(len(COUNTS)))
        ratios = ", ".join(f"{each[-1]['rate'] / each[0]['rate']:.2f}" for each in rounds)
        lines.append([name, *rates, ratios, f"{1e6 * median(rounds, -1, 'cpu'):,.1f}"])
    header = ["Run", *(f"On {cores}" for cores in COUNTS), "Ratio, by round", "Driver's µs a step"]
    print(table(header, lines))
    sharded = [name for name in names if name.endswith(("=2", "=16"))]
    header = ["Run", "A step, µs", "An exchange, µs", "Cores", "Predicted steps a second"]
    print(table(header, [prediction(name, results[name]) for name in sharded]))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
