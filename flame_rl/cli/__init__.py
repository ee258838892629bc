"""The `flame` command. Each verb imports what it needs only when it runs."""

import contextlib
import errno
import os
import sys
from typing import Annotated

import typer

from flame_rl.cli import (
    cache,
    check,
    compare,
    doctor,
    evaluate,
    export,
    plot,
    resume,
    run,
    sweep,
    train,
)
from flame_runner.program import plain_endings
from flame_sdk.internal import __version__

_REMEDIES = {
    errno.EMFILE: "Raise `ulimit -n`, or use fewer workers.",
    errno.ENOSPC: "Make room on that disk.",
    errno.EDQUOT: "Make room on that disk.",
    errno.ENOMEM: "Free some memory, or use fewer workers.",
}

app = typer.Typer(
    help="Distributed reinforcement learning from one plain collect_episode.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(context_settings=run.CONTEXT)(run.run)
app.command()(check.check)
app.command(cls=train.Command)(train.train)
app.command()(resume.resume)
app.command("eval")(evaluate.evaluate)
app.command()(sweep.sweep)
app.command()(compare.compare)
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
    # After `>&-`, the next file to be opened would get all that native code prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    try:
        with plain_endings(), contextlib.ExitStack() as ending:
            if sys.stdout:
                ending.callback(sys.stdout.flush)
            app(prog_name="flame")
    except BrokenPipeError:  # As under `| head`.
        os.dup2(descriptor, 1)
        sys.exit(1)
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        os.dup2(descriptor, 1)
        place = f" ({error.filename})" if error.filename else ""
        sys.exit(f"error: {error.strerror}{place}. {_REMEDIES[error.errno]}")
    finally:
        try:
            if sys.stderr:
                sys.stderr.flush()
        except OSError:  # A warning that could not be written must not change the exit code.
            os.dup2(descriptor, 2)
