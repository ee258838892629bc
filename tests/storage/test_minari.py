"""Minari's datasets, read and written by Minari itself."""

import sys
import types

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


class Doubled(gymnasium.RewardWrapper):
    """It does not record its arguments, as Gymnasium's own wrappers do."""

    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def heavy_pole():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.gravity = 30.0
    return env


@pytest.fixture
def own_envs(monkeypatch):
    """The code above, in a module that can be imported."""
    module = types.ModuleType("own_envs")
    vars(module).update(Doubled=Doubled, heavy_pole=heavy_pole)
    monkeypatch.setattr(Doubled, "__module__", "own_envs")
    monkeypatch.setitem(sys.modules, "own_envs", module)


GRID = "minigrid:MiniGrid-Empty-5x5-v0"


@pytest.mark.usefixtures("own_envs")
@pytest.mark.parametrize(
    ("env", "given", "limit", "needs_us"),
    [
        (GRID, {}, 0, False),
        (GRID, {"wrappers": ["own_envs:Doubled(3)"]}, 7, True),
        ("Pendulum-v1", {"env_kwargs": {"g": 2.0}, "wrappers": ["ClipReward(-1, 0)"]}, 9, False),
        ("Pendulum-v1", {}, 210, False),
        ("CartPole-v1", {"wrappers": ["own_envs:Doubled"]}, 0, False),
        ("CartPole-v1", {"wrappers": ["own_envs:Doubled(factor=3)"]}, 0, True),
        ("own_envs:heavy_pole", {}, 0, True),
        (lambda: short_pole(), {}, 0, False),
        (FewLegal, {}, 0, True),
    ],
)
def test_the_recovered_env_plays_the_datasets_episodes(env, given, limit, needs_us):
    episodes = flame_rl.collect(env, None, 2, max_episode_steps=limit, workers=0, **given)
    flame_rl.to_minari(episodes, "ours-v0", env, **given)
    dataset = minari.load_dataset("ours-v0")
    assert ("flame_rl" in dataset.env_spec.to_json()) == needs_us
    again = dataset.recover_environment()
    assert again.observation_space == dataset.observation_space
    for played, stored in zip(episodes, dataset, strict=True):
        again.reset(seed=played.seed)
        observations, *rest, _ = zip(*map(again.step, stored.actions), strict=True)
        np.testing.assert_equal(observations[-1], trees.take(stored.observations, -1))
        for found, name in zip(rest, ("rewards", "terminations", "truncations"), strict=True):
            np.testing.assert_allclose(found, getattr(stored, name), rtol=1e-6)


def test_keys_that_are_left_out_come_back_as_our_env_has_them():
    episodes = flame_rl.collect(GRID, None, 1, max_episode_steps=5, workers=0)
    flame_rl.to_minari(episodes, "grid-v0", GRID)
    assert "mission" not in minari.load_dataset("grid-v0")[0].observations
    how = {"steps": 1, "hidden": (4,), "eval_every": 0, "connectors": "HideKeys(['mission'])"}
    assert train("bc", GRID, data="minari:grid-v0", **how).metrics


def test_an_env_that_cannot_be_built_again_is_not_declared():
    flame_rl.to_minari(
        flame_rl.collect(heavy_pole, None, 1, workers=0), "a-v0", lambda: heavy_pole()
    )
    assert minari.load_dataset("a-v0").env_spec is None


def test_episodes_that_outlast_the_envs_time_limit_are_refused():
    episodes = flame_rl.collect("CartPole-v1", None, 2, workers=0)
    with pytest.raises(InputError, match="this env ends them at 3"):
        flame_rl.to_minari(episodes, "a-v0", "CartPole-v1", env_kwargs={"max_episode_steps": 3})
    assert not minari.list_local_datasets()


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
