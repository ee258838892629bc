"""The `flame` command. Each verb imports what it needs only when it runs."""

import os
import sys
from typing import Annotated

import typer

from flame_rl.cli import cache, doctor, evaluate, export, plot, resume, run, train
from flame_runner import __version__
from flame_runner.program import plain_endings

app = typer.Typer(
    help="Distributed reinforcement learning from one plain collect_episode.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(context_settings=run.CONTEXT)(run.run)
app.command(cls=train.Command)(train.train)
app.command()(resume.resume)
app.command("eval")(evaluate.evaluate)
app.command()(plot.plot)
app.command()(export.export)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"flame {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    sys.path.append(os.getcwd())  # For module:function. Last, so that it shadows no library.


def main() -> None:
    with plain_endings():
        app(prog_name="flame")
