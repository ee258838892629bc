import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import flame_rl
from flame_rl.data.batch import Batch, BatchBuilder
from toy_envs import Counter


def interleaved(lengths):
    """Piece p, recorded beside the others, shows 100 p + t and is paid t + 1."""
    recorder, lengths = BatchBuilder(), np.array(lengths)
    pieces = recorder.open(range(50, 50 + len(lengths)))
    for t in range(lengths.max()):
        live = pieces[lengths > t][::-1]
        step = {"observations": 100 * live + t, "actions": live, "rewards": 0.0 * live + t + 1}
        recorder.add(live, step | {"extras": {"p": -live}, "infos": {"k": live + 1} if t else {}})
        if len(ended := pieces[lengths == t + 1]):
            recorder.close(ended, 100 * ended + t + 1, {}, ended % 2 == 0, ended % 3 == 0)
    return recorder.finish()


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_steps_recorded_side_by_side_are_sorted_into_their_episodes(lengths):
    batch = interleaved(lengths)
    assert (len(batch), batch.steps) == (len(lengths), sum(lengths))
    assert batch.returns().tolist() == [n * (n + 1) / 2 for n in lengths]
    for p, (episode, n) in enumerate(zip(batch, lengths, strict=True)):
        assert episode.observations.tolist() == [100 * p + t for t in range(n + 1)]
        assert episode.actions.tolist() == (-episode.get_extras("p")).tolist() == [p] * n
        assert (episode.terminated, episode.truncated) == (p % 2 == 0, p % 3 == 0)
        assert episode.seed == 50 + p
        if max(lengths) > 1:
            assert episode.get_infos("k").tolist() == [0, *[p + 1] * (n - 1), 0]


def test_more_pieces_than_a_byte_can_number_keep_their_order():
    assert [e.get_observations(-1) for e in interleaved([1] * 300)] == list(range(1, 30_000, 100))


def test_an_episode_of_a_batch_writes_to_it_but_not_to_its_copy():
    batch = interleaved([2, 3])
    copy = batch.copy()
    batch[-1].set_rewards([0, 0, 7])
    assert (batch.returns().tolist(), copy.returns().tolist()) == ([3, 7], [3, 6])


def test_batches_are_joined_selected_and_shortened_by_whole_pieces():
    batch = Batch.join([interleaved([1]), interleaved([2, 3])])
    assert batch[0].get_infos("k").tolist() == [0, 0]
    assert [len(episode) for episode in batch[1:]] == [2, 3]
    chosen = batch.select(np.array([2, 0]))
    assert [e.observations.tolist() for e in chosen] == [[100, 101, 102, 103], [0, 1]]
    shorter = chosen.without_last_step(np.array([True, False]))
    assert [e.observations.tolist() for e in shorter] == [[100, 101, 102], [0, 1]]
    assert shorter.returns().tolist() == [3, 1]


def test_short_episodes_travel_as_a_few_columns():
    def arrays(count):
        buffers = []
        batch = flame_rl.collect(Counter, episodes=count, workers=0)
        data = pickle.dumps(batch, 5, buffer_callback=buffers.append)
        assert pickle.loads(data, buffers=buffers).returns().tolist() == [6] * count
        return len(buffers), len(data) // 200

    assert arrays(200) == arrays(2)
