"""Reads settings as people give them, from code, files or flags, and refuses what is unclear."""

import contextlib
import dataclasses
import decimal
import math
import numbers
import re
import sys
import typing
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal

from flame_rl.algorithms import schedules
from flame_rl.algorithms.settings import Settings
from flame_rl.errors import InputError
from flame_rl.training import borrowed_names
from flame_rl.training.values import literal, plain, with_plain_scalars
from flame_sdk.internal import suggest

_AS_SCHEDULE = f" A schedule is text: {schedules.FORMS}."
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
            if issubclass(kind, Settings) and borrowed_names.asks_for_nothing(name, value):
                continue
            names = [*known, *others, *aliases_of(kind)]
            hint = borrowed_names.hint_for(name, names) or suggest(name, names)
            if others and hint.startswith("Choose from"):  # A run has over a hundred names.
                hint = "`flame train ALGORITHM --help` lists the settings."
            raise InputError(f"There is no setting {name!r}. {hint}")
        details = details_of(kind, name)
        if _is_built_in(kind, name):  # In a user's own max_grad_norm, 0 may not mean off.
            value = borrowed_names.our_value(name, value)
        try:
            parsed[name] = _parse_field(name, value, types[name], details)
        except InputError as error:
            also = f" Its other name is {details['alias']}." if details.get("alias") else ""
            is_foreign = callable(value) or isinstance(value, Mapping) or str(value) == "auto"
            form = borrowed_names.FORM_HINTS.get(name, "")
            form = _AS_SCHEDULE if details.get("scheduled") else form
            raise InputError(f"{error}{also}{form if is_foreign else ''}") from None
    return parsed


def _is_built_in(kind: type, name: str) -> bool:
    """Whether one of our own classes declares the setting."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("flame_rl.")]
    return any(name in vars(base).get("__dataclass_fields__", {}) for base in ours)


def _parse_field(name: str, value: Any, kind: Any, details: Mapping[str, Any]) -> Any:
    span = details.get("low"), details.get("high")
    if not schedules.looks_like_one(value) or not (details.get("scheduled") or kind is float):
        return parse(name, value, float if details.get("scheduled") else kind, *span)
    if not details.get("scheduled"):
        raise InputError(f"{name} must be a number, not {value!r}. It takes no schedule.")
    for each in (schedule := schedules.read(str(value))).values:
        parse(name, each, float, *span)
    return str(schedule)


def aliases_of(kind: type) -> dict[str, str]:
    """Each other name of a setting, and the setting. A field keeps its own name, whatever it is."""
    names = [field.name for field in dataclasses.fields(kind)]
    found = {"learning_rate": "lr"} if "lr" in names else {}
    found |= {details_of(kind, name).get("alias", ""): name for name in names}
    found |= dict.fromkeys(borrowed_names.FOR_STEPS, "steps") if issubclass(kind, Settings) else {}
    return {alias: name for alias, name in found.items() if alias and alias not in names}


def without_aliases(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    aliases = aliases_of(kind)
    spelled: dict[str, str] = {}
    for key in given:
        if (other := spelled.setdefault(aliases.get(key, key), key)) != key:
            raise InputError(f"{other} and {key} are two names of one setting. Give one of them.")
    return {name: given[key] for name, key in spelled.items()}


def spellings(kind: type, keys: Iterable[str]) -> dict[str, str]:
    """For each setting that one of these keys is another name of, that key."""
    aliases = aliases_of(kind)
    return {aliases[key]: key for key in keys if key in aliases}


def overridden(kind: type, given: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of keywords, as they are spelled. The second wins, under any name of a setting."""
    aliases, replaced = aliases_of(kind), without_aliases(kind, by)
    without_aliases(kind, given)  # Refuses a setting under two names.
    return {k: v for k, v in given.items() if aliases.get(k, k) not in replaced} | dict(by)


def details_of(kind: type, name: str) -> Mapping[str, Any]:
    """A setting's meaning and range, which a subclass that changes its default keeps."""
    fields = (vars(base).get("__dataclass_fields__", {}).get(name) for base in kind.__mro__)
    return next((field.metadata for field in fields if field and field.metadata), {})


def parse(
    name: str, value: Any, kind: Any, low: float | None = None, high: float | None = None
) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    is_typed = kind in (int, float, bool, str) or origin is Literal
    is_typed |= origin is tuple and arguments in ((int, ...), (float, ...), (str, ...))
    value = plain(value) if is_typed else with_plain_scalars(value)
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
    if origin is dict and not (value is None or hasattr(value, "items")):
        raise InputError(f'{name} must be a table such as {{"g": 9.8}}, not {value!r}.')
    return with_plain_scalars(dict((value or {}).items())) if origin is dict else value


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
        wanted = "whole number" if kind is int else "number"
        wanted += span if low > -math.inf else ""
        raise InputError(f"{name} must be a {wanted}, not {value!r}.")
    return kind(number)
