"""flame compare"""

import sys
from pathlib import Path
from typing import Annotated

import typer

import flame_rl
from flame_rl.cli import options
from flame_rl.errors import InputError


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold them.")],
    metric: Annotated[str, typer.Option(metavar="KEY", help="Of metrics.jsonl.")] = "return_mean",
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="Give the steps and seconds to reach this.")
    ] = None,
    minimize: options.Minimize = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Compare runs, in groups that differ only by seed, and say whether the seeds can tell."""
    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    result = flame_rl.compare(runs, metric=metric, threshold=threshold, minimize=minimize)
    if as_csv:
        print(result.to_csv(), end="")
        sys.stderr.writelines(f"{note}\n" for note in result.notes)
    else:
        print(result.to_json() if as_json else result)
