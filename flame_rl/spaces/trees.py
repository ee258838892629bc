"""Trees: an array, or dicts and tuples of trees. A batch has its rows on each leaf's first axis."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tree = Any
Array = NDArray[Any]


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if isinstance(tree, dict):
        return {k: tree_map(function, v, *(o[k] for o in others)) for k, v in tree.items()}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    if isinstance(tree, dict | tuple):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [leaf for part in parts for leaf in leaves(part)]
    return [tree]


def named_leaves(tree: Tree, name: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `observation['arm'][0]`."""
    if isinstance(tree, dict | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from named_leaves(part, f"{name}[{key!r}]")
    else:
        yield name, tree


def take(tree: Tree, rows: Any) -> Tree:
    return tree[rows] if type(tree) is np.ndarray else tree_map(lambda leaf: leaf[rows], tree)


def take_rows(tree: Tree, rows: Any) -> Tree:
    """As `take` for an array of integers, which is quicker. Leaves may be tensors."""
    return tree_map(lambda x: x.take(rows, axis=0) if isinstance(x, np.ndarray) else x[rows], tree)


def put(tree: Tree, rows: Any, values: Tree) -> None:
    tree_map(lambda leaf, value: leaf.__setitem__(rows, value), tree, values)


def copy(tree: Tree) -> Tree:
    return tree.copy() if type(tree) is np.ndarray else tree_map(np.array, tree)


def zeros_like(tree: Tree, rows: int) -> Tree:
    return tree_map(lambda leaf: np.zeros((rows, *leaf.shape[1:]), leaf.dtype), tree)


def row_bytes(tree: Tree) -> int:
    return sum(leaf.itemsize * math.prod(leaf.shape[1:]) for leaf in leaves(tree))


def where(chosen: Array, tree: Tree, otherwise: Tree) -> Tree:
    """The chosen rows of one tree, and the other rows of another."""
    return tree_map(lambda a, b: np.where(chosen, a.T, b.T).T, tree, otherwise)


def concatenate(trees: Sequence[Tree], sizes: Sequence[int] = ()) -> Tree:
    """Joins rows. Given each tree's size, a key that some dicts lack is filled with zeros."""
    first = trees[0]
    if isinstance(first, tuple):
        return tuple(concatenate(parts, sizes) for parts in zip(*trees, strict=True))
    if not isinstance(first, dict):
        return np.concatenate(trees)
    keys = list(first)
    if all(list(tree) == keys for tree in trees):  # As is usual, and far quicker for many.
        columns = zip(*map(dict.values, trees), strict=True)
        return {key: concatenate(parts, sizes) for key, parts in zip(keys, columns, strict=True)}
    joined = {}
    for key in dict.fromkeys(key for tree in trees for key in tree):
        parts = [tree.get(key) for tree in trees]
        if sizes and any(part is None for part in parts):
            known = next(part for part in parts if part is not None)
            parts = [
                zeros_like(known, n) if p is None else p for p, n in zip(parts, sizes, strict=True)
            ]
        joined[key] = concatenate(parts, sizes)
    return joined


def put_infos(infos: dict[str, Array], size: int, rows: Any, new: dict[str, Array]) -> None:
    """Replaces some rows of info columns, where either side may lack keys."""
    for key in infos.keys() - new.keys():
        infos[key][rows] = 0
    for key, values in new.items():
        column = infos[key] if key in infos else zeros_like(values, size)
        infos[key] = column.astype(np.result_type(column, values), copy=False)
        infos[key][rows] = values


def ranges(starts: Array, lengths: Array, stride: int = 1) -> Array:
    """`lengths[i]` rows from `starts[i]` on, `stride` apart, joined over all i."""
    offsets = starts - stride * (np.cumsum(lengths) - lengths)
    return np.repeat(offsets, lengths) + np.arange(0, stride * lengths.sum(), stride)  # type: ignore[no-any-return]


def sums(values: Array, lengths: Array) -> Array:
    """Of each stretch of `lengths` values, added from left to right."""
    totals = np.bincount(np.repeat(np.arange(len(lengths)), lengths), values, len(lengths))
    return totals.astype(np.float64, copy=False)  # With no values at all, they are integers.
