"""Trains every algorithm and mode at a commit and at the working tree, and compares the bits.

    scripts/dev python benchmarks/same_bits.py COMMIT [MODE ...] [--lr-factor X]

The exit code is 1 if any mode's weights or metrics differ. With --lr-factor 1.001 the working tree
trains at other learning rates, and every mode must then differ.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.numpy

ROOT = Path(__file__).resolve().parents[1]


def check_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git cannot read {commit}. Name a commit of this repository.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def train_modes(source, out, arguments):
    """Runs the working tree's modes on the library in `source`."""
    out.mkdir()
    path = os.pathsep.join(str(source / name) for name in (".", "runner", "sdk"))
    command = [sys.executable, ROOT / "tests/training_modes.py", out, *arguments]
    printed = subprocess.check_output(
        command, cwd=out, env=os.environ | {"PYTHONPATH": path}, text=True
    )
    imported = Path(printed.splitlines()[-1])
    assert imported == source / "flame_rl", f"{imported} was imported in place of {source}"


def weights(run):
    tensors = safetensors.numpy.load_file(run / "policy.safetensors")
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def metrics(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in rows]


def differences(before, after):
    """The weights that differ, and the first iteration at which a metric of `before` does."""
    ours, theirs = weights(before), weights(after)
    found = []
    if changed := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        found.append(f"{len(changed)} of {len(ours)} tensors")
    for old, new in zip(metrics(before), metrics(after), strict=True):
        if keys := [key for key, value in old.items() if key not in new or new[key] != value]:
            return [*found, f"{keys[0]} from iteration {old['iteration']}"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit")
    parser.add_argument("modes", nargs="*", help="of tests/training_modes.py; default: all")
    parser.add_argument("--lr-factor", default="1", help="scales the working tree's learning rates")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        scratch = Path(name).resolve()
        sources = check_out(options.commit, scratch / "source"), ROOT
        outs = scratch / "before", scratch / "after"
        arguments = options.modes, [*options.modes, f"--lr-factor={options.lr_factor}"]
        list(threads.map(train_modes, sources, outs, arguments))
        modes = sorted(config.parent.name for config in outs[0].glob("*/config.toml"))
        found = {mode: differences(outs[0] / mode, outs[1] / mode) for mode in modes}
    for mode, parts in found.items():
        print(f"{mode:<24}{'DIFFERS: ' + ', '.join(parts) if parts else 'same bits'}")
    differing = sum(map(bool, found.values()))
    print(f"{differing} of {len(modes)} modes differ from {options.commit}.")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
