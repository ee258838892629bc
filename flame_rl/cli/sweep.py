"""flame sweep"""

from pathlib import Path
from typing import Annotated

import typer

import flame_rl
from flame_rl.cli import options
from flame_rl.errors import InputError


def sweep(
    algorithm: options.Algorithm,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Holds the runs, and continues them.")],
    env: options.Env = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUES",
            help="Such as 'lr=[1e-4,1e-3]' or 'env_kwargs.g=[8,10]'; with --trials, also log(A,B), "
            "uniform(A,B) or int(A,B). Repeat for more.",
        ),
    ] = None,
    seeds: options.Seeds = None,
    trials: Annotated[
        str | None,
        typer.Option(metavar="N", help="Search with this many, and stop weak ones early."),
    ] = None,
    objective: Annotated[
        str, typer.Option(metavar="KEY", help="The metric that a search ranks by.")
    ] = "return_mean",
    minimize: options.Minimize = False,
    wrappers: options.Wrappers = None,
    steps: options.Steps = None,
    iterations: options.Iterations = None,
    stop_return: options.StopReturn = None,
    seed: Annotated[
        str | None, typer.Option(metavar="S", help="The first seed. Default: 0.")
    ] = None,
    init: options.Init = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    workers: options.Workers = None,
    backend: options.Backend = None,
    address: options.Address = None,
) -> None:
    """Train over seeds, a grid or a search, with a run on each executor."""
    from flame_rl.naming import calls
    from flame_rl.training.parsing import by_name

    for text in (text for text in vary or () if not all(text.partition("="))):
        raise InputError(f"--vary takes KEY=VALUES, such as 'lr=[1e-4,1e-3]', not {text!r}.")
    axes = by_name(text.partition("=")[::2] for text in vary or ())
    limits = {"steps": steps, "iterations": iterations, "stop_return": stop_return}
    env = env or next(iter(calls.split(axes.get("env", ""))), None)
    flags = {"algorithm": algorithm, "env": env, "wrappers": wrappers or None, "seed": seed}
    given = options.run_keywords(assignments, config, **flags, **limits, init=init)
    own = {"vary": axes, "seeds": seeds, "trials": trials, "objective": objective}
    for name in own.keys() & given.keys():
        raise InputError(f"{name} is not a setting. Give it as --{name}.")
    given |= {"minimize": True} if minimize else {}
    flame_rl.sweep(**given, **own, out=out, workers=workers, backend=backend, address=address)  # type: ignore[arg-type]
