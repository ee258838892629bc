"""Options that several verbs share."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import typer

from flame_rl import algorithms
from flame_rl.errors import InputError

Algorithm = Annotated[
    str, typer.Argument(help=f"{', '.join(algorithms.ALGORITHMS)}, or module:Class.")
]
Init = Annotated[str | None, typer.Option(metavar="RUN", help="Start from this run's networks.")]
Seeds = Annotated[
    str | None,
    typer.Option(
        metavar="N", help="Of a sweep: for each point, or for a search's winner. At first 5."
    ),
]
Minimize = Annotated[bool, typer.Option("--minimize", help="Less of the metric is better.")]
Workers = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Executors; 0 runs in one process. Default: the cores."),
]
Backend = Annotated[str | None, typer.Option(metavar="NAME", help="local, ray or flame.")]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The cluster's address.")]
Env = Annotated[
    str | None,
    typer.Option(metavar="ID", help="A Gymnasium id, atari:GAME, module:Class or module:function."),
]
Wrappers = Annotated[
    list[str] | None,
    typer.Option(
        "--wrapper",
        metavar="NAME(ARGS)",
        help="One of Gymnasium's, or module:Class, with any arguments. Repeat for more.",
    ),
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A TOML file of settings. Flags win over it.")
]
Steps = Annotated[
    str | None,
    typer.Option(metavar="N", help="Env steps in all, such as 1M. Offline, gradient steps."),
]
Iterations = Annotated[str | None, typer.Option(metavar="N", help="Iterations in all.")]
StopReturn = Annotated[str | None, typer.Option(metavar="R", help="Stop at this mean return.")]
CheckpointEvery = Annotated[
    str | None, typer.Option(metavar="N", help="Iterations between checkpoints. Default: by time.")
]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="best|N", help="Default: the latest policy.")
]
AllowImports = Annotated[
    bool, typer.Option("--allow-imports", help="Import the modules that the run names.")
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting. Repeat for more.")
]


def keywords(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The flags that were given and the `--set` pairs, each at most once."""
    from flame_rl.training.config import FLAGS_ONLY
    from flame_rl.training.parsing import by_name

    pairs = [(name, value) for name, value in flags.items() if value is not None]
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, such as lr=3e-4, not {assignment!r}.")
        if key.strip() in (*FLAGS_ONLY, "folder"):
            raise InputError(f"{key.strip()} is not a setting. See the flags in --help.")
        if key.strip() == "policy":
            raise InputError("policy is not a setting. For the network, set hidden or network.")
        pairs.append((key, value.strip()))
    return by_name(pairs)


def run_keywords(assignments: list[str] | None, file: Path | None, **flags: Any) -> dict[str, Any]:
    """As `keywords`, over those of a settings file. They must name an algorithm and an env."""
    from flame_rl.training.config_file import merge_with_file

    algorithms.name_of(flags["algorithm"])
    given = keywords(assignments, **flags)
    given = merge_with_file(given, file) if file else given
    if "env" not in given:
        typos = "".join(f" There is no setting {key!r}." for key in get_close_matches("env", given))
        raise InputError(f"Name an env, as in --env CartPole-v1.{typos}")
    return given
