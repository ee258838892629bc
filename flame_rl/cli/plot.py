"""flame plot"""

from pathlib import Path
from typing import Annotated

import typer

from flame_rl.errors import InputError
from flame_sdk.internal import suggest


def plot(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold them.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="PNG or SVG.")] = Path("curves.png"),
    metric: Annotated[str, typer.Option(metavar="KEY", help="Of metrics.jsonl.")] = "return_mean",
    against: Annotated[
        str, typer.Option(metavar="steps|time|iterations", help="The x axis.")
    ] = "steps",
) -> None:
    """Draw learning curves, with a mean and a band for runs that differ only by seed."""
    from flame_rl.viz import curves

    if against not in curves.AXES:
        raise InputError(f"--against cannot be {against!r}. {suggest(against, curves.AXES)}")
    curves.plot(runs, out, metric, against)
    print(f"The plot is in {out}")
