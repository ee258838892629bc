"""Turns the `info` dicts of a step into a column for each kept key."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.checks import InvalidValue, as_numbers
from flame_rl.spaces.mask_parts import join_mask

Shapes = dict[str, tuple[int, ...]]
_FLOATS = frozenset({float, np.float64})


class InfoColumns(dict[str, Array]):
    """A column for each key of some infos.

    Attributes:
        rows: For each key that some of them lack, the rows that had it.
        block: Some keys, and one array [keys, rows] of which their columns are views.
    """

    def __init__(self) -> None:
        self.rows: dict[str, list[int]] = {}
        self.block: tuple[Sequence[str], Array] | None = None

    def add_block(self, keys: Sequence[str], block: Array) -> None:
        self.update(zip(keys, block, strict=False))  # To check an array's end takes a microsecond.
        self.block = keys, block


def keep_infos(
    infos: Sequence[Any],
    keys: Sequence[str],
    shapes: Shapes,
    actions: Tree = None,
    mask_keys: Sequence[str] = (),
) -> dict[str, Array]:
    """A column for each key that some of the infos have, with zeros for those that lack it.

    `shapes` remembers each key's first shape, which later values must have too. Each number in a
    mapping also gets a column of its own. An action mask in parts is joined in the order of
    `actions`, the action space's tree. Under `mask_keys`, which a policy reads, it must fit.
    """
    if not (keys and any(infos)):
        return {}
    columns, first = InfoColumns(), infos[0] or {}
    floats = [key for key in keys if type(first.get(key)) in _FLOATS]
    if len(floats) > 1 and not any(map(shapes.get, floats)):
        _add_floats(columns, floats, infos, shapes)
    for key in itertools.filterfalse(columns.__contains__, keys):
        values = [info.get(key) if info else None for info in infos]
        if isinstance(actions, dict | tuple) and key in (*mask_keys, "action_mask"):
            _join_masks(values, actions, key, must_fit=key in mask_keys)
        if not _add_alike(columns, key, values, shapes):
            _add_row_by_row(columns, key, values, shapes)
    return columns or {}


def _join_masks(masks: list[Any], actions: Tree, key: str, must_fit: bool) -> None:
    for row, mask in enumerate(masks):
        if isinstance(mask, Mapping | tuple | list) and mask:
            try:
                masks[row] = join_mask(actions, mask, f"info[{key!r}]")[0]
            except InvalidValue as invalid:
                if must_fit:
                    raise InvalidValue(str(invalid), row) from None


def _add_floats(
    columns: InfoColumns, keys: list[str], infos: Sequence[Any], shapes: Shapes
) -> None:
    """All at once, if every info has a float under each of these keys."""
    try:
        rows = list(map(operator.itemgetter(*keys), infos))
    except (KeyError, TypeError):
        return
    if _are_floats(rows):
        columns.add_block(keys, np.array(rows).T)
        if not all(map(shapes.__contains__, keys)):
            shapes.update(dict.fromkeys(keys, ()))


def _are_floats(rows: list[tuple[Any, ...]]) -> bool:
    return _FLOATS.issuperset(map(type, itertools.chain(*rows)))


def _add_alike(columns: InfoColumns, key: str, values: list[Any], shapes: Shapes) -> bool:
    """The usual case, which is far quicker: each row has a number, an array or a dict of numbers,
    in the same form as the others. Returns whether that is so."""
    first = values[0]
    if type(first) is dict:
        names = tuple(first)
        rows = [tuple(x.values()) for x in values if type(x) is dict and tuple(x) == names]
        if not names or len(rows) < len(values):
            return False
        axes = 2
    elif type(first) is np.ndarray:
        rows, axes = values, first.ndim + 1
    elif isinstance(first, int | float | np.generic):
        rows, axes = values, 1
    else:
        return False
    column = as_numbers(rows)
    if column is None or column.ndim != axes:
        return False
    if column.shape[1:] != shapes.setdefault(key, column.shape[1:]):
        return False
    if type(first) is dict and _are_floats(rows):
        columns.add_block(_nested_names(key, names), column.T)
    elif type(first) is dict:  # Each number keeps its own dtype.
        parts = map(np.array, zip(*rows, strict=True))
        columns.update(zip(_nested_names(key, names), parts, strict=True))
    columns[key] = column
    return True


@functools.lru_cache(maxsize=256)
def _nested_names(key: str, names: tuple[Any, ...]) -> list[str]:
    return [f"{key}/{name}" for name in names]


def _add_row_by_row(columns: InfoColumns, key: str, values: list[Any], shapes: Shapes) -> None:
    found: dict[str, dict[int, Array]] = {}
    for row, given in enumerate(values):
        if given is None:
            continue
        value, is_nested = as_numbers(given, info_value), isinstance(given, Mapping)
        for name, part in flattened(given, key) if is_nested else ():
            if (number := as_numbers(part)) is not None and not number.ndim:
                found.setdefault(name, {})[row] = number
        if value is not None and value.shape == shapes.setdefault(key, value.shape):
            found.setdefault(key, {})[row] = value
        elif not is_nested:
            problem = "is not numbers of one shape, as info_keys needs"
            if value is not None:
                problem = f"has shape {value.shape}, but it had {shapes[key]}"
            raise InvalidValue(f"info[{key!r}] {problem}", row)
    for name, by_row in found.items():
        given = np.array(list(by_row.values()))
        columns[name] = np.zeros((len(values), *given.shape[1:]), given.dtype)
        columns[name][list(by_row)] = given
        if len(by_row) < len(values):
            columns.rows[name] = list(by_row)


def flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What nested mappings hold, under names such as "name/key/key"."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from flattened(part, f"{name}/{key}")
    else:
        yield name, value


def info_value(value: Any) -> Array:
    """A copy, as one array. Gymnasium gives a composite space's mask in parts, None for a Box."""
    if isinstance(value, list) and len({np.size(part) for part in value}) > 1:
        value = tuple(value)
    if isinstance(value, tuple | dict):
        return np.concatenate([np.ravel(leaf) for leaf in trees.leaves(value) if leaf is not None])
    return np.asarray(value).copy()
