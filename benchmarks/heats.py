"""Runs contestants in turn, each in a process of its own, and keeps what they measured."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import uv
from contestants.protocol import CORES, MARK
from records import FOLDER, kept

from flame_runner.provision.indexes import pip_settings

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
TURN_SECONDS = 1
SETTLE_SECONDS = 0.15
"""After a turn, for rollouts that are still in flight."""


@dataclass
class Contestant:
    name: str
    script: str
    variants: list[dict] = field(default_factory=lambda: [{}])
    """Ways to set it up. Each gets a short trial, and the fastest is the one that is measured."""
    copies: int = 1
    """How many of it run side by side. Their rates are summed."""
    source: Path = HERE.parent
    """The checkout that it runs from."""
    cluster: object = None
    """A running cluster that it shares with others."""

    def run(self, function, arguments):
        """The result of a function that takes no turns."""
        with Entry(self, function, arguments) as entry:
            return entry.results()[0]

    def fastest(self, function, arguments, stack):
        """Its best variant, warmed up and waiting for a turn."""
        entries = [stack.enter_context(Entry(self, function, arguments | v)) for v in self.variants]
        for entry in entries:
            entry.results()
        if len(entries) > 1:
            trials = zip(*([entry.turn() for entry in entries] for _ in range(2)), strict=True)
            speeds = dict(zip(entries, map(max, trials), strict=True))
            entries.sort(key=speeds.get, reverse=True)
        for entry in entries[1:]:
            entry.close()
        return entries[0]


class Entry(contextlib.ExitStack):
    """A contestant's running processes."""

    def __init__(self, contestant, function, arguments):
        super().__init__()
        self.arguments, self._label = arguments, f"{contestant.name} {function} {arguments}"
        python = peers_python() if contestant.script.startswith("with_") else sys.executable
        script = contestant.source / "benchmarks/contestants" / f"{contestant.script}.py"
        command = [python, script, function, json.dumps(arguments)]
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        if contestant.source != HERE.parent:
            folders = (contestant.source / name for name in (".", "runner", "sdk"))
            threads["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        options |= {"text": True, "cwd": self.enter_context(tempfile.TemporaryDirectory())}
        if contestant.cluster:
            start = functools.partial(contestant.cluster.popen, *command, variables=threads)
        elif (
            contestant.script in ("with_rllib", "with_evotorch")
            or arguments.get("backend") == "ray"
        ):
            from ray_clusters import Cluster

            cluster = self.enter_context(Cluster(arguments.get("workers", CORES), python))
            start = functools.partial(cluster.popen, *command, variables=threads)
        else:
            start = functools.partial(subprocess.Popen, command, env=os.environ | threads)
        self._processes = [start(**options) for _ in range(contestant.copies)]
        for process in self._processes:
            self.callback(process.communicate)  # The end of its input ends its turns.

    def turn(self, seconds=TURN_SECONDS):
        for process in self._processes:
            print(seconds, file=process.stdin, flush=True)
        speed = sum(self.results())
        time.sleep(SETTLE_SECONDS)
        print(f"{self._label}: {speed:,.0f}", file=sys.stderr, flush=True)
        return speed

    def results(self):
        return [self._result(process) for process in self._processes]

    def _result(self, process):
        output = ""
        for line in process.stdout:
            if MARK in line:
                return json.loads(line.rpartition(MARK)[2])
            output += line
        sys.exit(f"{self._label} failed:\n{output[-3000:]}")


def heat(name, function, arguments, contestants, rounds, seconds=TURN_SECONDS):
    """Each contestant's rates by its name. All start first, so that a round's turns lie close."""

    def measure():
        with contextlib.ExitStack() as stack:
            entries = {c.name: c.fastest(function, arguments, stack) for c in contestants}
            figures = {who: [] for who in entries}
            for _ in range(rounds):
                for who, entry in entries.items():
                    figures[who].append(entry.turn(seconds))
        return {"figures": figures, "variants": {k: e.arguments for k, e in entries.items()}}

    return kept("speed", name, measure)["figures"]


def spread(figures):
    return f"{statistics.median(figures):,.0f} ({min(figures):,.0f} to {max(figures):,.0f})"


@functools.cache
def peers_python():
    folder = FOLDER / "peers"
    links = ",".join(pip_settings().get("find-links", ()))  # As for a CPU wheel of torch.
    variables = os.environ | ({"UV_FIND_LINKS": links} if links else {})
    for arguments in (
        ["venv", "--allow-existing", "--python", sys.executable, folder],
        ["pip", "install", "--python", folder, "--compile-bytecode", "-r", HERE / "peers.txt"],
    ):
        subprocess.run([uv.find_uv_bin(), "--quiet", *arguments], env=variables, check=True)
    return str(folder / "bin" / "python")
