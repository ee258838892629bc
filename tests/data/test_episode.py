import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flame_rl import Episode
from flame_rl.errors import ContractError, InputError


def counting(steps, **ending):
    episode = Episode({"x": (0, [0.0, 0.0])}, {"t": 0}, seed=9, info_keys=["t"])
    for t in range(1, steps + 1):
        flags = ending if t == steps else {}
        episode.add(-t, {"x": (t, [t, t])}, t / 2, info={"t": t}, extras={"p": 10 * t}, **flags)
    return episode


def contents(episode):
    columns = (*episode.observations["x"], episode.actions, episode.rewards)
    columns += (episode.get_infos("t"), episode.get_extras("p"))
    return [column.tolist() for column in columns], episode.terminated, episode.truncated


def test_three_actions_go_with_four_observations():
    episode = counting(3, truncated=True)
    assert (len(episode), episode.seed, episode.done) == (3, 9, True)
    assert episode.observations["x"][0].tolist() == episode.get_infos("t").tolist() == [0, 1, 2, 3]
    assert episode.actions.tolist() == [-1, -2, -3]
    assert episode.get_extras("p").tolist() == [10, 20, 30]
    assert repr(episode) == "<Episode of 3 steps, return 3, truncated>"
    assert contents(pickle.loads(pickle.dumps(episode))) == contents(episode)


def test_arrays_that_the_env_reuses_are_copied():
    buffer = np.zeros(1)
    episode = Episode({"x": buffer}, {"action_mask": buffer})
    for _ in range(2):
        buffer += 1
        episode.add(buffer, {"x": buffer}, buffer, info={"action_mask": buffer})
    assert episode.observations["x"][:, 0].tolist() == [0, 1, 2]
    assert episode.get_infos("action_mask")[:, 0].tolist() == [0, 1, 2]
    assert episode.actions[:, 0].tolist() == episode.rewards.tolist() == [1, 2]


def test_only_chosen_info_keys_are_kept_with_zeros_where_they_are_missing():
    episode = Episode(0, info_keys="goal")
    for info in ({}, {"goal": [1, 2], "other": 1}, None):
        episode.add(0, 0, 0, info=info)
    assert episode.get_infos("goal").tolist() == [[0, 0], [0, 0], [1, 2], [0, 0]]
    with pytest.raises(KeyError, match="no kept info key 'other'"):
        episode.get_infos("other")


def test_every_field_can_be_rewritten():
    episode = counting(2)
    episode.set_observations({"x": (7, [8, 8])}, -1)
    episode.set_actions([5, 6])
    episode.set_rewards(1.5, 0)
    episode.set_extras("p", [3], [1])
    assert contents(episode)[0] == [
        *([0, 1, 7], [[0, 0], [1, 1], [8, 8]]),
        *([5, 6], [1.5, 1], [0, 1, 2], [10, 3]),
    ]


def test_a_cut_goes_on_from_the_last_observation_and_sees_its_lookback():
    first = counting(3)
    piece = first.cut(lookback=2)
    assert (len(piece), piece.start, piece.lookback, piece.seed, piece.done) == (0, 3, 2, 9, False)
    assert piece.observations["x"][0].tolist() == [3]
    assert piece.get_actions(slice(-3, 0), back=True, fill=0).tolist() == [0, -2, -3]
    piece.set_rewards(99, -1, back=True)
    assert first.get_rewards(-1) == 1.5
    assert first.cut(lookback=50).lookback == 3


@given(st.integers(1, 6), st.integers(0, 5), st.sampled_from(["terminated", "truncated"]))
def test_slices_concatenate_to_the_whole(steps, at, ending):
    whole, at = counting(steps, **{ending: True}), min(at, steps - 1)
    head, tail = whole[:at], whole[at:]
    assert (len(head), head.done, tail.start, getattr(tail, ending)) == (at, False, at, True)
    assert contents(head.concatenate(tail)) == contents(whole)
    assert len(head) == at


def test_a_slice_keeps_as_long_a_lookback():
    piece = counting(2).cut(1)
    for t in (3, 4):
        piece.add(-t, {"x": (t, [t, t])}, 0, extras={"p": 0})
    assert (piece[1:].start, piece[1:].get_actions(-1, back=True)) == (3, -3)


def test_pieces_that_do_not_meet_are_not_concatenated():
    whole = counting(4)
    altered = whole[2:]
    altered.set_observations({"x": (9, [9, 9])}, 0)
    for later in (whole[3:], whole[1:], altered):
        with pytest.raises(InputError, match="does not continue from"):
            whole[:2].concatenate(later)


def test_an_episode_that_is_done_takes_no_more():
    episode = counting(2, terminated=True)
    with pytest.raises(ContractError, match="Step 3 was added to an episode that had ended"):
        episode.add(0, 0, 0)
    with pytest.raises(InputError, match="not done"):
        episode.cut()


def test_a_refused_step_leaves_the_episode_as_it_was():
    episode = counting(2)
    with pytest.raises(ContractError, match=r"At step 3, reward is .* The order is"):
        episode.add(0, 1.0, np.zeros(4))
    with pytest.raises(ContractError, match=r"Step 3 has the extras \['q'\]"):
        episode.add(0, 0, 0, extras={"q": 1})
    with pytest.raises(TypeError, match=r"\[start:stop\]"):
        episode[0]
    assert contents(episode) == contents(counting(2))
