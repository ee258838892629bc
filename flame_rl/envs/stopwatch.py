"""Switches off MuJoCo's own profiler, which takes up to a fifth of a small model's step.

The Python bindings install a clock that each stage of `mj_step` reads, and have no call that takes
it out again. The C library documents a null `mjcb_time` as the way to go without.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def mujoco_untimed() -> Iterator[None]:
    """Changes nothing but `MjData.timer`, and leaves a clock of the user's own in place."""
    mujoco = sys.modules.get("mujoco")
    clock = _clock() if mujoco and mujoco.get_mjcb_time() is None else None
    if clock is None:
        yield
        return
    before, clock.value = clock.value, None
    try:
        yield
    finally:
        clock.value = clock.value or before


@functools.cache
def _clock() -> ctypes.c_void_p | None:
    try:
        library = ctypes.CDLL(sys.modules["mujoco._functions"].__file__)
        return ctypes.c_void_p.in_dll(library, "mjcb_time")
    except (KeyError, OSError, ValueError):  # Another build, which is only slower for it.
        return None
