"""Minari's datasets, read and written by Minari itself."""

import gymnasium
import h5py
import minari
import numpy as np
import pytest

import flame_rl
from flame_rl import InputError
from flame_rl.spaces import trees
from flame_rl.storage import data_spec
from recording import train
from toy_envs import FewLegal, ImageCue, NestedCue

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def test_a_dataset_from_minaris_collector_trains_bc():
    env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=100))
    for seed in range(10):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            obs, _, terminated, truncated, _ = env.step(int(obs[2] + obs[3] > 0))
            done = terminated or truncated
    env.create_dataset("pole/script-v0")
    how = {"hidden": (16,), "lr": 0.02, "max_episode_steps": 100}
    run = train("bc", "CartPole-v1", data="minari:pole/script-v0", **how)
    assert run.metrics[-1]["eval_return_mean"] == 100


def short_pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=20)


@pytest.mark.parametrize("env", [short_pole, "Pendulum-v1", NestedCue, ImageCue, FewLegal])
def test_ours_loads_in_minari_with_the_same_arrays_and_endings(env):
    flame_rl.collect(env, None, 12, out="data", workers=0)
    flame_rl.to_minari("data", "ours-v0", env)
    pairs = list(zip(flame_rl.load_episodes("data"), minari.load_dataset("ours-v0"), strict=True))
    for ours, theirs in pairs:
        for name in ("observations", "actions", "rewards"):
            trees.tree_map(
                np.testing.assert_array_equal, *(getattr(x, name) for x in (ours, theirs))
            )
        going = [False] * (len(ours) - 1)
        assert theirs.terminations.tolist() == [*going, ours.terminated]
        assert theirs.truncations.tolist() == [*going, ours.truncated]
    if env is short_pole:
        assert {ours.terminated for ours, _ in pairs} == {False, True}
    how = {"steps": 2, "hidden": (8,), "minibatch": 8, "eval_every": 0}
    first, second = (train("bc", env, data=x, **how).metrics[0] for x in ("data", "minari:ours-v0"))
    assert first["policy_loss"] == second["policy_loss"]


def test_seeds_are_kept_and_none_is_made_up(tmp_path):
    logged = flame_rl.Episode([0, 0, 0, 0])
    logged.add(0, [0, 0, 0, 0], 1, True, False)
    [played] = flame_rl.collect("CartPole-v1", None, 1, workers=0)
    flame_rl.to_minari([played, logged], "first-v0", "CartPole-v1")
    with h5py.File(next(tmp_path.rglob("*.hdf5")), "a") as file:
        assert "seed" not in file["episode_1"].attrs
        file["episode_1"].attrs["seed"] = "None"  # As older collectors wrote it.
    flame_rl.to_minari("minari:first-v0", "second-v0", "CartPole-v1")
    about = minari.load_dataset("second-v0").storage.get_episode_metadata([0, 1])
    assert [each.get("seed") for each in about] == [played.seed, None]


def test_faults_are_named_and_leave_no_dataset(tmp_path):
    episodes = flame_rl.collect("CartPole-v1", None, 2, workers=0)
    with pytest.raises(InputError, match="observation has shape"):
        flame_rl.to_minari(episodes, "ours-v0", "Acrobot-v1")
    with pytest.raises(InputError, match="no local dataset ours-v0"):
        train("bc", "CartPole-v1", data="minari:ours-v0")
    with pytest.raises(InputError, match="not a Minari id"):
        flame_rl.to_minari(episodes, "../ours", "CartPole-v1")
    flame_rl.to_minari(episodes, "ours-v0", "CartPole-v1")
    with pytest.raises(InputError, match="already has ours-v0"):
        flame_rl.to_minari(episodes, "ours-v0", "CartPole-v1")
    next(tmp_path.rglob("*.hdf5")).write_bytes(b"damaged")
    with pytest.raises(InputError, match="Cannot read minari:ours-v0"):
        train("bc", "CartPole-v1", data="minari:ours-v0")


def test_a_dataset_too_large_for_memory_is_refused_by_runs_and_sweeps(monkeypatch):
    flame_rl.to_minari(flame_rl.collect(short_pole, None, 5, workers=0), "big-v0", short_pole)
    monkeypatch.setattr(data_spec, "usable_memory", lambda: 1_000)
    for start in (flame_rl.train, flame_rl.sweep):
        with pytest.raises(InputError, match="Give fewer episodes"):
            start("bc", "CartPole-v1", data="minari:big-v0", out=start.__name__, workers=0)
