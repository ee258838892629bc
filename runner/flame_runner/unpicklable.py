"""Finds which part of a value stops it from being pickled."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

_MAX_DEPTH = 30


def locate(value: Any, name: str) -> str:
    """The path to the innermost part that cannot be pickled, such as `cfg.logger.lock`."""
    seen = {id(value)}
    for _ in range(_MAX_DEPTH):
        parts = (part for part in _parts(value, name) if id(part[1]) not in seen)
        culprit = next((part for part in parts if not _pickles(part[1])), None)
        if culprit is None:
            break
        name, value = culprit
        seen.add(id(value))
    return name


def _pickles(value: Any) -> bool:
    try:
        cloudpickle.dumps(value, protocol=5, buffer_callback=lambda _: None)
    except Exception:
        return False
    return True


def _parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        for variable, part in _captured(value):
            yield f"{value.__name__}'s variable {variable}", part
    elif isinstance(value, types.MethodType):
        yield f"{name}.__self__", value.__self__
        yield name, value.__func__
    elif isinstance(value, functools.partial):
        yield from ((f"{name}.{field}", getattr(value, field)) for field in ("args", "keywords"))
        yield name, value.func
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"{name}[{index}]", part) for index, part in enumerate(value))
    else:
        slots = getattr(type(value), "__slots__", ())
        for field in [*getattr(value, "__dict__", ()), *slots]:
            if not field.startswith("__") and hasattr(value, field):
                yield f"{name}.{field}", getattr(value, field)
        if not isinstance(value, type):
            yield type(value).__name__, type(value)


def _captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            yield variable, cell.cell_contents
    positional = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(positional, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    codes = [code]
    for inner in codes:
        codes.extend(c for c in inner.co_consts if isinstance(c, types.CodeType))
        yield from (
            (n, function.__globals__[n]) for n in inner.co_names if n in function.__globals__
        )
