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
from flame_rl.training.values import literal, plain, with_plain_scalars
from flame_sdk.internal import suggest

_INTENSITY = "Set intensity to batch_size * gradient_steps / (train_freq * n_envs)."
_NO_TWIN = (
    (
        "ent_coef",
        "temperature",
        "The weight of entropy is learned. Its first value is temperature.",
    ),
    ("gradient_steps", "intensity", _INTENSITY),
    ("train_freq", "intensity", f"Each env takes `horizon` steps between updates. {_INTENSITY}"),
    ("training_intensity", "intensity", "Set intensity."),
    ("target_update_interval", "target_every", "Set target_every, which counts gradient steps."),
    ("target_update_interval", "tau", "The targets move by tau at every gradient step."),
    ("tau", "target_every", "The target is a whole copy, made every target_every gradient steps."),
    ("exploration_initial_eps", "explore_for", "It starts at 1. For none, set explore_for=0."),
    ("normalize_advantage", "clip", "Advantages are always standardized."),
    ("clip_range_vf", "clip", "Values are not clipped. The critic learns normalized returns."),
    ("use_sde", "hidden", "There is no state-dependent exploration. Leave it out."),
    ("n_steps", "population", "Set population and episodes_per_candidate."),
    ("n_steps", "horizon", "For the steps of each env in an iteration, set horizon."),
    ("n_delta", "population", "Set population to twice that."),
    ("alive_bonus_offset", "survival_bonus", "Set survival_bonus, with the opposite sign."),
    ("learning_rate", "max_speed", "Set max_speed and step."),
    ("policy", "hidden", "The network follows from the spaces. Set hidden, or pass network=."),
    ("policy_kwargs", "hidden", "Set hidden (net_arch) and activation, or pass network=."),
    ("activation_fn", "activation", 'Set activation to "tanh" or "relu".'),
    ("use_lstm", "memory", "Set memory=lstm."),
    ("tensorboard_log", "tensorboard", "Set tensorboard=true, which writes into the run folder."),
    ("eval_freq", "eval_every", "Set eval_every, which counts iterations."),
    ("callback", "callbacks", "Pass callbacks, each a function of (run, metrics, episodes)."),
    ("replay_buffer_class", "her", "For HerReplayBuffer, set her=true."),
    ("replay_buffer_kwargs", "her", "Set her=true and her_goals. Goals are always future ones."),
    ("her", "horizon", "Hindsight needs replay, so use sac, crossq or dqn."),
    ("dataset", "data", "Set data, or for an algorithm with replay, demos."),
    ("verbose", "quiet", "To print nothing, pass quiet=True."),
)
"""Other libraries' names with no exact twin here, each with a setting that its hint needs."""
_OTHER_FORMS = {
    "hidden": " Give one list of widths, which the actor and the critic both get.",
    "target_entropy": ' It is for each action value, and the default is what others call "auto".',
}
"""Said of a value in a form that only other libraries take."""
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
            names = [*known, *others, *aliases_of(kind)]
            hints = (hint for theirs, ours, hint in _NO_TWIN if theirs == name and ours in names)
            raise InputError(f"There is no setting {name!r}. {next(hints, suggest(name, names))}")
        details = details_of(kind, name)
        try:
            parsed[name] = _parse_field(name, value, types[name], details)
        except InputError as error:
            also = f" Its other name is {details['alias']}." if details.get("alias") else ""
            is_foreign = callable(value) or isinstance(value, Mapping) or str(value) == "auto"
            form = _AS_SCHEDULE if details.get("scheduled") else _OTHER_FORMS.get(name, "")
            raise InputError(f"{error}{also}{form if is_foreign else ''}") from None
    return parsed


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
    found |= {"total_timesteps": "steps"} if issubclass(kind, Settings) else {}
    return {alias: name for alias, name in found.items() if alias and alias not in names}


def without_aliases(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    aliases = aliases_of(kind)
    spelled: dict[str, str] = {}
    for key in given:
        if (other := spelled.setdefault(aliases.get(key, key), key)) != key:
            raise InputError(f"{other} and {key} are two names of one setting. Give one of them.")
    return {name: given[key] for name, key in spelled.items()}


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
