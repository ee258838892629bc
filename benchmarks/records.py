"""Keeps each finished result in benchmarks/results, so that a long set can be run in parts."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "results"


def kept(kind, name, measure):
    """The stored result of this name, or else what `measure` returns, once it is stored."""
    path = FOLDER / kind / (re.sub(r"[^\w.=-]+", "_", name) + ".json")
    if not path.exists():
        result = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
