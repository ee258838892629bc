"""Runs contestants in turn, each in a process of its own, and keeps what they measured."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import uv
from contestants.protocol import CORES, MARK
from records import FOLDER, kept

from flame_runner.provision.indexes import index_variables

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))


@dataclass
class Contestant:
    name: str
    script: str
    variants: list[dict] = field(default_factory=lambda: [{}])
    """Ways to set it up. Each gets a short trial, and the fastest is the one that is measured."""

    def run(self, function, arguments):
        is_peer = self.script.startswith("with_")
        python = peers_python() if is_peer else sys.executable
        command = [
            python,
            HERE / "contestants" / f"{self.script}.py",
            function,
            json.dumps(arguments),
        ]
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            if self.script == "with_rllib" or arguments.get("backend") == "ray":
                from ray_clusters import Cluster

                cluster = stack.enter_context(Cluster(arguments.get("workers", CORES), python))
                process = cluster.popen(*command, cwd=folder, variables=threads, **pipes)
            else:
                process = subprocess.Popen(command, cwd=folder, env=os.environ | threads, **pipes)
            output = process.communicate()[0]
        if MARK not in output:
            sys.exit(f"{self.name} failed at {function} with {arguments}:\n{output[-3000:]}")
        result = json.loads(output.rpartition(MARK)[2].partition("\n")[0])
        print(f"{self.name} {function} {arguments}: {result}", file=sys.stderr, flush=True)
        return result

    def fastest(self, function, arguments):
        if len(self.variants) == 1:
            return self.variants[0]
        trial = arguments | {"seconds": 1}
        return max(self.variants, key=lambda variant: self.run(function, trial | variant))


def heat(name, function, arguments, contestants, rounds):
    """Each contestant's figures by its name, from rounds in which they take turns."""

    def measure():
        chosen = {c.name: c.fastest(function, arguments) for c in contestants}
        figures = {c.name: [] for c in contestants}
        for _ in range(rounds):
            for c in contestants:
                figures[c.name].append(c.run(function, arguments | chosen[c.name]))
        return {"figures": figures, "variants": chosen}

    return kept("speed", name, measure)["figures"]


def spread(figures):
    return f"{statistics.median(figures):,.0f} ({min(figures):,.0f} to {max(figures):,.0f})"


@functools.cache
def peers_python():
    folder = FOLDER / "peers"
    variables = os.environ | index_variables()
    for arguments in (
        ["venv", "--allow-existing", "--python", sys.executable, folder],
        ["pip", "install", "--python", folder, "--compile-bytecode", "-r", HERE / "peers.txt"],
    ):
        subprocess.run([uv.find_uv_bin(), "--quiet", *arguments], env=variables, check=True)
    return str(folder / "bin" / "python")
