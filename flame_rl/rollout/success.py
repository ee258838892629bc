"""Whether an episode succeeded, by the keys that envs commonly put in its last `info`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from flame_rl.spaces import Array

_KEYS = ("is_success", "success")


def success_in(info: Mapping[str, Any]) -> bool | None:
    """None if it does not say, or if that key holds something else than a flag."""
    for key in _KEYS:
        value: Any = info.get(key)
        value = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if isinstance(value, int | float) and value in (0, 1):
            return bool(value)
    return None


def as_flags(told: Mapping[int, bool | None], episodes: int) -> Array | None:
    """A flag for each episode, or None if none has told. Some envs tell only of a success."""
    if all(value is None for value in told.values()):
        return None
    return np.array([bool(told.get(number)) for number in range(episodes)])
