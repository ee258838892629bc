"""Indexing with a lookback, as every `get_*` and `set_*` of an Episode does it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flame_rl import Episode


def piece(lookback, body, wrap=int):
    """An episode whose actions and rewards are `body`, after `lookback`."""
    episode = Episode(0)
    for value in lookback:
        episode.add(wrap(value), 0, value)
    episode = episode.cut(len(lookback))
    for value in body:
        episode.add(wrap(value), 0, value)
    return episode


TABLE = [
    (None, {}, [7, 8, 9]),
    (0, {}, 7),
    (-1, {}, 9),
    (-4, {}, 6),
    (-1, {"back": True}, 6),
    (slice(-2, 1), {"back": True}, [5, 6, 7]),
    (slice(1, 5), {}, [8, 9]),
    (slice(1, 5), {"fill": 0}, [8, 9, 0, 0]),
    (slice(-5, 5), {"back": True, "fill": 0}, [0, 0, 4, 5, 6, 7, 8, 9, 0, 0]),
    (np.int32(-4), {}, 6),
    (np.uint8(2), {}, 9),
    ([0, -1, -4], {}, [7, 9, 6]),
    (np.array([0, -1, -4]), {}, [7, 9, 6]),
    (slice(np.int64(1), np.int64(3)), {}, [8, 9]),
    ([], {}, []),
    (slice(1, 10**15), {}, [8, 9]),
    (slice(10**15, -(10**15), -2), {}, [9, 7, 5]),
]


@pytest.mark.parametrize(("index", "options", "expected"), TABLE)
def test_the_lookback_table(index, options, expected):
    episode = piece([4, 5, 6], [7, 8, 9])
    assert len(episode) == 3
    assert episode.get_rewards(index, **options).tolist() == expected
    assert episode.get_actions(index, **options).tolist() == expected
    nested = piece([4, 5, 6], [7, 8, 9], lambda value: {"a": (np.array([value, value]),)})
    assert nested.get_actions(index, **options)["a"][0][..., 1].tolist() == expected


@pytest.mark.parametrize(("index", "back"), [(3, False), (-4, True), (-7, False), ([0, 3], False)])
def test_an_index_out_of_range_is_an_error(index, back):
    with pytest.raises(IndexError, match="3 values after a lookback of 3"):
        piece([4, 5, 6], [7, 8, 9]).get_rewards(index, back=back)


@pytest.mark.parametrize("index", [1.0, "0", [True, False, True]])
def test_only_integers_are_indices(index):
    with pytest.raises(TypeError, match="integer"):
        piece([], [7, 8, 9]).get_rewards(index)


@pytest.mark.parametrize("fill", [-1, 0.5, 300])
def test_a_fill_that_the_field_cannot_hold_still_reads_as_itself(fill):
    assert piece([], [7], np.uint8).get_actions([0, 1], fill=fill).tolist() == [7, fill]


@pytest.mark.parametrize(
    ("values", "index", "error"),
    [
        ([1, 2], None, ValueError),
        (1, slice(0, 2), ValueError),
        ([1, 2, 3, 4], slice(1, 5), IndexError),
        ([1], slice(1, 10**15), IndexError),
        (1, 3, IndexError),
        (0.5, 0, ValueError),
    ],
)
def test_a_set_of_the_wrong_range_length_or_kind_changes_nothing(values, index, error):
    episode = piece([4, 5, 6], [7, 8, 9])
    with pytest.raises(error):
        episode.set_actions(values, index)
    assert episode.actions.tolist() == [7, 8, 9]


positions = st.integers(-9, 9)
ends = st.none() | positions
slices = st.builds(slice, ends, ends, st.sampled_from([None, 2, 3, -1, -2]))
indices = positions | st.lists(positions, max_size=4, unique=True) | slices
sizes = st.integers(0, 4)


def places(index, lookback, total, back, clip):
    """Where an index points in the plain list of the lookback and the body."""

    def place(at, otherwise=None):
        return otherwise if at is None else at + (lookback if at >= 0 or back else total)

    if not isinstance(index, slice):
        return [place(at) for at in np.ravel(index).tolist()]
    step = index.step or 1
    start, stop = (lookback, total) if step > 0 else (total - 1, lookback - 1)
    start, stop = place(index.start, start), place(index.stop, stop)
    if not clip:
        return list(range(start, stop, step))
    # A list would count a negative place from its end.
    start, stop = (at if at >= 0 else -total - 1 for at in (start, stop))
    return list(range(total))[start:stop:step]


@settings(max_examples=300)
@given(sizes, sizes, indices, st.booleans(), st.sampled_from([None, -1]))
def test_get_agrees_with_a_plain_list(lookback, length, index, back, fill):
    model = list(range(10, 10 + lookback + length))
    episode = piece(model[:lookback], model[lookback:])
    wanted = places(index, lookback, len(model), back, clip=fill is None)
    expected = [model[at] if 0 <= at < len(model) else fill for at in wanted]
    if None in expected:
        with pytest.raises(IndexError):
            episode.get_rewards(index, back=back)
    else:
        got = episode.get_rewards(index, back=back, fill=fill).tolist()
        assert got == (expected[0] if isinstance(index, int) else expected)


@settings(max_examples=200)
@given(sizes, sizes, indices, st.booleans())
def test_set_agrees_with_a_plain_list(lookback, length, index, back):
    model = list(range(10, 10 + lookback + length))
    episode = piece(model[:lookback], model[lookback:])
    wanted = places(index, lookback, len(model), back, clip=False)
    values = -wanted[0] if isinstance(index, int) else [-at for at in wanted]
    if all(0 <= at < len(model) for at in wanted):
        episode.set_rewards(values, index, back=back)
        for at in wanted:
            model[at] = -at
    else:
        with pytest.raises(IndexError):
            episode.set_rewards(values, index, back=back)
    assert episode.get_rewards(slice(-lookback, None), back=True).tolist() == model
