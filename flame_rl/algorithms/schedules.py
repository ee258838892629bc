"""Settings that change over a run, written as text such as `linear(3e-4, 0)`."""

import bisect
import dataclasses
import functools
import math
from typing import Any, NamedTuple

from flame_rl.errors import InputError
from flame_rl.naming import calls

FORMS = "linear(START, END), cosine(START, END) or piecewise((0, A), (0.5, B), ...)"


class Schedule(NamedTuple):
    """Values at some shares of the run. Before the first and after the last, they hold."""

    name: str
    times: tuple[float, ...]
    values: tuple[float, ...]

    def at(self, progress: float) -> float:
        if not 0 < (later := bisect.bisect_right(self.times, progress)) < len(self.times):
            return self.values[-1 if later else 0]
        start, end = self.times[later - 1 : later + 1]
        share = (progress - start) / (end - start)
        share = (1 - math.cos(math.pi * share)) / 2 if self.name == "cosine" else share
        return self.values[later - 1] * (1 - share) + self.values[later] * share

    def __str__(self) -> str:
        if self.name == "piecewise":
            return calls.to_text(self.name, zip(self.times, self.values, strict=True), {})
        return calls.to_text(self.name, self.values + self.times[1:] * (self.times[1] < 1), {})


def value_at(setting: float | str, progress: float, decays: bool = False) -> float:
    """The value of a setting that is `scheduled`, when this share of the run has passed.

    With `decays`, one that is a plain number falls linearly to 0.
    """
    if isinstance(setting, str):
        return read(setting).at(progress)
    return setting * (1.0 - progress if decays else 1.0)


def looks_like_one(value: Any) -> bool:
    return isinstance(value, str) and "(" in value and calls.name_in(value).isidentifier()


def given_in(settings: Any) -> dict[str, str]:
    """Those of an algorithm's settings that are schedules."""
    bases = (x for x in type(settings).__mro__ if dataclasses.is_dataclass(x))
    names = (f.name for x in bases for f in dataclasses.fields(x) if f.metadata.get("scheduled"))
    return {name: text for name in names if isinstance(text := getattr(settings, name), str)}


@functools.lru_cache
def read(text: str) -> Schedule:
    name, (points, keywords) = calls.name_in(text).lower(), calls.arguments_in(text) or ([], {})
    try:
        if name in ("linear", "cosine"):
            start, end, until = points if len(points) == 3 else [*points, 1]
            points = [(0, start), (until, end)]
        elif len(points) == 1 and isinstance(points[0], list | dict):
            points = points[0].items() if isinstance(points[0], dict) else points[0]  # type: ignore[assignment]
        times, values = (tuple(map(float, column)) for column in zip(*points, strict=True))
    except (TypeError, ValueError, OverflowError):
        name = ""
    if keywords or name not in ("linear", "cosine", "piecewise"):
        raise InputError(f"{text!r:.80} is not a schedule. Write {FORMS}.")
    if list(times) != sorted(times) or not all(0 <= time <= 1 for time in times):
        raise InputError(
            f"The times in {text:.80} must be shares of the run: from 0 to 1, and in order."
        )
    return Schedule(name, times, values)
