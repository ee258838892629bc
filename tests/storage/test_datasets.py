import functools
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import flame_rl
from faulty_envs import Match
from flame_rl.errors import InputError
from flame_rl.storage.data_spec import DataSpec
from flame_runner.errors import TaskError
from small_runs import collect_episode, files

collect = functools.partial(flame_rl.collect, workers=0)


def spelled_out(episode):
    arrays = episode.observations, episode.actions, episode.rewards, episode.get_extras("log_prob")
    return episode.seed, episode.terminated, episode.truncated, [x.tolist() for x in arrays]


@pytest.mark.parametrize("loop", [None, collect_episode])
def test_a_dataset_keeps_steps_endings_seeds_and_log_probabilities(loop):
    arguments = {"episodes": 21, "seed": 1, "max_episode_steps": 18, "collect": loop}
    collect("CartPole-v1", out="data", **arguments)
    episodes = flame_rl.load_episodes("data")
    in_memory = collect("CartPole-v1", **arguments)
    assert list(map(spelled_out, episodes)) == list(map(spelled_out, in_memory))
    assert len({episode.seed for episode in episodes}) == 21
    assert any(e.terminated for e in episodes)
    assert any(e.truncated and not e.terminated for e in episodes)
    assert episodes[-1].get_extras("log_prob") == pytest.approx(np.log(0.5))

    env, episode = gymnasium.make("CartPole-v1"), episodes[np.int64(7)]
    replayed = [env.reset(seed=episode.seed)[0], *(env.step(a)[0] for a in episode.actions)]
    np.testing.assert_allclose(replayed, episode.observations, atol=1e-6)


def test_a_dataset_indexes_as_a_list_does():
    episodes = collect(Match, episodes=20, out="data")
    seeds = [episode.seed for episode in episodes]
    assert [episode.seed for episode in episodes[17:1:-4]] == seeds[17:1:-4]
    assert episodes[-20].seed == seeds[0]
    with pytest.raises(IndexError):
        episodes[20]


def test_a_shard_is_read_only_when_needed():
    collect(Match, episodes=16, out="data")
    last = max(Path("data").glob("episodes-*"))
    last.write_bytes(last.read_bytes()[:-1] + b"\x55")
    episodes = flame_rl.load_episodes("data")
    assert (len(episodes), len(episodes[0])) == (16, 10)
    with pytest.raises(InputError, match=f"{last} is damaged"):
        episodes[15]


def test_shards_are_written_as_collection_goes(tmp_path):
    def loop(env, policy, seed):
        if len(list(tmp_path.glob("data/episodes-*"))) == 3:
            raise RuntimeError("the licence ran out")
        return collect_episode(env, policy, seed)

    with pytest.raises(TaskError, match="licence"):
        collect(Match, episodes=16, out="data", collect=loop)
    assert len(flame_rl.load_episodes("data")) == 6


def test_a_dataset_is_never_overwritten():
    collect(Match, out="data")
    before = files("data")
    with pytest.raises(InputError, match="already holds episodes"):
        collect(Match, out="data", seed=1)
    assert files("data") == before


def test_a_folder_without_episodes_is_refused():
    with pytest.raises(InputError, match="nowhere holds no episodes"):
        flame_rl.load_episodes("nowhere")


def test_a_collection_that_fails_at_once_leaves_no_folder():
    with pytest.raises(InputError, match="There is no env"):
        collect("CartPol-v1", out="data/pole")
    assert not Path("data").exists()


def test_a_dataset_is_still_read_after_a_change_of_working_folder(monkeypatch):
    episodes = collect(Match, episodes=2, out="data")
    monkeypatch.chdir("data")
    assert episodes[1].done


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda shards: shards[-1].unlink(), "00000007.safetensors is missing"),
        (lambda shards: shards[2].unlink(), "00000002.safetensors is missing"),
        (lambda shards: Path("data/dataset.json").unlink(), "dataset.json is missing"),
        (
            lambda shards: shutil.copy(shards[1], "data/episodes-00000001 (1).safetensors"),
            r"\(1\).* a copy",
        ),
        (lambda shards: shutil.copy(shards[1], shards[2]), "00000002.safetensors is a copy"),
        (lambda shards: shutil.copy(Path("other", shards[1].name), "data"), "another dataset"),
    ],
)
def test_a_dataset_that_is_not_whole_is_refused_with_the_cause(spoil, words):
    collect(Match, episodes=16, out="data")
    collect(Match, episodes=16, out="other")
    spoil(sorted(Path("data").glob("episodes-*")))
    with pytest.raises(InputError, match=words):
        flame_rl.load_episodes("data")
    assert len(flame_rl.load_episodes("data", partial=True)) >= 14


@pytest.mark.parametrize("view", [iter, list])
def test_a_change_to_loaded_episodes_takes_effect_and_leaves_the_folder_alone(view):
    episodes, before = collect(Match, episodes=16, out="data"), files("data")
    assert DataSpec.of("data", episodes).parts == [str(Path("data").absolute())]
    for episode in view(episodes):
        episode.set_rewards(7.0, 0)
    assert [episode.rewards[0] for episode in episodes] == [7] * 16
    assert [each.rewards[0] for each in DataSpec.of("data", episodes).recordings()] == [7] * 16
    assert files("data") == before


def test_so_does_one_to_an_array_that_has_outlived_its_episode():
    episodes = collect(Match, episodes=16, out="data")
    for rewards in [episode.rewards for episode in episodes]:
        rewards[0] = 7
    del rewards
    assert [episode.rewards[0] for episode in episodes] == [7] * 16


def test_shards_that_are_only_read_are_not_kept():
    episodes = collect(Match, episodes=16, out="data")
    assert sum(map(len, episodes)) == 160
    assert (len(episodes._held), episodes._edited) == (1, {})
