"""flame resume"""

import os
from pathlib import Path
from typing import Annotated

import typer

import flame_rl
from flame_rl.cli import options


def resume(
    run: Annotated[Path, typer.Argument(help="The folder of a run or a sweep.")],
    steps: options.Steps = None,
    iterations: options.Iterations = None,
    stop_return: options.StopReturn = None,
    checkpoint_every: options.CheckpointEvery = None,
    seeds: options.Seeds = None,
    assignments: options.Assignments = None,
    workers: options.Workers = None,
    backend: options.Backend = None,
    address: options.Address = None,
) -> None:
    """Continue a run, or a sweep, from its last checkpoints.

    More --steps or --iterations extend a finished one. This imports the modules that the run names.
    """
    from flame_rl.storage.files import SWEEP

    changes = options.keywords(
        assignments,
        steps=steps,
        iterations=iterations,
        stop_return=stop_return,
        checkpoint_every=checkpoint_every,
        seeds=seeds,
    )
    changes |= {"workers": workers, "backend": backend, "address": address}
    if os.path.exists(run.expanduser() / SWEEP):
        from flame_rl.experiments.plan import stored_keywords

        flame_rl.sweep(**stored_keywords(run.expanduser()) | changes, out=run)
    else:
        flame_rl.resume(run, **changes)
