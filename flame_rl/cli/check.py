"""flame check"""

from typing import Annotated

import typer

import flame_rl
from flame_rl.cli import options


def check(
    algorithm: Annotated[str, typer.Argument(help="The one that would train.")] = "ppo",
    env: options.Env = None,
    wrappers: options.Wrappers = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    workers: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Executors. Default: this process.")
    ] = None,
    backend: options.Backend = None,
    address: options.Address = None,
) -> None:
    """Play a few episodes as training would, and report each guess and each breach."""
    given = options.run_keywords(
        assignments, config, algorithm=algorithm, env=env, wrappers=wrappers or None
    )
    print(report := flame_rl.check(**given, workers=workers, backend=backend, address=address))
    raise typer.Exit(0 if report.ok else 1)
