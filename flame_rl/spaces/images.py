"""Which Boxes of an observation are images or boards, and which are only tables of numbers.

The guess is made once, from the env's own space, and travels on the Box through the connectors.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from flame_rl.errors import InputError
from flame_rl.spaces import Space, Tree, as_tree, from_tree, has_bounds, leaves, tree_map
from flame_sdk.internal import suggest

ImageRule = str | Mapping[str, str]
"""The setting `images`: one of RULES, or one for each of some keys of a Dict."""
BY_SHAPE = "by_shape"
"""The rule of formats 1 and 2: any Box of 3 or 4 axes and at least 8 by 8 is an image."""
RULES = ("auto", "none", "channels_first", "channels_last", "board", BY_SHAPE)

_LEAST_SIDE, _LEAST_NATURE_SIDE, _WIDEST_FEATURES = 8, 36, 32


class Reading(NamedTuple):
    """What a Box is taken for: a "table", an "image" or a "board"."""

    kind: str
    channels_last: bool = False
    is_by_shape: bool = False


class Convolution(NamedTuple):
    """One layer of the built-in CNN, in the order of `nn.Conv2d`'s arguments."""

    channels: int
    kernel: int
    stride: int
    padding: int = 0

    def sides_after(self, sides: Sequence[int]) -> list[int]:
        return [(side + 2 * self.padding - self.kernel) // self.stride + 1 for side in sides]


NATURE_CONVOLUTIONS = (Convolution(32, 8, 4), Convolution(64, 4, 2), Convolution(64, 3, 1))
"""Those of Mnih et al. (2015)."""


def convolutions(reading: Reading, sides: Sequence[int]) -> list[Convolution]:
    """Those of Mnih et al. (2015), with more for a camera's frames; finer ones for a small image;
    and for a board, ones that keep every cell."""
    if reading.kind == "board" or min(sides) < _LEAST_SIDE:
        return [Convolution(32, 3, 1, 1)] * 2
    if min(sides) < _LEAST_NATURE_SIDE:
        return [Convolution(16, 3, 2), Convolution(32, 3, 1)]
    plan = list(NATURE_CONVOLUTIONS)
    for layer in plan:
        sides = layer.sides_after(sides)
    is_large = sides[0] * sides[1] > _WIDEST_FEATURES**2 and not reading.is_by_shape
    while is_large and sides[0] * sides[1] > (_WIDEST_FEATURES / 2) ** 2:
        plan.append(Convolution(64, 3, 2, 1))
        sides = plan[-1].sides_after(sides)
    return plan


def interpret(space: Space, rule: ImageRule) -> Space:
    """The space with a Reading on each Box that has none yet."""
    if rule == BY_SHAPE:
        return space

    def mark(tree: Tree, rule: ImageRule) -> Tree:
        if isinstance(rule, str):
            return tree_map(lambda leaf: _marked(leaf, rule), tree)
        if not isinstance(tree, dict):
            return mark(tree, "auto")
        return {key: mark(part, rule.get(key, "auto")) for key, part in tree.items()}

    return from_tree(mark(as_tree(space), rule))


def check_keys(space: Space, rule: ImageRule) -> None:
    keys = list(space) if isinstance(space, spaces.Dict) else []
    for key in () if isinstance(rule, str) else rule.keys() - keys:
        hint = suggest(key, map(str, keys)) if keys else "It is no Dict, so give one value."
        raise InputError(f"images names {key!r}, which the observation lacks. {hint}")


def reading_of(box: spaces.Box) -> Reading:
    return vars(box).get("flame_reading") or _by_shape(box)


def read_like(original: spaces.Box, box: spaces.Box) -> spaces.Box:
    """`box`, which a connector has made of `original`, is taken for the same thing."""
    vars(box)["flame_reading"] = vars(original).get("flame_reading")
    return box


def is_image(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Box) and reading_of(leaf).kind != "table"


def has_image(space: Space) -> bool:
    """Whether any part is taken for an image or a board, and so goes through the CNN."""
    return any(map(is_image, leaves(as_tree(space))))


def needs_normalizing(leaf: Any) -> bool:
    """The CNN scales an image by its bounds, if it has any."""
    if not is_image(leaf):
        return isinstance(leaf, spaces.Box)
    return not (reading_of(leaf).is_by_shape or has_bounds(leaf).all())


def pixel_scale(image: spaces.Box) -> tuple[float, float]:
    """What the built-in CNN subtracts from each pixel, and what it then divides by."""
    low, high = float(image.low.min()), float(image.high.max())
    return (low, high - low) if 0 < high - low < 1e6 else (0.0, 1.0)


def sides_of(box: spaces.Box, channels_last: bool) -> tuple[int, ...]:
    return box.shape[-3:-1] if channels_last else box.shape[-2:]


def _marked(leaf: Any, rule: str) -> Any:
    if not isinstance(leaf, spaces.Box) or vars(leaf).get("flame_reading"):
        return leaf
    has_channels = len(leaf.shape) > 2
    if rule == "none" or len(leaf.shape) < 2:
        reading = Reading("table")
    elif rule == "board":
        reading = Reading("board", has_channels and _channels_last(leaf.shape))
    elif rule in ("channels_first", "channels_last"):
        reading = Reading("image", has_channels and rule == "channels_last")
    else:
        reading = _by_shape(leaf) if rule == BY_SHAPE else _guess(leaf)
    vars(marked := copy.copy(leaf))["flame_reading"] = reading
    return marked


def _guess(box: spaces.Box) -> Reading:
    low, high, is_float = box.low.min(), box.high.max(), box.dtype.kind == "f"
    is_bytes = box.dtype == np.uint8 and high == 255
    is_uniform = (box.low == low).all() and (box.high == high).all()
    has_pixels = is_bytes or (
        is_uniform and low in (-1, 0) and high in ((1, 255) if is_float else (255,))
    )
    if len(box.shape) == 2:
        is_grey = has_pixels and (high == 255 or box.shape[0] == box.shape[1])
        least = 16 if box.dtype == np.uint8 else _LEAST_NATURE_SIDE if is_grey else np.inf
        return Reading("image" if min(box.shape) >= least else "table")
    last = _channels_last(box.shape)
    sides, planes = sides_of(box, last), box.shape[-1 if last else -3]
    if len(box.shape) > 4 or min(sides) < _LEAST_SIDE:
        return Reading("table")
    if has_pixels:
        return Reading("board" if planes > 4 and max(sides) < 20 else "image", last)
    if not is_float and low > -256 and high < 256:
        return Reading("board" if max(sides) < _LEAST_NATURE_SIDE else "image", last)
    return Reading("image", last) if min(sides) >= 32 and planes <= 4 else Reading("table")


def _channels_last(shape: Sequence[int]) -> bool:
    """Up to 4 at one end are channels. Otherwise the sides are the pair that is nearer a square."""
    first, middle, last = shape[-3:]
    if min(first, last) <= 4:
        return last < first
    return max(first / middle, middle / first) < max(last / middle, middle / last)


def _by_shape(box: spaces.Box) -> Reading:
    last = len(box.shape) > 2 and box.shape[-1] < box.shape[-3]
    if len(box.shape) == 2:
        is_picture = box.dtype == np.uint8 and min(box.shape) >= 16
    else:
        is_picture = len(box.shape) in (3, 4) and min(sides_of(box, last)) >= _LEAST_SIDE
    return Reading("image" if is_picture else "table", last, is_by_shape=True)
