"""What `flame train ALGORITHM --help` says of each setting."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl import algorithms
from flame_rl.algorithms.settings import Settings, preset
from flame_rl.training.config import RunSettings
from flame_rl.training.parsing import aliases_of, details_of

_CODE = [
    ("device=cpu", "Where the learner runs; auto is a GPU if there is one."),
    ("eval_env=", "Another env to evaluate on."),
    ("network=, collect=, callbacks=", "Your own code, as module:name."),
    ("connectors=", "Such as 'FrameStack(4), ClipRewards(-1, 1)', or module:name."),
]


def sections(algorithm: str) -> dict[str, list[tuple[str, str]]]:
    kind = algorithms.find_algorithm(algorithm).Settings
    shared = {field.name for field in dataclasses.fields(Settings)}
    rows = _describe(kind(**preset(kind, algorithm.lower())), _variants(kind))
    return {
        "Settings for --set": sorted(rows, key=lambda row: row[0].partition("=")[0] in shared),
        "Settings of any run": _CODE + _describe(RunSettings(), {}),
    }


def _variants(kind: type[Settings]) -> dict[str, dict[str, Any]]:
    """The defaults for each kind of env that the algorithm takes."""
    vector, image = spaces.Box(-1, 1, (4,)), spaces.Box(0, 255, (64, 64, 3), np.uint8)
    envs: dict[str, Any] = {
        "discrete actions": (vector, spaces.Discrete(2)),
        "continuous actions": (vector, vector),
        "images": (image, spaces.Discrete(2)),
    }
    variants = {}
    for words, both in envs.items():
        with contextlib.suppress(Exception):  # It may raise anything to refuse one.
            variants[words] = kind.defaults(*both)
    return variants


def _describe(defaults: Any, variants: dict[str, dict[str, Any]]) -> list[tuple[str, str]]:
    rows, kind = [], type(defaults)
    for name in (field.name for field in dataclasses.fields(kind)):
        meaning = details_of(kind, name).get("meaning", "")
        if details_of(kind, name).get("scheduled"):
            meaning += " It may be a schedule."
        others = [f"{_shown(v[name])} for {words}" for words, v in variants.items() if name in v]
        meaning += f" ({'; '.join(others)})" if others else ""
        meaning += "".join(f" Also: {a}." for a, of in aliases_of(kind).items() if of == name)
        rows.append((f"{name}={_shown(getattr(defaults, name))}", meaning))
    return rows


def _shown(value: Any) -> str:
    if value is None or isinstance(value, tuple | dict):
        return ",".join(map(str, value or ()))
    return str(value).lower() if isinstance(value, bool) else str(value)
