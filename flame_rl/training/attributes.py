"""An algorithm's attributes as the plain data of a checkpoint, and back."""

import copy
import inspect
from typing import Any

import numpy as np
import torch

from flame_rl.policy.torch_networks import to_array

_TENSOR, _OBJECT = "torch.Tensor", "callable object"


class NotData(Exception):
    """A value has no plain form."""


def to_state(value: Any) -> Any:
    if _has_state(value):
        return to_state(value.state_dict())
    if isinstance(value, torch.Tensor):
        return _TENSOR, to_array(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, np.random.Generator):
        return to_state(value.bit_generator.state)
    if isinstance(value, dict):
        return {to_state(key): to_state(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_state, value))
    if isinstance(value, int | float | str | None):
        return value
    if is_callable_object(value):
        return _OBJECT, to_state(vars(value))
    raise NotData


def from_state(present: Any, saved: Any, device: torch.device) -> Any:
    """The saved value, put into the present one wherever others may refer to that."""
    if _has_state(present):
        present.load_state_dict(from_state(None, saved, device))
        return present
    if isinstance(present, np.random.Generator):
        present.bit_generator.state = saved
        return present
    if isinstance(saved, tuple) and len(saved) == 2 and str(saved[0]) == _TENSOR:
        if isinstance(present, torch.Tensor) and present.shape == saved[1].shape:
            present.data.copy_(torch.tensor(saved[1]))
            return present
        return torch.tensor(saved[1], device=device)
    if isinstance(saved, tuple) and len(saved) == 2 and str(saved[0]) == _OBJECT:
        if not is_callable_object(present):
            raise ValueError("it holds an object that the algorithm's __init__ does not make")
        vars(present).update(from_state(vars(present), saved[1], device))
        return present
    if isinstance(saved, dict):
        parts = present if isinstance(present, dict) else {}
        loaded = copy.copy(parts)  # A defaultdict or a Counter stays one.
        loaded.clear()
        for key, value in saved.items():
            loaded[key] = from_state(parts.get(key), value, device)
        return loaded
    if isinstance(saved, list | tuple):
        items = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        return type(saved)(from_state(items.get(i), x, device) for i, x in enumerate(saved))
    return saved


def is_callable_object(value: Any) -> bool:
    """An instance of a user's class with `__call__`, which unlike a function may keep state."""
    is_ours = type(value).__module__.partition(".")[0] in ("flame_rl", "torch")
    return inspect.isfunction(type(value).__call__) and hasattr(value, "__dict__") and not is_ours


def _has_state(value: Any) -> bool:
    """A class such as nn.Tanh has the methods too, but nothing to save."""
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)
