"""ReplayStorage, against a model that keeps each episode as a list."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flame_rl.data.batch import Batch
from flame_rl.data.replay import ReplayStepReader, ReplayStorage, phase
from flame_rl.data.sum_tree import SumTree

ROW = {"observations": np.zeros((1, 2), np.int16), "rewards": np.zeros(1)}


def piece(seed, start, length, ending=None, lookback=0):
    """Observations are (seed, step), and step t pays t + 1."""
    lookback = min(lookback, start)
    steps = np.arange(start - lookback, start + length + 1)
    table = {
        "observations": np.stack([steps * 0 + seed, steps], axis=1).astype(np.int16),
        "rewards": np.append(steps[1:], 0.0),
        "infos": {},
    }
    fields = lookback, length, start, seed, ending == "terminated", ending == "truncated"
    return Batch(table, *(np.array([field]) for field in fields))


def seen(replay, rows):
    return replay.table["observations"][rows]


def sample(replay, count=200, n=1, gamma=0.9, importance=1.0):
    return replay.sample(count, n, gamma, importance, np.random.default_rng(0))


def test_two_episodes_of_three_steps_give_six_transitions_and_none_between_them():
    replay = ReplayStorage(100, ROW)
    replay.add(Batch.join([piece(1, 0, 3, "terminated"), piece(2, 0, 2)]))
    replay.add(piece(2, 2, 1, "terminated"))
    pairs = {(*a, *b) for a, b in zip(*seen(replay, sample(replay).window).tolist(), strict=True)}
    assert pairs == {(seed, t, seed, t + 1) for seed in (1, 2) for t in range(3)}
    assert (len(replay), replay.table["observations"].dtype) == (8, np.int16)


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("cut", [3, 5, 6])
def test_the_steps_after_a_lost_life_are_drawn_with_the_frames_that_the_policy_saw(cut, length):
    """The life is lost at step 5: after the first fragment, at its end, or within it."""
    replay = ReplayStorage(100, ROW, lookback=3, length=length)
    for start, steps in ((0, cut), (cut, 12 - cut)):
        batch = piece(1, start, steps, lookback=3)
        batch.table |= {"actions": np.zeros(len(batch.elapsed)), "extras": {}}
        batch.terminate_at(np.flatnonzero((batch.elapsed == 5) & (start < 5)))
        replay.add(batch)
    drawn = sample(replay)
    rows = np.unique(drawn.window[:-1][drawn.real])
    steps = seen(replay, rows)[:, 1]
    assert sorted(steps) == list(range(12))
    for back in range(4):
        frames = ReplayStepReader(replay, rows, 3).read("observations", back)
        assert frames[:, 1].tolist() == np.maximum(steps - back, 0).tolist()
    ends = seen(replay, drawn.window[1:][drawn.discounts == 0])[:, 1]
    assert set(ends) == {5}


def test_a_replay_that_was_stored_before_it_kept_lookback_goes_on_without():
    replay = ReplayStorage(100, ROW, lookback=3)
    replay.load_state_dict({k: v for k, v in replay.state_dict().items() if k != "keeps_lookback"})
    replay.add(piece(1, 5, 5, lookback=3))
    assert set(seen(replay, sample(replay).window[0])[:, 1]) == {8, 9}
    assert replay.state_dict()["keeps_lookback"] is False


@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1), (None, 10)])
def test_only_a_terminated_episode_has_no_future(ending, target):
    replay = ReplayStorage(10, ROW)
    replay.add(piece(0, 0, 1, ending))
    drawn = sample(replay, 1, n=3)
    assert (drawn.returns + drawn.discounts * 10).item() == pytest.approx(target)


def test_adding_nothing_does_nothing():
    replay = ReplayStorage(10, ROW)
    replay.add(piece(0, 0, 1).select(np.zeros(0, int)))
    replay.add(piece(0, 0, 0))
    assert (replay.is_empty, len(replay)) == (True, 0)


pieces = st.tuples(st.integers(1, 9), st.sampled_from([None, None, "terminated", "truncated"]))
shapes = st.tuples(*(st.integers(*span) for span in ((2, 60), (0, 3), (1, 4), (1, 4), (0, 6))))


@settings(max_examples=150)
@given(st.lists(st.tuples(pieces, pieces, pieces), min_size=1, max_size=6), shapes)
def test_what_is_drawn_is_what_happened(iterations, shape):
    capacity, lookback, length, n, burn_in = shape
    replay = ReplayStorage(capacity, ROW, lookback, length)
    seeds, ends, endings, arrived = [0, 1, 2], {}, {}, {}
    for iteration in iterations:
        batch = []
        for slot, (steps, ending) in enumerate(iteration):
            seed, start = seeds[slot], ends.get(seeds[slot], 0)
            batch.append(piece(seed, start, steps, ending, lookback))
            ends[seed], endings[seed] = start + steps, ending
            seeds[slot] += 3 * bool(ending)
        held = list(arrived)[-capacity:]
        for episode in batch:
            for key in map(tuple, episode.table["observations"][episode.lookbacks[0] :].tolist()):
                if key not in held:
                    arrived.pop(key, None)
                    arrived[key] = None
        replay.add(Batch.join(batch))
        restored = ReplayStorage(capacity, ROW, lookback, length)
        restored.load_state_dict(replay.state_dict())
        replay = restored

    held = set(list(arrived)[-capacity:])
    assert set(map(tuple, seen(replay, slice(len(replay))).tolist())) == held
    expected = {
        (seed, t)
        for seed, t in held
        if t < ends[seed] and (t == 0 or t % length == phase(np.int64(seed), length))
        if all((seed, max(0, t - back)) in held for back in range(lookback + 1))
    }
    assert replay.is_empty == (not expected)
    if not expected:
        return
    drawn = sample(replay, 1500, n)
    firsts, where = np.unique(seen(replay, drawn.window[0]), axis=0, return_index=True)
    assert set(map(tuple, firsts.tolist())) == expected
    earlier, lengths = replay.burn_in(drawn, burn_in)
    for (seed, first), column in zip(firsts.tolist(), where, strict=True):
        end, warmed = ends[seed], lengths[column]
        steps = [max(first - warmed, t) for t in range(first - burn_in, first)]
        steps += [min(t, end) for t in range(first, first + length + n)]
        rows = np.concatenate([earlier[:-1, column], drawn.window[:, column]])
        frames = ReplayStepReader(replay, rows, lookback).read("observations", lookback)
        assert frames.tolist() == [[seed, max(0, t - lookback)] for t in steps]
        assert warmed == min(burn_in, first) or (seed, 0) not in held
        assert drawn.real[:, column].sum() == min(length, end - first)
        for t in range(first, min(first + length, end)):
            span, at = min(n, end - t), (t - first, column)
            is_over = t + span == end and endings[seed] == "terminated"
            assert drawn.spans[at] == span
            assert drawn.returns[at] == pytest.approx(
                sum(0.9**k * (t + k + 1) for k in range(span))
            )
            assert drawn.discounts[at] == pytest.approx(0.9**span * (not is_over))


def test_frequencies_and_weights_follow_the_priorities():
    replay = ReplayStorage(600, ROW, exponent=0.5)
    replay.add(piece(0, 0, 500))
    drawn = sample(replay, 20_000)
    assert set(drawn.weights) == {1.0}
    replay.update_priorities(
        drawn, np.array([1.0, -4, 9, 16])[seen(replay, drawn.window[0])[:, 1] % 4]
    )
    drawn = sample(replay, 100_000)
    kinds = seen(replay, drawn.window[0])[:, 1] % 4
    np.testing.assert_allclose(np.bincount(kinds) / 100_000, [0.1, 0.2, 0.3, 0.4], atol=0.005)
    np.testing.assert_allclose(drawn.weights, 1 / (kinds + 1), rtol=1e-3)

    replay.add(piece(1, 0, 50))  # New steps get the highest priority so far.
    share = (seen(replay, sample(replay, 100_000).window[0])[:, 0] == 1).mean()
    assert share == pytest.approx(200 / 1450, abs=0.005)


@given(
    st.lists(st.sampled_from([0.0, 0.0, 1e-30, 1.0, 1e30]), min_size=1, max_size=600).filter(any)
)
def test_a_priority_of_zero_is_never_drawn(priorities):
    tree = SumTree(len(priorities))
    tree.set(np.arange(len(priorities)), 1.0)
    tree.set(np.arange(len(priorities)), priorities)
    assert tree.total == pytest.approx(sum(priorities))
    assert np.take(priorities, tree.draw(200, np.random.default_rng(0))).all()


def test_a_capacity_that_cannot_fit_is_refused_with_its_size():
    row = {"observations": np.zeros((1, 1000, 1000), np.uint8)}
    with pytest.raises(ValueError, match=r"10,000,000 steps needs 10,000\.3 GB.*Lower capacity"):
        ReplayStorage(10**7, row)
