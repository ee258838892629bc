"""The names that people bring from Stable-Baselines3."""

from dataclasses import dataclass
from pathlib import Path

import gymnasium
import pytest

import flame_rl
from drivers import flame
from flame_rl import InputError
from recording import train
from small_runs import outcome

REPLAY = {
    "buffer_size": ("capacity", 500),
    "learning_starts": ("warm_up", 20),
    "batch_size": ("minibatch", 8),
    "n_steps": ("n_step", 2),
}
TWINS = {
    "ppo": {
        "n_steps": ("horizon", 8),
        "batch_size": ("minibatch", 8),
        "n_epochs": ("epochs", 2),
        "gae_lambda": ("lam", 0.5),
        "clip_range": ("clip", 0.1),
        "ent_coef": ("entropy", 0.1),
        "vf_coef": ("value_weight", 0.1),
        "log_std_init": ("log_std", -1.0),
    },
    "dqn": REPLAY
    | {"exploration_fraction": ("explore_for", 0.5), "exploration_final_eps": ("epsilon", 0.1)},
    "sac": REPLAY,
    "ars": {"n_top": ("top", 2), "delta_std": ("sigma", 0.1)},
}
SHARED = {"learning_rate": ("lr", 0.01), "n_envs": ("envs", 2), "net_arch": ("hidden", (4,))}
TRAIN = ["train", "ppo", "--env=CartPole-v1", "--workers=0", "--out=run"]


@pytest.mark.parametrize("algorithm", TWINS)
def test_an_alias_is_only_another_name(algorithm):
    twins, how = SHARED | TWINS[algorithm], {"iterations": None, "max_episode_steps": 9}
    theirs = {alias: value for alias, (_, value) in twins.items()}
    aliased = train(algorithm, "CartPole-v1", **theirs, **how, total_timesteps=40)
    plain = train(algorithm, "CartPole-v1", **dict(twins.values()), **how, steps=40)
    assert outcome(aliased.folder) == outcome(plain.folder)
    assert (aliased.folder / "config.toml").read_text() == (
        plain.folder / "config.toml"
    ).read_text()


def test_flags_win_over_a_file_under_either_name_and_the_decay_is_told():
    Path("a.toml").write_text("learning_rate = 0.5\nn_envs = 2\nhorizon = 9\ntotal_timesteps = 1M")
    done = flame(*TRAIN, "--config=a.toml", "--set=lr=0.25", "--set=n-steps=4", "--iterations=2")
    assert "The learning rate decays linearly from 0.25 to 0" in done.stdout.splitlines()[1]
    run = flame_rl.resume("run", total_timesteps=24, learning_rate=0.25, workers=0)
    assert [row["env_steps"] for row in run.metrics] == [8, 16, 24]
    assert "decays" not in flame(*TRAIN[:-1], "--set=decay_lr=false", "--iterations=1").stdout


@pytest.mark.parametrize(
    ("algorithm", "given", "message"),
    [
        ("ppo", {"lr": 0.1, "learning_rate": 0.1}, "lr and learning_rate are two names"),
        ("ppo", {"steps": 9, "total_timesteps": 9}, "steps and total_timesteps are two names"),
        ("ppo", {"learnig_rate": 0.1}, "Did you mean 'learning_rate'"),
        ("ppo", {"policy_kwargs": {}}, r"hidden \(net_arch\) and activation, or pass network="),
        ("sac", {"ent_coef": "auto"}, "Its first value is temperature"),
        ("sac", {"train_freq": 4}, "Set intensity to"),
        ("dqn", {"target_update_interval": 100}, "target_every, which counts gradient steps"),
        ("sac", {"target_update_interval": 1}, "move by tau at every gradient step"),
        ("es", {"n_steps": 8}, "Set population and episodes_per_candidate"),
        ("ppo", {"net_arch": {"pi": [8]}}, "other name is net_arch. Give one list of widths"),
        ("sac", {"target_entropy": "auto"}, "for each action value"),
        ("A2C", {}, "a case of ppo: set epochs=1"),
        ("td3", {}, "examples/td3"),
    ],
)
def test_what_has_no_twin_gets_the_right_hint(algorithm, given, message):
    with pytest.raises(InputError, match=message):
        train(algorithm, "CartPole-v1", **given)


def test_an_atari_id_says_who_registers_it(monkeypatch):
    for key in [key for key in gymnasium.registry if key.startswith("ALE/")]:
        monkeypatch.delitem(gymnasium.registry, key)  # Another test has imported ale-py.
    with pytest.raises(InputError, match=r"atari:pong.*ale-py.*ale_py:ALE/Pong-v5"):
        train("ppo", "ALE/Pong-v5")


def test_a_users_own_setting_keeps_its_name():
    class Own:
        @dataclass(frozen=True, kw_only=True)
        class Settings(flame_rl.Settings):
            n_envs: int = 0
            total_timesteps: int = 0

        def __init__(self, settings, task):
            task.make_actor()

        def update(self, experience, progress):
            pass

    settings = train(Own, "CartPole-v1", n_envs=3, envs=2, total_timesteps=7).settings
    assert (settings.n_envs, settings.envs, settings.total_timesteps) == (3, 2, 7)
