"""flame train"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

import flame_rl
from flame_rl import algorithms
from flame_rl.cli import options
from flame_rl.errors import InputError


class Command(typer.core.TyperCommand):
    """After an algorithm's name, --help also lists its settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["algorithm"] = args[0] if args and not args[0].startswith("-") else None
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if not (name := ctx.meta.get("algorithm")):
            formatter.write("\nFor an algorithm's settings: flame train ALGORITHM --help\n")
            return
        with formatter.section("Settings for --set (some defaults change with the env's spaces)"):
            formatter.write_dl(_describe(algorithms.find_algorithm(name).Settings), col_max=36)
        from flame_rl.training.run_settings import RunSettings

        with formatter.section("Settings of any run"):
            formatter.write_dl(_describe(RunSettings), col_max=36)


def train(
    algorithm: Annotated[
        str, typer.Argument(help=f"{', '.join(algorithms.ALGORITHMS)}, or module:Class.")
    ],
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="A Gymnasium id, module:id or module:function.")
    ] = None,
    steps: options.Steps = None,
    iterations: options.Iterations = None,
    stop_return: options.StopReturn = None,
    seed: Annotated[str | None, typer.Option(metavar="S", help="Default: 0.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    init: Annotated[
        str | None, typer.Option(metavar="RUN", help="Start from this run's networks.")
    ] = None,
    checkpoint_every: options.CheckpointEvery = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A TOML file of settings. Flags win over it."),
    ] = None,
    assignments: options.Assignments = None,
    workers: options.Workers = None,
    backend: options.Backend = None,
    address: options.Address = None,
) -> None:
    """Train a policy, for a million steps unless told otherwise."""
    from flame_rl.training.settings_file import merge_with_file

    algorithms.name_of(algorithm)
    given = options.keywords(
        assignments,
        algorithm=algorithm,
        env=env,
        steps=steps,
        iterations=iterations,
        stop_return=stop_return,
        seed=seed,
        init=init,
        checkpoint_every=checkpoint_every,
    )
    given = merge_with_file(given, config) if config else given
    if "env" not in given:
        raise InputError("Name an env, as in --env CartPole-v1.")
    flame_rl.train(
        **given, out=out, resume=resume, workers=workers, backend=backend, address=address
    )


def _describe(settings: Any) -> list[tuple[str, str]]:
    from flame_rl.training.parsing import details_of

    defaults, shared = settings(), {field.name for field in dataclasses.fields(flame_rl.Settings)}
    names = sorted((field.name for field in dataclasses.fields(settings)), key=shared.__contains__)
    return [
        (f"{name}={_shown(getattr(defaults, name))}", details_of(settings, name).get("meaning", ""))
        for name in names
    ]


def _shown(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
