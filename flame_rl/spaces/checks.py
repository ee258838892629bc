"""Copies single values into batches and back, and finds those that do not fit their space."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.spaces import Array, Space, Tree, as_tree, categories, trees


class InvalidValue(Exception):
    """A value does not fit. Whoever knows the env and the step turns this into an error."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row


class SpaceChecker:
    """For the values of one space. `name` is what messages call them."""

    def __init__(self, space: Space, name: str) -> None:
        self._name = name
        self.tree = as_tree(space)
        self.is_nested = isinstance(self.tree, dict | tuple)
        self._shape, self._dtype = space.shape, space.dtype
        self._leaves = [
            (path, None if isinstance(leaf, spaces.Box) else categories(leaf))
            for path, leaf in trees.named_leaves(self.tree, name)
        ]
        self.placeholder = trees.tree_map(_lowest, self.tree)
        """One row that passes `check`."""

    def zeros(self, rows: int) -> Tree:
        return trees.tree_map(lambda leaf: np.zeros((rows, *leaf.shape), leaf.dtype), self.tree)

    def write(self, batch: Tree, row: int, value: Any) -> None:
        exact = type(value) is np.ndarray and not self.is_nested
        if exact and value.shape == self._shape and value.dtype == self._dtype:
            batch[row] = value
        else:
            _write(batch, row, value, self._name)

    def cast(self, given: Any, rows: int) -> Tree:
        """A copy of a whole batch of arrays, in the space's dtypes. It does not read the values."""
        return _cast(self.tree, given, rows, self._name)

    def with_tuples(self, value: Any) -> Any:
        """With a tuple for each Tuple space, for which Gymnasium allows a list or an array."""
        return _with_tuples(self.tree, value)

    def check(self, batch: Tree) -> None:
        """Refuses what is not finite, or not one of its space's choices."""
        columns = trees.leaves(batch) if self.is_nested else (batch,)
        for (path, choices), column in zip(self._leaves, columns, strict=True):
            if choices is None:
                check_finite(column, path)
                continue
            first, counts = choices
            flat = column.reshape(len(column), len(first))
            if (wrong := (flat < first) | (flat >= first + counts)).any():
                row, at = np.argwhere(wrong)[0]
                last = first[at] + counts[at] - 1
                raise InvalidValue(f"{path} is {flat[row, at]}, outside {first[at]} to {last}", row)

    def split(self, batch: Tree) -> list[Any]:
        """Each row as a value of its own, which the receiver may change."""
        return _split(self.tree, batch, len(trees.leaves(batch)[0]))


def check_finite(column: Array, name: str) -> None:
    if column.dtype.kind == "f" and not (finite := np.isfinite(column)).all():
        at = tuple(np.argwhere(~finite)[0])
        index = str([int(i) for i in at[1:]]) if at[1:] else ""
        raise InvalidValue(
            f"{name}{index} is {'NaN' if np.isnan(column[at]) else 'infinite'}", at[0]
        )


def described(value: Any) -> str:
    """Words for what was given in place of an array of the right form."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if hasattr(value, "requires_grad"):
        return f"a tensor with shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} values"
    return f"{value!r:.60}"


def as_reward(value: Any) -> float:
    if (array := as_numbers(value)) is None or array.size != 1:
        raise InvalidValue(f"reward is {value!r:.60}, not one number")
    return float(array.item())


def as_flag(value: Any, name: str) -> bool:
    if (array := as_numbers(value)) is None or array.size != 1 or array.item() not in (0, 1):
        raise InvalidValue(f"{name} is {value!r:.60}, not True or False")
    return bool(array.item())


def as_numbers(value: Any, convert: Callable[[Any], Array] = np.asarray) -> Array | None:
    """The value as an array, or None if it is ragged or holds anything but numbers."""
    try:
        array = convert(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _lowest(leaf: Any) -> Array:
    return np.full((1, *leaf.shape), getattr(leaf, "start", 0), leaf.dtype)


def _is_sequence(value: Any, length: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and len(value) == length
    return isinstance(value, tuple | list) and len(value) == length


def _with_tuples(space: Tree, value: Any) -> Any:
    if isinstance(space, dict) and isinstance(value, Mapping):
        return {key: _with_tuples(space.get(key), part) for key, part in value.items()}
    if isinstance(space, tuple) and _is_sequence(value, len(space)):
        return tuple(map(_with_tuples, space, value))
    return value


def _write(batch: Tree, row: int, value: Any, path: str) -> None:
    if isinstance(batch, dict):
        for key, part in batch.items():
            if not isinstance(value, Mapping) or key not in value:
                raise InvalidValue(f"{path} is not a dict with the key {key!r}", row)
            _write(part, row, value[key], f"{path}[{key!r}]")
    elif isinstance(batch, tuple):
        if not _is_sequence(value, len(batch)):
            raise InvalidValue(f"{path} is not a tuple of {len(batch)}", row)
        for index, part in enumerate(batch):
            _write(part, row, value[index], f"{path}[{index}]")
    elif batch.shape[1:] != (0,):  # Else it is a blank, which stands for a value of any kind.
        if (array := as_numbers(value)) is None:
            shown = value.tolist() if isinstance(value, np.ndarray) else value
            raise InvalidValue(f"{path} is {shown!r:.60}, not an array of numbers", row)
        if array.shape != (shape := batch.shape[1:]):
            raise InvalidValue(f"{path} has shape {array.shape}, but its space has {shape}", row)
        with np.errstate(invalid="ignore", over="ignore"):
            batch[row] = array
        if batch.dtype.kind != "f" and array.dtype != batch.dtype and (batch[row] != array).any():
            problem = f"{path} is {value!s:.60}, which its space's {batch.dtype} cannot hold"
            raise InvalidValue(problem, row)


def _cast(space: Tree, given: Any, rows: int, path: str) -> Tree:
    if isinstance(space, dict):
        for key in space.keys() - (given.keys() if isinstance(given, Mapping) else ()):
            raise InvalidValue(f"{path} is not a dict with the key {key!r}")
        return {key: _cast(x, given[key], rows, f"{path}[{key!r}]") for key, x in space.items()}
    if isinstance(space, tuple):
        if not _is_sequence(given, len(space)):
            raise InvalidValue(f"{path} is not a tuple of {len(space)}")
        return tuple(_cast(x, given[i], rows, f"{path}[{i}]") for i, x in enumerate(space))
    shape = (rows, *space.shape)
    if space.shape == (0,):  # A blank, which stands for a value of any kind.
        return np.zeros(shape, space.dtype)
    array = as_numbers(given)
    if (
        array is None
        or array.shape != shape
        or not np.can_cast(array.dtype, space.dtype, "same_kind")
    ):
        raise InvalidValue(f"{path} is {described(given)}, not {space.dtype} with shape {shape}")
    cast = array.astype(space.dtype, order="C")
    if cast.dtype.kind != "f" and cast.dtype != array.dtype and (lost := cast != array).any():
        raise InvalidValue(f"{path} has {array[lost][0]}, which {space.dtype} cannot hold")
    return cast


def _split(space: Tree, batch: Tree, rows: int) -> list[Any]:
    if isinstance(space, dict):
        parts = {key: _split(part, batch[key], rows) for key, part in space.items()}
        return [{key: values[row] for key, values in parts.items()} for row in range(rows)]
    if isinstance(space, tuple):
        columns = [_split(*pair, rows) for pair in zip(space, batch, strict=True)]
        return [tuple(values[row] for values in columns) for row in range(rows)]
    if isinstance(space, spaces.Discrete):
        return batch.tolist()  # type: ignore[no-any-return]
    return list(batch.copy()) if batch.ndim > 1 else [np.array(value) for value in batch]
