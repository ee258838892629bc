"""Options that several verbs share."""

from typing import Annotated, Any

import typer

from flame_rl.errors import InputError

Workers = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Executors; 0 runs in one process. Default: the cores."),
]
Backend = Annotated[str | None, typer.Option(metavar="NAME", help="Where executors run.")]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The cluster's address.")]
Steps = Annotated[str | None, typer.Option(metavar="N", help="Env steps in all, such as 1M.")]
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
