"""flame resume"""

from pathlib import Path
from typing import Annotated

import typer

import flame_rl
from flame_rl.cli import options


def resume(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    steps: options.Steps = None,
    iterations: options.Iterations = None,
    stop_return: options.StopReturn = None,
    checkpoint_every: options.CheckpointEvery = None,
    assignments: options.Assignments = None,
    workers: options.Workers = None,
    backend: options.Backend = None,
    address: options.Address = None,
) -> None:
    """Continue a run from its last checkpoint.

    More --steps or --iterations extend a finished one. This imports the modules that the run names.
    """
    changes = options.keywords(
        assignments,
        steps=steps,
        iterations=iterations,
        stop_return=stop_return,
        checkpoint_every=checkpoint_every,
    )
    flame_rl.resume(run, workers=workers, backend=backend, address=address, **changes)
