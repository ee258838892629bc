"""Measures the Flame back end beside the local one, and beside Flame's own example.

    FLAME_HOME=FOLDER scripts/dev python benchmarks/on_flame.py FLAMES_SOURCE/examples/rl/basic

It starts the installation's servers in a network namespace. Run it with nothing else running.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from heats import Contestant, heat, spread
from records import kept, table
from speed import CORES, ROUNDS, ratio

from bare_nodes import folder_of_wheels  # isort: skip
from flame_clusters import RealFlame, why_no_flame  # isort: skip


def rows(cluster, example):
    ours = Contestant("ours", "ours", [{"backend": "flame"}], cluster=cluster)
    theirs = Contestant("Flame's example", "flames_example", [example], cluster=cluster)
    local = Contestant("the local back end", "ours")
    for name, function, arguments, other in (
        ("CartPole", "collection", {"env": "CartPole-v1", "envs": 1024}, theirs),
        ("Own loop", "own_loop", {"env": "CartPole-v1", "envs": 100, "episodes": 100}, theirs),
        ("HalfCheetah", "collection", {"env": "HalfCheetah-v5", "envs": 32 * CORES}, local),
    ):
        a, b = heat(f"On Flame, {name}", function, arguments, [ours, other], ROUNDS).values()
        yield name, spread(a), other.name, spread(b), f"{ratio(a, b):.2f}"

    def start_up():
        entries = (ours, {"backend": "flame"}), (theirs, example), (local, {"backend": "local"})
        return [[who.run("first_episode", how) for who, how in entries] for _ in range(5)]

    first, *others = (
        f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        for seconds in zip(*kept("speed", "On Flame, start-up", start_up), strict=True)
    )
    for other, seconds in zip((theirs, local), others, strict=True):
        yield "Seconds to the first episode", first, other.name, seconds, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("example", type=Path)
    example = {"example": str(parser.parse_args().example.resolve())}
    if reason := why_no_flame():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as scratch:
        wheels = folder_of_wheels(Path(scratch, "wheels"), "setuptools")
        variables = {"UV_FIND_LINKS": str(wheels), "UV_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        with RealFlame(cpus=2 * CORES, variables=variables) as cluster:  # Room for both sides.
            found = list(rows(cluster, example))
    print(table(["Work", "Ours", "Against", "Theirs", "Ratio"], found))


if __name__ == "__main__":
    main()
