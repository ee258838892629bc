"""Measures how much there is to read: the source's length, and the files of one PPO iteration.

    scripts/dev python benchmarks/size.py [COMMIT] [--files]

Lines leave out blank ones, comments and docstrings. The files are those of the three packages in
which any function is called during one iteration of PPO on Acrobot with one executor: on any thread
of the driver, or on the executor.
"""

import argparse
import ast
import io
import os
import subprocess
import sys
import tempfile
import tokenize
from pathlib import Path

from same_bits import ROOT, check_out

PACKAGES = ("flame_rl", "sdk/flame_sdk", "runner/flame_runner")
LAYOUT = {tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT}

TRACER = """
import os, sys, threading
seen = set()
def trace(frame, *_):
    name = frame.f_code.co_filename
    if name not in seen and os.path.exists(os.environ["TRACE"] + "/on"):
        seen.add(name)
        with open(os.environ["TRACE"] + "/files", "a") as file:
            print(os.path.realpath(name), file=file)
sys.settrace(trace)
threading.settrace(trace)
"""
TRAIN = """
import pathlib, flame_rl
def switch(run, metrics, episodes):
    on = pathlib.Path("on")
    on.touch() if metrics["iteration"] == 2 else on.unlink(missing_ok=True)
flame_rl.train("ppo", "Acrobot-v1", iterations=4, workers=1, callbacks=[switch])
"""


def code_size(path):
    """Its lines and its tokens."""
    text = path.read_text()
    statements = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Expr))
    prose = {(n.lineno, n.col_offset) for n in statements if isinstance(n.value, ast.Constant)}
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    code = [t for t in tokens if t.string and t.type not in LAYOUT and t.start not in prose]
    return len({line for t in code for line in range(t.start[0], t.end[0] + 1)}), len(code)


def traced_files(source, scratch):
    (scratch / "sitecustomize.py").write_text(TRACER)
    folders = [scratch, *((source / package).parent for package in PACKAGES)]
    variables = os.environ | {"TRACE": str(scratch), "PYTHONPATH": ":".join(map(str, folders))}
    subprocess.check_output([sys.executable, "-c", TRAIN], cwd=scratch, env=variables)
    files = map(Path, set((scratch / "files").read_text().splitlines()))
    return sorted(file.relative_to(source) for file in files if is_ours(file, source))


def is_ours(file, source):
    return any(file.is_relative_to(source / package) for package in PACKAGES)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit", nargs="?", help="default: the working tree")
    parser.add_argument("--files", action="store_true", help="list the iteration's files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        source = check_out(options.commit, scratch / "source") if options.commit else ROOT
        for package in PACKAGES:
            sizes = list(map(code_size, (source / package).rglob("*.py")))
            lines, tokens = map(sum, zip(*sizes, strict=True))
            print(f"{package}: {len(sizes)} files, {lines:,} lines, {tokens:,} tokens")
        files = traced_files(source, scratch)
    print(f"One PPO iteration: {len(files)} files", *files * options.files, sep="\n  ")


if __name__ == "__main__":
    main()
