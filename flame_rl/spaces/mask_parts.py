"""Matches an action mask that is given in parts to the parts of the action."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from flame_rl.spaces import Array, Tree, leaves
from flame_rl.spaces.checks import InvalidValue

REMEDY = "Give one true or false for each choice"


class MaskPart(NamedTuple):
    name: str
    values: list[Any]
    choices: int


def count_choices(actions: Tree) -> int:
    return sum(map(_count_in_leaf, leaves(actions)))


def mask_parts(actions: Tree, mask: Any, name: str) -> Iterator[MaskPart]:
    """In the order of `actions`, the action space's tree. The part of a Box may be left out."""
    if not (choices := count_choices(actions)):
        return
    if isinstance(actions, dict) and isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in actions]:
            raise InvalidValue(
                f"{name} has the key {unknown[0]!r}, but the action's are {list(actions)}. "
                "Give each part of the mask its action's key"
            )
        for key, part in actions.items():
            yield from mask_parts(part, mask.get(key), f"{name}[{key!r}]")
        return
    if isinstance(actions, tuple) and _is_in_parts(mask):
        parts = actions if len(mask) == len(actions) else list(filter(count_choices, actions))
        if len(mask) == len(parts):
            for place, part in enumerate(parts):
                yield from mask_parts(part, mask[place], f"{name}[{place}]")
            return
    values = leaves(tuple(mask) if _is_in_parts(mask) else mask)
    yield MaskPart(name, [value for value in values if value is not None], choices)


def join_mask(actions: Tree, mask: Any, name: str, rows: int = 1) -> Array:
    """[rows, choices]. With more than one row, each array of the mask has them first."""
    columns = []
    for part in mask_parts(actions, mask, name):
        values = [np.asarray(value).reshape(rows, -1) for value in part.values]
        if (size := sum(value.shape[1] for value in values)) != part.choices:
            whole = "the action space" if part.name == name else "that part of the action"
            raise InvalidValue(
                f"{part.name} has {size} values, but {whole} has {part.choices} choices. {REMEDY}"
            )
        columns += values
    return np.concatenate(columns, axis=1)


def _count_in_leaf(leaf: Any) -> int:
    """This runs at every step, where `categories` would take longer than joining the mask."""
    if isinstance(leaf, spaces.Discrete):
        return int(leaf.n)
    if isinstance(leaf, spaces.MultiDiscrete):
        return sum(leaf.nvec.ravel().tolist())
    return 2 * math.prod(leaf.shape) if isinstance(leaf, spaces.MultiBinary) else 0


def _is_in_parts(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
