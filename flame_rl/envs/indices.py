"""Tells an env, while it is being built, which of a run's envs it is."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from dataclasses import dataclass

from flame_rl.errors import InputError

BESIDE_OTHER_RUNS = "FLAME_BESIDE_OTHER_RUNS"
"""An environment variable, so that an env in a subprocess sees it too."""


@dataclass
class Build:
    """The building of one env."""

    index: int
    has_asked: bool = False


_build: Build | None = None
"""A global, so that a factory's own threads see it. A process builds one env at a time."""
_is_in_a_run = contextvars.ContextVar("is_in_a_run", default=False)


def env_index() -> int:
    """Which of a run's envs is being built, from 0: to choose its port, say.

    Call it in an env's `__init__` or in its factory. A run builds such an env only for its
    training indices, 0 to `envs - 1`, and evaluates on those too. `envs` is then 1 by default.
    An `eval_env` comes after those. An env that you build yourself has 0.
    """
    if os.environ.get(BESIDE_OTHER_RUNS):
        raise InputError(
            "A sweep's trials run side by side, so env_index() would give several envs one index. "
            "Run them one at a time, with workers=1."
        )
    if _build:
        _build.has_asked = True
        return _build.index
    if _is_in_a_run.get():
        raise InputError(
            "env_index() is known only while a single env is being built. Call it in the env's "
            "__init__ or its factory, and keep the result. A BatchedEnv or a vector env has none."
        )
    return 0


@contextlib.contextmanager
def building(index: int) -> Iterator[Build]:
    global _build
    before, _build = _build, Build(index)
    try:
        yield _build
    finally:
        _build = before


@contextlib.contextmanager
def in_a_run() -> Iterator[None]:
    """Here an env that asks too late is refused, since the answer 0 would be wrong."""
    token = _is_in_a_run.set(True)
    try:
        yield
    finally:
        _is_in_a_run.reset(token)
