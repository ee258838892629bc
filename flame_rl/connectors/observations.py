"""Connectors that reshape, scale or select from the present observation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.connectors.base import ObservationConnector, Steps
from flame_rl.errors import InputError
from flame_rl.spaces import (
    MOST_CHOICES,
    Array,
    Space,
    Tree,
    as_tree,
    categories,
    from_tree,
    leaves,
    tree_map,
    unbounded,
)
from flame_rl.spaces.checks import InvalidValue
from flame_rl.spaces.images import is_image, needs_normalizing, read_like
from flame_rl.spaces.mask_parts import REMEDY, count_choices, join_mask, mask_parts
from flame_sdk.internal import suggest

Moments = tuple[int, Array, Array]
"""A count of samples, and their mean and variance."""
_FLOAT32_ROUNDING, _SUM_ROUNDING = 2.0**-24, 1e-12
_LEAST_STD = 1e-14
"""A simulator's float64 arithmetic leaves about this much where a value should be 0."""


class Flatten(ObservationConnector):
    """Joins everything but images into one float32 vector, with choices as one-hot vectors.

    With images, it gives a tuple: the vector if there is one, and then each image.
    """

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        self._leaves = leaves(as_tree(observation_space))
        self._images = [i for i, leaf in enumerate(self._leaves) if is_image(leaf)]
        self._others = {
            i: FlatEncoder(x) for i, x in enumerate(self._leaves) if i not in self._images
        }
        vector = [unbounded(sum(e.size for e in self._others.values()))] if self._others else []
        if not self._images:
            return vector[0]
        return spaces.Tuple(vector + [self._leaves[i] for i in self._images])

    def __call__(self, steps: Steps) -> Tree:
        return self._join(steps.observations(), FlatEncoder.__call__, np.hstack)

    def _on_tensors(self, step: Any) -> Tree:
        return self._join(step.observations, lambda e, column: e.export(column, step), step.join)

    def _join(self, observations: Tree, encode: Any, hstack: Any) -> Tree:
        columns = leaves(observations)
        parts = [encode(encoder, columns[i]) for i, encoder in self._others.items()]
        vector = [hstack(parts)] if len(parts) > 1 else parts
        return (*vector, *(columns[i] for i in self._images)) if self._images else vector[0]


class FlatEncoder:
    """Turns a batch of one leaf's values into float32 vectors of `size`."""

    def __init__(self, leaf: Any) -> None:
        self._width = self.size = int(np.prod(leaf.shape))
        self._one_hot = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        if self._one_hot:
            first, counts = categories(leaf)
            if counts.sum(dtype=float) > MOST_CHOICES:
                raise InputError(
                    f"As one-hot vectors, {leaf!r:.80} would have over {MOST_CHOICES:,} values. "
                    "Give a network= with an embedding, or have the env give a Box."
                )
            self._owners = np.repeat(np.arange(len(counts)), counts)
            self._values = np.concatenate(
                [a + np.arange(n) for a, n in zip(first, counts, strict=True)]
            )
            self.size = len(self._values)

    def __call__(self, column: Array) -> Array:
        flat = column.reshape(len(column), self._width)
        if self._one_hot:
            flat = flat[:, self._owners] == self._values
        return flat.astype(np.float32, copy=False)

    def export(self, column: Any, step: Any) -> Any:
        flat = step.rows(column)
        if self._one_hot:
            flat = flat.long()[:, step.constant(self._owners)] == step.constant(self._values)
        return flat.float()


class NormalizeObservations(ObservationConnector):
    """Scales each Box but bounded images by the mean and standard deviation in training.

    A value that never varied there becomes 0, since no network has learned what it means.

    Args:
        clip: The most standard deviations that a value may be from its mean.
        keys: Of a Dict observation: scale only these, and leave the others as they are.
        images: Scale bounded images too.
    """

    def __init__(
        self, clip: float = 10.0, *, keys: Sequence[str] = (), images: bool = False
    ) -> None:
        if not clip > 0:
            raise InputError(f"NormalizeObservations needs a clip above 0, not {clip}.")
        self._clip, self._scales_images = clip, bool(images)
        self._keys = (keys,) if isinstance(keys, str) else tuple(keys)

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        self.state |= {"count": np.array(0), "epsilon": np.array(0.0)}
        self._resolutions: list[float] = []
        """For each leaf, the share of a value under which its variation is only rounding."""
        self._wide: list[int] = []
        """The leaves whose values float32 cannot all hold."""

        def register(leaf: Any) -> int | None:
            if not (needs_normalizing(leaf) or (self._scales_images and is_image(leaf))):
                return None
            number = len(self._resolutions)
            rounding = np.finfo(leaf.dtype).eps if leaf.dtype.kind == "f" else 0
            self._resolutions.append(max(min(float(rounding), _FLOAT32_ROUNDING), _SUM_ROUNDING))
            if leaf.dtype.itemsize > 4 or leaf.dtype.kind != "f":
                self._wide.append(number)
            self.state[f"mean{number}"] = np.zeros(leaf.shape)
            self.state[f"variance{number}"] = np.ones(leaf.shape)
            return number

        tree = as_tree(observation_space)
        if self._keys:
            self._numbers: Tree = {
                key: tree_map(register if key in self._keys else lambda _: None, part)
                for key, part in keys_of(observation_space, self._keys).items()
            }
        else:
            self._numbers = tree_map(register, tree)
        self._scales: dict[int, tuple[Array, Array]] = {}

        def scaled(leaf: Any, number: int | None) -> Any:
            return leaf if number is None else read_like(leaf, unbounded(*leaf.shape))

        return from_tree(tree_map(scaled, tree, self._numbers))

    def __call__(self, steps: Steps) -> Tree:
        return tree_map(self._scale, self._numbers, steps.observations())

    def update(self, steps: Steps) -> None:
        self._absorb(self._measure(steps))

    def _on_tensors(self, step: Any) -> Tree:
        def scale(number: int | None, leaf: Any) -> Any:
            if number is None:
                return leaf
            mean, factor = map(step.precise, self._scaling(number))
            return ((leaf.to(step.dtype) - mean) * factor).float().clamp(-self._clip, self._clip)

        return tree_map(scale, self._numbers, step.observations)

    def _needs_float64(self, share: float = 0.01) -> bool:
        """Whether float32 would round some value by over this share of its standard deviation."""
        scalings = (self._scaling(number) for number in self._wide)
        return any(
            ((abs(mean) * f > 2**24 * share) | ((f > 0) & (f < 1e-37))).any()
            for mean, f in scalings
        )

    def _measure(self, steps: Steps) -> list[Moments]:
        return [*map(_moments_of, self._scaled_columns(steps.observations()))]

    def _scaled_columns(self, observations: Tree) -> list[Any]:
        pairs = leaves(tree_map(lambda *pair: list(pair), self._numbers, observations))
        return [column for number, column in pairs if number is not None]

    def _absorb(self, measured: list[Moments]) -> None:
        state, total = self.state, self.state["count"]
        for number, later in enumerate(measured):
            mean, variance = f"mean{number}", f"variance{number}"
            earlier = state["count"], state[mean], state[variance]
            total, state[mean], state[variance] = _merge(earlier, later)
        state["count"] = total

    def _scaling(self, number: int) -> tuple[Array, Array]:
        variance = self.state[f"variance{number}"]
        if self._scales.get(number, (None,))[0] is not variance:
            std, epsilon = np.sqrt(variance + self.state["epsilon"]), self.state["epsilon"]
            noise = self._resolutions[number] * abs(self.state[f"mean{number}"]) + _LEAST_STD
            varies = (std > noise) | (epsilon > 0)
            self._scales[number] = variance, np.asarray(varies / np.where(varies, std, 1))
        return self.state[f"mean{number}"], self._scales[number][1]

    def _scale(self, number: int | None, column: Array) -> Array:
        if number is None:
            return column
        mean, factor = self._scaling(number)
        scaled: Array = column - mean
        scaled *= factor
        np.maximum(scaled, -self._clip, out=scaled)
        return np.minimum(scaled, self._clip, out=scaled).astype(np.float32)


class HideKeys(ObservationConnector):
    """Drops keys from a Dict observation."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        if not self.keys:
            raise InputError("HideKeys needs at least one key.")

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        return _without(observation_space, self.keys)

    def __call__(self, steps: Steps) -> Tree:
        return {key: part for key, part in steps.observations().items() if key not in self.keys}

    def _on_tensors(self, step: Any) -> Tree:
        return {key: part for key, part in step.observations.items() if key not in self.keys}


class ActionMask(ObservationConnector):
    """Rules out actions, by a key of the "observation" (which it takes out) or of the "info".

    A mask has a true or false for each choice of each discrete part of the action, end to end.
    """

    def __init__(self, source: str = "observation", key: str = "action_mask") -> None:
        if source not in ("observation", "info"):
            raise InputError(f'A mask\'s source is "observation" or "info", not {source!r}.')
        self.source, self.key = source, key

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        self._actions = as_tree(action_space)
        self._size = count_choices(self._actions)
        if not self._size:
            raise InputError(f"{action_space} has no choices to mask. Leave ActionMask out.")
        if self.source == "info":
            return observation_space
        return _without(observation_space, [self.key])

    def __call__(self, steps: Steps) -> Tree:
        observations = steps.observations()
        if self.source == "info":
            return observations
        return {key: part for key, part in observations.items() if key != self.key}

    def _on_tensors(self, step: Any) -> Tree:
        rest = step.observations
        if self.source == "info":
            given = step.input(self.key, np.ones(self._size, bool))
        else:
            given = (rest := dict(rest)).pop(self.key)
        parts = mask_parts(self._actions, given, self._name)
        mask = step.join([step.rows(value).float() for part in parts for value in part.values]) != 0
        step.masks = mask if step.masks is None else step.masks & mask
        return rest

    def mask(self, steps: Steps) -> Array:
        given = steps.infos() if self.source == "info" else steps.observations()
        if self.key not in given:
            return np.zeros((len(steps), self._size), bool)
        values = join_mask(self._actions, given[self.key], self._name, len(steps))
        mask: Array = values != 0
        # Indices of choices, or 0 and -inf to add to logits, would allow the wrong ones.
        if (odd := values != mask).any():
            problem = f"{self._name} holds {values[odd][0]}. {REMEDY}"
            raise InvalidValue(problem, odd.any(axis=1).argmax())
        return mask

    @property
    def _name(self) -> str:
        return f"{self.source}[{self.key!r}]"


def keys_of(space: Space, keys: Sequence[str]) -> dict[str, Any]:
    """The parts of a Dict space, which must have these keys."""
    tree = as_tree(space)
    if not isinstance(tree, dict):
        raise InputError(f"Only a Dict observation has keys such as {keys[0]!r}, not {space}.")
    for key in keys:
        if key not in tree:
            raise InputError(f"The observation has no key {key!r}. {suggest(key, map(str, tree))}")
    return tree


def _without(space: Space, keys: Sequence[str]) -> Space:
    tree = keys_of(space, keys)
    if not tree.keys() - set(keys):
        raise InputError(f"Without {list(keys)}, the policy would see nothing. Leave it one key.")
    return from_tree({key: part for key, part in tree.items() if key not in keys})


def _moments_of(values: Array) -> Moments:
    return len(values), values.mean(axis=0, dtype=np.float64), values.var(axis=0, dtype=np.float64)


def _merge(earlier: Moments, later: Moments) -> Moments:
    (count, mean, variance), (more, new_mean, new_variance) = earlier, later
    share, gap = more / (count + more), new_mean - mean
    pooled = (1 - share) * variance + share * new_variance + share * (1 - share) * gap**2
    return count + more, np.asarray(mean + share * gap), np.asarray(pooled)
