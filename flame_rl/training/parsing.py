"""Reads settings as people give them, from code, files or flags, and refuses what is unclear."""

import ast
import contextlib
import dataclasses
import decimal
import json
import math
import numbers
import re
import sys
import tomllib
import typing
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal

from flame_rl.errors import InputError
from flame_runner.errors import suggest

_OTHER_LIBRARIES = {
    "batch_size": "minibatch",
    "buffer_size": "capacity",
    "clip_range": "clip",
    "ent_coef": "entropy",
    "gae_lambda": "lam",
    "learning_rate": "lr",
    "learning_starts": "warm_up",
    "n_steps": "horizon",
    "net_arch": "hidden",
    "target_update_interval": "target_every",
    "total_timesteps": "steps",
    "training_intensity": "intensity",
    "use_lstm": "memory",
    "vf_coef": "value_weight",
}
"""Names that people bring with them, where the nearest of ours by spelling is the wrong one."""
_TIME_LIMITS = ("step_timeout", "checkpoint_seconds")
_MULTIPLES = {"k": 1_000, "m": 1_000_000, "b": 1_000_000_000}
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "off", "0"), False)


def by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keys with underscores for hyphens, each at most once."""
    named: dict[str, Any] = {}
    for key, value in pairs:
        if (name := key.strip().replace("-", "_")) in named:
            raise InputError(f"{name} is given twice. Give it once.")
        named[name] = value
    return named


def parse_settings(
    kind: type, given: Mapping[str, Any], others: Iterable[str] = ()
) -> dict[str, Any]:
    """The given values, each of its field's type. `others` are more names to suggest for a typo."""
    if vars(kind).get("__annotations__") and "__dataclass_fields__" not in vars(kind):
        raise InputError(f"Put @dataclass(frozen=True) above the class {kind.__qualname__}.")
    types = typing.get_type_hints(kind)
    known = [field.name for field in dataclasses.fields(kind)]
    parsed = {}
    for name, value in given.items():
        if name not in known:
            names = [*known, *others]
            meant = _OTHER_LIBRARIES[name] if _OTHER_LIBRARIES.get(name) in names else name
            raise InputError(f"There is no setting {name!r}. {suggest(meant, names)}")
        details = details_of(kind, name)
        parsed[name] = parse(name, value, types[name], details.get("low"), details.get("high"))
    return parsed


def details_of(kind: type, name: str) -> Mapping[str, Any]:
    """A setting's meaning and range, which a subclass that changes its default keeps."""
    fields = (vars(base).get("__dataclass_fields__", {}).get(name) for base in kind.__mro__)
    return next((field.metadata for field in fields if field and field.metadata), {})


def parse(
    name: str, value: Any, kind: Any, low: float | None = None, high: float | None = None
) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (UnionType, typing.Union) and len(arguments) == 2 and NoneType in arguments:
        if value is None or (isinstance(value, str) and value.strip() in ("None", "null")):
            return None
        (other,) = set(arguments) - {NoneType}
        return parse(name, value, other, low, high)
    if kind in (int, float):
        span = -math.inf if low is None else low, math.inf if high is None else high
        return _number(name, value, kind, *span)
    if kind is bool:
        if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return truth
    if origin is Literal:
        if isinstance(value, str) and value not in arguments and value.strip().lower() in arguments:
            return value.strip().lower()
        if value not in arguments:
            raise InputError(
                f"{name} cannot be {value!r}. {suggest(str(value), map(str, arguments))}"
            )
        return value
    if origin is tuple and arguments[1:] == (...,):
        if isinstance(value, str):
            value = [item.strip("'\" ") for item in value.strip("[]() ").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(parse(name, item, arguments[0], low, high) for item in items)
    if kind is str:
        if not isinstance(value, str):
            raise InputError(f"{name} must be text, not {value!r}.")
        return value
    value = literal(value) if isinstance(value, str) else value
    if origin is dict and not isinstance(value, Mapping | None):
        raise InputError(f'{name} must be a table such as {{"g": 9.8}}, not {value!r}.')
    return dict(value or {}) if origin is dict else value


def literal(text: str) -> Any:
    """The value that the text is in Python, JSON or TOML, or else the text."""
    for read in (ast.literal_eval, json.loads, lambda t: tomllib.loads(f"x = {t}")["x"]):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text


def _number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    number: Any = None if isinstance(value, bool) or not isinstance(value, numbers.Real) else value
    if isinstance(value, str) and (match := re.fullmatch(r"(?i)\s*([-+\d_.e]+)([kmb]?)\s*", value)):
        if kind is float and match[2] == "m":
            raise InputError(f"In {name} = {value!r}, m could be milli or million. Write e-3 or M.")
        with contextlib.suppress(decimal.DecimalException):
            number = decimal.Decimal(match[1]) * _MULTIPLES.get(match[2].lower(), 1)
    if name in _TIME_LIMITS and str(value).strip().lower() in ("inf", "infinity"):
        return math.inf
    fits = number is not None and abs(number) <= sys.float_info.max and low <= number <= high
    if not fits or (kind is int and number != int(number)):
        span = f" from {low:g} to {high:g}" if high < math.inf else f", {low:g} or more"
        raise InputError(
            f"{name} must be a {'whole ' * (kind is int)}number{span * (low > -math.inf)}, "
            f"not {value!r}."
        )
    return kind(number)
