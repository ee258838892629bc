"""The Gymnasium spaces that are supported: as trees of leaves, as plain data, and as actions."""

from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.errors import InputError
from flame_rl.spaces.trees import Array as Array
from flame_rl.spaces.trees import Tree as Tree
from flame_rl.spaces.trees import leaves as leaves
from flame_rl.spaces.trees import named_leaves
from flame_rl.spaces.trees import tree_map as tree_map

Space = spaces.Space[Any]
MOST_CHOICES = 2**22
"""In an action space, or in an observation that is given as one-hot vectors."""
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Gymnasium stores an integer Box's infinite bounds as the limits of its dtype, or 2 within them.
_AS_GOOD_AS_UNBOUNDED = {"f": 1e30, "i": 2**31 - 3}


def as_tree(space: Space) -> Tree:
    if isinstance(space, spaces.Dict):
        return {key: as_tree(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(as_tree(part) for part in space.spaces)
    return space


def from_tree(tree: Tree) -> Space:
    if isinstance(tree, dict):  # As pairs, since Dict would sort a dict's keys.
        return spaces.Dict([(key, from_tree(part)) for key, part in tree.items()])
    if isinstance(tree, tuple):
        return spaces.Tuple([from_tree(part) for part in tree])
    return tree  # type: ignore[no-any-return]


def check_supported(space: Space, name: str) -> None:
    for path, leaf in named_leaves(as_tree(space), name):
        if not isinstance(leaf, _LEAVES):
            raise InputError(
                f"{path} is {leaf!r:.100}, which is not supported. Use Gymnasium's Box, Discrete, "
                "MultiDiscrete or MultiBinary, or a Dict or Tuple of those, through a wrapper if "
                "the env is not yours."
            )
    if not sum(np.prod(leaf.shape) for leaf in leaves(as_tree(space))):
        raise InputError(f"{name} is {space}, which is empty. Give it at least one value.")


def with_blanks(space: Space) -> tuple[Space, dict[str, str]]:
    """A Dict with an empty Box for each key that is not supported, and the spaces of those keys."""
    tree = as_tree(space)
    parts = tree.items() if isinstance(tree, dict) else ()
    odd = {
        key: f"{from_tree(part)!r:.100}"
        for key, part in parts
        if not all(isinstance(leaf, _LEAVES) for leaf in leaves(part))
    }
    odd = odd if len(odd) < len(parts) else {}  # With nothing left, there is nothing to hide.
    return from_tree(tree | dict.fromkeys(odd, unbounded(0))) if odd else space, odd


def categories(leaf: Any) -> tuple[Array, Array]:
    """For each value of a leaf that is not a Box: its first choice, and how many it has."""
    if isinstance(leaf, spaces.MultiBinary):
        size = int(np.prod(leaf.shape))
        return np.zeros(size, np.int64), np.full(size, 2)
    counts = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
    return np.ravel(leaf.start).astype(np.int64), counts.astype(np.int64)


def has_bounds(box: spaces.Box) -> Array:
    """Which of its values are bounded on both sides."""
    farthest = np.maximum(abs(box.low.astype(np.float64)), abs(box.high.astype(np.float64)))
    return np.asarray(farthest < _AS_GOOD_AS_UNBOUNDED["f" if box.low.dtype.kind == "f" else "i"])


def unbounded(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def space_to_data(space: Space) -> Tree:
    """Lists and arrays that `space_from_data` turns back into the space."""

    def describe(leaf: Any) -> list[Any]:
        if isinstance(leaf, spaces.Box):
            return ["Box", leaf.low, leaf.high]
        if isinstance(leaf, spaces.Discrete):
            return ["Discrete", int(leaf.n), int(leaf.start), str(leaf.dtype)]
        if isinstance(leaf, spaces.MultiDiscrete):
            return ["MultiDiscrete", leaf.nvec, leaf.start]
        return ["MultiBinary", leaf.n]

    return tree_map(describe, as_tree(space))


def space_from_data(data: Tree) -> Space:
    def build(leaf: list[Any]) -> Space:
        match leaf:
            case ["Box", low, high]:
                return spaces.Box(low, high, low.shape, low.dtype)
            case ["Discrete", n, start, dtype]:
                extra: Any = {} if dtype == "int64" else {"dtype": dtype}  # Not in Gymnasium 0.29.
                return spaces.Discrete(n, start=start, **extra)
            case ["MultiDiscrete", counts, start]:
                return spaces.MultiDiscrete(counts, counts.dtype, start=start)
        return spaces.MultiBinary(leaf[1])

    return from_tree(tree_map(build, data))


def plain(space: Space) -> Space:
    """Of Gymnasium's own classes, so that a user's subclass can stay on the executor."""
    return space_from_data(space_to_data(space))


def difference(stored: Space, given: Space, name: str, *, bounds: bool) -> str | None:
    """Words for the first leaf at which two spaces differ. A Box's bounds count only if asked."""
    ours, theirs = (dict(named_leaves(as_tree(space), name)) for space in (stored, given))
    for path in ours | theirs:
        a, b = ours.get(path, "missing"), theirs.get(path, "missing")
        boxes = isinstance(a, spaces.Box) and isinstance(b, spaces.Box)
        if a.shape != b.shape if boxes and not bounds else a != b:
            return f"{path} is {a} in the policy and {b} in the env"
    return None


def mismatch(policy: Any, env: Any, *, bounds: bool = True) -> str | None:
    """As `difference`, for two things that each have an observation and an action space."""
    for name in ("observation_space", "action_space"):
        if problem := difference(getattr(policy, name), getattr(env, name), name, bounds=bounds):
            return problem
    return None


class ActionLayout:
    """An action space as a network sees it: continuous values, and then groups of choices.

    A sample is float32 [continuous + groups]: the values as drawn, then each group's index.
    """

    def __init__(self, space: Space) -> None:
        self._tree = as_tree(space)
        boxes = [leaf for leaf in leaves(self._tree) if isinstance(leaf, spaces.Box)]
        others = [leaf for leaf in leaves(self._tree) if not isinstance(leaf, spaces.Box)]
        self.continuous = sum(int(np.prod(leaf.shape)) for leaf in boxes)
        if sum(categories(leaf)[1].sum(dtype=float) for leaf in others) > MOST_CHOICES:
            raise InputError(
                f"The action space {space!r:.80} has over {MOST_CHOICES:,} choices, and a network "
                "has an output for each. Split it into the parts of a MultiDiscrete, or use a Box."
            )
        self.counts = np.array([n for leaf in others for n in categories(leaf)[1]], np.int64)
        """How many choices each group has."""
        self.choices = int(self.counts.sum())
        self.bounded = np.concatenate([np.ones(0, bool), *(has_bounds(x).ravel() for x in boxes)])
        """Which continuous values have both bounds."""
        within = np.arange(self.counts.max(initial=1))
        self.real = within < self.counts[:, None]
        """[groups, widest]: which places hold a choice, when groups are padded to one width."""
        self.places = ((np.cumsum(self.counts) - self.counts)[:, None] + within) * self.real
        """[groups, widest]: where each of those is among all choices."""
        at = {True: 0, False: self.continuous}

        def plan(leaf: Any) -> list[Any]:
            is_box, size = isinstance(leaf, spaces.Box), int(np.prod(leaf.shape))
            at[is_box] += size
            first = None if is_box else categories(leaf)[0]
            return [slice(at[is_box] - size, at[is_box]), leaf.shape, first]

        self.plans = tree_map(plan, self._tree)
        """For each leaf: its columns of a sample, its shape, and any first choices."""

    def decode(self, samples: Array) -> Tree:
        """Samples as a batch shaped like the space, with every Box still float32."""

        def leaf(plan: list[Any]) -> Array:
            columns, shape, first = plan
            values: Array = samples[:, columns]
            if first is not None:
                values = values.astype(np.int64) + first
            return values.reshape(len(samples), *shape)

        return tree_map(leaf, self.plans)

    def _encode(self, actions: Tree) -> Array:
        """The inverse of `decode`."""
        rows = len(leaves(actions)[0])
        samples = np.zeros((rows, self.continuous + len(self.counts)), np.float32)
        for (columns, _, first), values in zip(leaves(self.plans), leaves(actions), strict=True):
            samples[:, columns] = values.reshape(rows, -1) - (0 if first is None else first)
        return samples

    def cast(self, actions: Tree) -> Tree:
        """A batch in the space's own dtypes."""
        return tree_map(_cast, self._tree, actions)


def _cast(leaf: Any, values: Array) -> Array:
    if values.dtype.kind == "f" and leaf.dtype.kind != "f":
        values = np.rint(values)
    return values.astype(leaf.dtype, copy=False)
