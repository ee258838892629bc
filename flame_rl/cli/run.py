"""flame run"""

import os
from pathlib import Path
from typing import Annotated

import typer

from flame_rl.cli.options import Address, Backend, Workers

# -h is left to the program: it would also be taken out of flags such as -vh and -height.
CONTEXT = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": ["--help"],
}


def run(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(help="A folder with a main.py, or a Python file.")],
    workers: Workers = None,
    backend: Backend = None,
    address: Address = None,
    isolated: Annotated[
        bool, typer.Option("--isolated", help="Build an environment even if this one would do.")
    ] = False,
) -> None:
    """Run a program with its dependencies.

    Other flags, and all that follows --, go to the program. The choices made here apply to every
    Runner that it opens.
    """
    from flame_runner.provision.programs import become

    if str(path) == "-h":
        print(context.get_help())
        return
    choices = {"FLAME_WORKERS": workers, "FLAME_BACKEND": backend, "FLAME_ADDRESS": address}
    os.environ.update({name: str(value) for name, value in choices.items() if value is not None})
    become(path, context.args, isolated)
