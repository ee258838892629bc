"""Settings' values of any type: as their plain twins, as text that a run stores, and back."""

import ast
import collections
import contextlib
import dataclasses
import decimal
import enum
import fractions
import functools
import hashlib
import json
import logging
import math
import numbers
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import tomli_w

from flame_rl.errors import InputError
from flame_rl.naming.syntax import parse_expression
from flame_rl.storage.data_spec import DataSpec

_LARGEST_ARRAY, _DEEPEST = 1000, 12
_BUILDERS = {"Path": Path, "array": np.array}
_NAMED_BY_REPR = (enum.Enum, ModuleType, logging.Logger, os.PathLike)
_EXACT_NUMBERS = decimal.Decimal | fractions.Fraction
_MORE_THAN_CONTAINERS = (collections.deque, collections.Counter, collections.defaultdict)
_FINGERPRINT = re.compile(r"<.*, fingerprint \w+>")


def plain(value: Any) -> Any:
    """The twin in Python's own types of any number, text, path, array, sequence or mapping."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "tolist"):
        value = value.tolist()
    if isinstance(value, _EXACT_NUMBERS):
        return float(value)
    if _is_mapping(value):
        return {plain(key): plain(part) for key, part in value.items()}
    return list(map(plain, value)) if _is_sequence(value) else with_plain_scalars(value)


def with_plain_scalars(value: Any) -> Any:
    """For what goes on to the user's code, which may rely on any other type."""
    if isinstance(value, bool | enum.Enum | _EXACT_NUMBERS | None):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) is dict:
        return dict(map(with_plain_scalars, value.items()))
    return type(value)(map(with_plain_scalars, value)) if type(value) in (list, tuple) else value


def to_record(value: Any) -> Any:
    """A TOML value, or text that `literal` reads. What has neither is named in angle brackets,
    with a fingerprint that shows a change."""
    if isinstance(value, DataSpec):
        return value.record
    unstorable: list[str] = []
    text = _text(value, "", unstorable)
    if unstorable:
        digest = hashlib.sha256("\n".join(_contents(value, ())).encode(errors="replace"))
        return f"<{', '.join(unstorable[:3])}, fingerprint {digest.hexdigest()[:12]}>"
    stored = literal(text)
    stored = list(stored) if isinstance(stored, tuple) else stored
    with contextlib.suppress(TypeError, ValueError):
        if tomllib.loads(tomli_w.dumps({"x": stored}))["x"] == stored:
            return stored
    return text


def as_json(value: Any, name: str, **reading: Any) -> Any:
    """The value as it would come back from a checkpoint."""

    def as_list(part: Any) -> Any:
        if not hasattr(part, "tolist"):
            raise TypeError(f"{part!r:.60} is a {type(part).__name__}")
        return part.tolist()

    try:
        return json.loads(json.dumps(value, default=as_list), **reading)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be JSON values, so that they can be saved: {error}."
        ) from None


def is_same_record(stored: Any, given: Any) -> bool:
    if isinstance(stored, str) and stored.startswith("<") and not _FINGERPRINT.fullmatch(stored):
        return True  # Nothing is known of it.
    ours, theirs = (plain(literal(x) if isinstance(x, str) else x) for x in (stored, given))
    return bool(ours == theirs)


def literal(text: str) -> Any:
    """The value that the text is in Python, JSON or TOML, or else the text."""
    for read in (_from_python, json.loads, lambda t: tomllib.loads(f"x = {t}")["x"]):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text


def _from_python(text: str) -> Any:
    """As `ast.literal_eval`, with `Path(...)` and `array(...)` too."""

    def build(node: Any) -> Any:
        match node:
            case ast.Call(ast.Name(name), arguments, []) if name in _BUILDERS:
                return _BUILDERS[name](*map(ast.literal_eval, arguments))  # type: ignore[operator]
            case ast.Dict(keys, values):
                return dict(zip(map(build, keys), map(build, values), strict=True))
            case ast.List(items) | ast.Tuple(items):
                return (list if isinstance(node, ast.List) else tuple)(map(build, items))
        return ast.literal_eval(node)

    return build(parse_expression(text.strip()))


def _text(value: Any, place: str, unstorable: list[str]) -> str:
    value = with_plain_scalars(value) if isinstance(value, np.generic) else value
    if isinstance(value, os.PathLike):
        return f"Path({os.fspath(value)!r})"
    if (
        type(value) is np.ndarray
        and value.dtype.kind in "biuf"
        and 0 < value.size <= _LARGEST_ARRAY
    ):
        return f"array({_text(value.tolist(), place, unstorable)}, {str(value.dtype)!r})"
    is_container = not (isinstance(value, _MORE_THAN_CONTAINERS) or hasattr(value, "_fields"))
    if is_container and _is_mapping(value):
        pairs = [
            (_text(key, place, unstorable), _text(part, f"{place}.{key}".lstrip("."), unstorable))
            for key, part in value.items()
        ]
        return "{" + ", ".join(map(": ".join, pairs)) + "}"
    if is_container and _is_sequence(value):
        items = ", ".join(_text(item, place, unstorable) for item in value)
        return f"({items}{',' * (len(value) == 1)})" if isinstance(value, tuple) else f"[{items}]"
    if type(value) is set and value:
        return "{" + ", ".join(sorted(_text(item, place, unstorable) for item in value)) + "}"
    if type(value) is float and not math.isnan(value):
        return repr(value).replace("inf", "1e999")
    if type(value) not in (bool, int, str, bytes, type(None)):
        unstorable.append(f"{place}: {type(value).__name__}".removeprefix(": "))
    return repr(value)


def _contents(value: Any, within: tuple[int, ...]) -> Iterator[str]:
    """All the data in an object, as text that is the same in every process."""
    if id(value) in within or len(within) > _DEEPEST:
        return
    within, value = (*within, id(value)), with_plain_scalars(value) if np.isscalar(value) else value
    if isinstance(value, type | MethodType):
        yield value.__name__
        return
    if hasattr(type(value), "detach"):
        value = value.detach().cpu().double()
    if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype.kind != "O":
        yield f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        return
    parts: Any = ()
    if hasattr(type(value), "__array__"):
        parts = array.tolist()
    elif _is_mapping(value):
        parts = sorted(map(list, value.items()), key=lambda pair: repr(pair[0]))
    elif isinstance(value, set | frozenset):
        parts = sorted("".join(_contents(item, within)) for item in value)
    elif _is_sequence(value):
        parts = value
    elif isinstance(value, FunctionType):  # As elsewhere, a named one's code may be edited.
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        text = (code.co_code, code.co_consts) if value.__name__ == "<lambda>" else value.__name__
        parts = text, value.__defaults__, cells
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif dataclasses.is_dataclass(value):
        parts = [type(value), *(getattr(value, f.name, None) for f in dataclasses.fields(value))]
    elif hasattr(value, "__dict__") and not isinstance(value, _NAMED_BY_REPR):
        parts = type(value), vars(value)
    elif hasattr(value, "__slots__") and " object at 0x" in repr(value):
        parts = [getattr(value, name, None) for name in value.__slots__]
    else:
        yield re.sub(r'0x[0-9a-fA-F]+|, file ".*', "", repr(value))
    for part in parts:
        yield from _contents(part, within)
    yield "."


def _is_mapping(value: Any) -> bool:
    """Some config libraries' mappings do not say that they are."""
    return isinstance(value, Mapping) or type(value).__name__.endswith("ConfigDict")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
