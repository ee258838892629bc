"""Runs a user's script as `python script.py` would, but ends on our errors without a traceback."""

import contextlib
import os
import runpy
import sys
from collections.abc import Iterator

from flame_runner.errors import FlameError


@contextlib.contextmanager
def plain_endings() -> Iterator[None]:
    """A FlameError's message says all there is to say, and Ctrl-C needs none."""
    try:
        yield
    except FlameError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    del sys.argv[0]
    script = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        with plain_endings():
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
