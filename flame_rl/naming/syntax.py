"""Parses Python source safely beside other threads."""

import ast
import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.RLock()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a call that builds a syntax tree.

    Python 3.11 keeps one count of a tree's depth for all threads, and raises SystemError if another
    parse has changed it meanwhile. Only the garbage collector can let one in, so it is paused.
    """
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def parse_expression(text: str) -> ast.expr:
    with uninterrupted():
        return ast.parse(text, mode="eval").body
