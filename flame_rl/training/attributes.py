"""An algorithm's attributes as the plain data of a checkpoint, and back."""

import collections
import contextlib
import copy
import random
import sys
from logging import Logger
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from flame_rl.algorithms.settings import Settings
from flame_rl.algorithms.task import Task
from flame_rl.errors import InputError
from flame_rl.policy.torch_networks import to_array

_TENSOR, _OBJECT = "torch.Tensor", "flame:object"
_DEQUE, _SET, _RANDOM = "flame:deque", "flame:set", "flame:random"


class NotData(Exception):
    """A value has no plain form."""


def to_state(value: Any) -> Any:
    try:
        return _to_state(value)
    except RecursionError:  # It refers to itself, or to the algorithm.
        raise NotData from None


def _to_state(value: Any) -> Any:
    if _has_state(value):
        return _to_state(value.state_dict())
    if isinstance(value, torch.Tensor):
        return _TENSOR, to_array(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, np.random.Generator):
        return _to_state(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _to_state(value.get_state(legacy=False))
    if isinstance(value, torch.Generator):
        return to_array(value.get_state())
    if type(value) is random.Random:
        return _RANDOM, value.getstate()
    if type(value) is collections.deque and not any(map(_has_state, value)):
        return _DEQUE, ([*map(_to_state, value)], value.maxlen)
    if type(value) is set:
        return _SET, [*map(_to_state, value)]
    if isinstance(value, dict):
        return {_to_state(key): _to_state(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_state, value))
    if isinstance(value, int | float | str | None):
        return value
    if _is_users_object(value):
        changing = {name: x for name, x in vars(value).items() if not is_constant(x)}
        is_whole = len(changing) == len(vars(value))
        return _OBJECT, (_to_state(changing), type(value).__qualname__, is_whole)
    raise NotData


def from_state(present: Any, saved: Any, device: torch.device) -> Any:
    """The saved value, put into the present one wherever others may refer to that."""
    if _has_state(present):
        present.load_state_dict(from_state(None, saved, device))
        return present
    if isinstance(present, np.random.Generator):
        present.bit_generator.state = saved
        return present
    if isinstance(present, np.random.RandomState):
        present.set_state(saved)
        return present
    if isinstance(present, torch.Generator):
        return present.set_state(torch.tensor(saved))
    is_tagged = isinstance(saved, tuple) and len(saved) == 2 and isinstance(saved[0], str)
    tag = saved[0] if is_tagged else None
    if tag == _RANDOM:
        present = present or random.Random()
        present.setstate(saved[1])
        return present
    if tag == _DEQUE:
        return collections.deque(from_state(list(present or ()), saved[1][0], device), saved[1][1])
    if tag == _SET:
        return set(saved[1])
    if tag == _TENSOR:
        if isinstance(present, torch.Tensor) and present.shape == saved[1].shape:
            present.data.copy_(torch.tensor(saved[1]))
            return present
        return torch.tensor(saved[1], device=device)
    if tag == _OBJECT:
        attributes, kind, is_whole = saved[1]
        if type(present).__qualname__ != kind:
            present = _blank_object(kind, is_whole)
        vars(present).update(from_state(vars(present), attributes, device))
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


def _blank_object(kind: str, is_whole: bool) -> Any:
    """For one that was made in an update. Its class is one that is loaded: nothing is imported."""
    classes, found = [object], list[type]()
    while is_whole and classes:
        subclasses = type.__subclasses__(classes.pop())
        classes += subclasses
        found += [x for x in subclasses if getattr(x, "__qualname__", "") == kind]
    for each in reversed(found):
        with contextlib.suppress(TypeError):
            blank: Any = object.__new__(each)
            if _is_users_object(blank):
                return blank
    raise InputError(
        f"The checkpoint holds a {kind}, which cannot be built again. Have the algorithm's "
        "__init__ make one in its place, and resume."
    )


def is_constant(value: Any) -> bool:
    """Whether it is of a kind that a run is taken not to change: a function, a space, settings."""
    if isinstance(value, Task | Settings | torch.device | torch.dtype | Space | Path | Logger):
        return True
    return callable(value) and not (_has_state(value) or _is_users_object(value))


def _is_users_object(value: Any) -> bool:
    """An instance of a plain class, whose attributes are its state."""
    package = type(value).__module__.partition(".")[0]
    is_ours = package in ("flame_rl", "torch", "gymnasium") or package in sys.stdlib_module_names
    bases = type(value).__mro__[:-1]
    is_plain = hasattr(value, "__dict__") and not any("__new__" in vars(base) for base in bases)
    return is_plain and not is_ours


def _has_state(value: Any) -> bool:
    """A class such as nn.Tanh has the methods too, but nothing to save."""
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)
