"""Hypothesis strategies for every supported space, with all its options."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_shapes = st.sampled_from([(1,), (3,), (2, 2), (2, 1, 2)])
_float_bounds = [(-1, 1), (0.1, 0.7), (3, 3), (-np.inf, np.inf), (2, np.inf), (-np.inf, -5)]
_whole_bounds = [
    (0, 255, np.uint8),
    (-3, 4, np.int64),
    (-np.inf, np.inf, np.int64),
    (0, np.inf, np.int32),
    (0, 1, np.bool_),
]


@st.composite
def _boxes(draw):
    shape = draw(_shapes | st.just(()))
    if draw(st.booleans()):
        low, high, dtype = draw(st.sampled_from(_whole_bounds))
        return spaces.Box(low, high, shape, dtype)
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64]))
    pairs = [draw(st.sampled_from(_float_bounds)) for _ in range(int(np.prod(shape)))]
    low, high = (np.array(side, dtype).reshape(shape) for side in zip(*pairs, strict=True))
    return spaces.Box(low, high, shape, dtype)


@st.composite
def _multi_discretes(draw):
    shape, dtype = draw(_shapes), draw(st.sampled_from([np.int64, np.int8, np.uint8]))
    counts, starts = np.random.default_rng(draw(st.integers(0, 99))).integers(1, 5, (2, *shape))
    return spaces.MultiDiscrete(counts, dtype, start=starts - 3 * (dtype != np.uint8))


_leaves = st.one_of(
    _boxes(),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    _multi_discretes(),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | _shapes),
)


def _composites(parts):
    keys = st.sampled_from(["z", "a", "a.b", 3])
    pairs = st.lists(st.tuples(keys, parts), min_size=1, max_size=3, unique_by=lambda p: p[0])
    return pairs.map(spaces.Dict) | st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)


any_space = st.recursive(_leaves, _composites, max_leaves=5)


def choice_counts(space):
    """How many choices each discrete value of a space has, in order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return [count for part in parts for count in choice_counts(part)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, spaces.Box):
        return []
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
