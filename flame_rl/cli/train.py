"""flame train"""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

import flame_rl
from flame_rl import algorithms
from flame_rl.cli import options


class Command(typer.core.TyperCommand):
    """After an algorithm's name, --help also lists its settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        first = [arg for arg in args[:1] if not arg.startswith("-")]
        named = [arg for arg in args if arg.lower() in algorithms.ALGORITHMS]
        ctx.meta["algorithm"] = next(iter(first + named), None)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if type(error).__name__ != "NoSuchOption":
                raise
            flag = vars(error)["option_name"]
            known = [name for parameter in self.params for name in parameter.opts]
            if not get_close_matches(flag, known, cutoff=0.75):
                vars(error)["possibilities"] = None
                name = flag.lstrip("-")
                if name != "quiet":  # Only `flame_rl.train` takes that, and --set refuses it.
                    vars(error)["message"] += f". If it is a setting, give --set {name}=VALUE."
            raise

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if not (name := ctx.meta.get("algorithm")):
            formatter.write("\nFor an algorithm's settings: flame train ALGORITHM --help\n")
            return
        from flame_rl.cli.settings_help import sections

        for title, rows in sections(name).items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=36)


def train(
    algorithm: options.Algorithm,
    env: options.Env = None,
    wrappers: options.Wrappers = None,
    steps: options.Steps = None,
    iterations: options.Iterations = None,
    stop_return: options.StopReturn = None,
    seed: Annotated[str | None, typer.Option(metavar="S", help="Default: 0.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, if there is one.")
    ] = False,
    init: options.Init = None,
    checkpoint_every: options.CheckpointEvery = None,
    scale: Annotated[
        str | None, typer.Option(metavar="N|auto", help="Use a recipe for this many executors.")
    ] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    workers: options.Workers = None,
    backend: options.Backend = None,
    address: options.Address = None,
) -> None:
    """Train a policy, for a million env steps unless told otherwise."""
    given = options.run_keywords(
        assignments,
        config,
        algorithm=algorithm,
        env=env,
        wrappers=wrappers or None,
        steps=steps,
        iterations=iterations,
        stop_return=stop_return,
        seed=seed,
        init=init,
        scale=scale,
        checkpoint_every=checkpoint_every,
    )
    flame_rl.train(
        **given, out=out, resume=resume, workers=workers, backend=backend, address=address
    )
