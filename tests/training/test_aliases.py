"""The names that people bring from Stable-Baselines3."""

import math
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import pytest

import flame_rl
from drivers import flame
from flame_rl import InputError
from flame_rl.algorithms import find_algorithm
from flame_rl.experiments.plan import SweepPlan
from flame_rl.storage.run_folder import read_config
from flame_rl.training.config import RunConfig
from flame_rl.training.config_file import merge_with_file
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
    },
    "dqn": REPLAY
    | {"exploration_fraction": ("explore_for", 0.5), "exploration_final_eps": ("epsilon", 0.1)},
    "sac": REPLAY,
    "ars": {"n_top": ("top", 2), "delta_std": ("sigma", 0.1)},
}
MEANT = {
    "ppo": {"decay_lr": False, "critic_hidden": (4,)},
    "dqn": {"decay_lr": False, "intensity": 1.0},
    "sac": {"intensity": 4.0, "critic_hidden": (4,)},
    "ars": {"lr": 0.01 * math.sqrt(3 / 4)},
}
SHARED = {"learning_rate": ("lr", 0.01), "n_envs": ("envs", 2), "net_arch": ("hidden", (4,))}
TRAIN = ["train", "ppo", "--env=CartPole-v1", "--workers=0", "--out=run"]


@pytest.mark.parametrize("algorithm", TWINS)
def test_a_run_stores_borrowed_names_as_our_settings(algorithm):
    twins, how = SHARED | TWINS[algorithm], {"iterations": None, "max_episode_steps": 9}
    theirs = {alias: value for alias, (_, value) in twins.items()}
    aliased = train(algorithm, "CartPole-v1", **theirs, **how, total_timesteps=40)
    plain = train(
        algorithm, "CartPole-v1", **dict(twins.values()) | MEANT[algorithm], **how, steps=40
    )
    assert outcome(aliased.folder) == outcome(plain.folder)
    assert read_config(aliased.folder) == read_config(plain.folder)


def settings_of(algorithm, env="Pendulum-v1", **given):
    config = RunConfig.of(given | {"algorithm": algorithm, "env": env})
    return config.parsed(find_algorithm(algorithm).Settings).given()


@pytest.mark.parametrize(
    ("algorithm", "given", "meant"),
    [
        ("crossq", {"net_arch": "8,8"}, {"hidden": (8, 8), "critic_hidden": (8, 8)}),
        ("crossq", {"net_arch": [8], "critic_hidden": [4]}, {"critic_hidden": (4,)}),
        ("crossq", {"hidden": [8]}, {"critic_hidden": None}),
        ("ppo", {"learning_rate": 0.1}, {"decay_lr": False, "critic_lr_factor": 1}),
        ("ppo", {"learning_rate": 0.1, "decay_lr": True}, {"decay_lr": True}),
        ("ppo", {"lr": 0.1}, {"decay_lr": None, "critic_lr_factor": None}),
        ("ppo", {"lstm_hidden_size": 8}, {"memory": "lstm", "memory_size": 8}),
        ("ppo", {"n_envs": 1, "n_steps": 2048, "batch_size": 1500}, {"minibatch": 1024}),
        ("ppo", {"batch_size": 5000}, {"minibatch": 5000}),
        ("ppo", {"n_timesteps": 1e5, "target_kl": None}, {"steps": 100_000, "target_kl": 0}),
        (
            "ppo",
            {"desired_kl": None, "max_grad_norm": "None"},
            {"desired_kl": 0, "max_grad_norm": 0},
        ),
        ("dqn", {"max_grad_norm": None, "policy_kwargs": None}, {"max_grad_norm": 0}),
        ("sac", {"batch_size": 512}, {"intensity": 512}),
        ("sac", {"batch_size": 512, "envs": 8}, {"intensity": 512}),
        ("sac", {"batch_size": 512, "intensity": 3}, {"intensity": 3}),
        ("sac", {"minibatch": 512, "envs": 8}, {"intensity": None}),
        ("sac", {"target_entropy": "auto"}, {"target_entropy": -1}),
        ("r2d2", {"n_envs": 2}, {"intensity": 32}),
        ("dqn", {"n_envs": 2, "env": "atari:pong"}, {"intensity": 4}),
        ("ars", {"learning_rate": "linear(2, 0)", "top": 1}, {"lr": f"linear({2**0.5}, 0.0)"}),
    ],
)
def test_a_borrowed_name_says_all_that_it_does_at_home(algorithm, given, meant):
    found = settings_of(algorithm, **given)
    assert {name: found.get(name) for name in meant} == meant


@pytest.mark.parametrize("algorithm", ["dqn", "ars"])
@pytest.mark.parametrize("began_with", ["their names", "our names"])
def test_a_run_resumes_under_borrowed_names_with_the_settings_that_it_had(algorithm, began_with):
    """Releases that took them for mere aliases stored what our names give."""
    theirs, how = {"learning_rate": 0.01, "n_envs": 2}, {"max_episode_steps": 5, "out": "run"}
    first = theirs if began_with == "their names" else {"lr": 0.01, "envs": 2}
    before = train(algorithm, "CartPole-v1", **first, **how).settings
    run = train(algorithm, "CartPole-v1", **theirs, **how, iterations=2, resume=True)
    assert (run.settings, len(run.metrics)) == (before, 2)
    with pytest.raises(InputError, match="lr was"):
        flame_rl.resume("run", learning_rate=0.02, workers=0)


def test_a_file_keeps_its_borrowed_names_and_a_flag_replaces_all_that_it_implies():
    Path("a.toml").write_text("learning_rate = 0.5\nminibatch = 128\nintensity = 32.0")
    found = settings_of(**merge_with_file({"algorithm": "dqn", "batch_size": 512}, Path("a.toml")))
    assert (found["decay_lr"], found["minibatch"], found["intensity"]) == (False, 512, 128)


def test_each_run_of_a_sweep_gets_what_its_own_values_imply(tmp_path):
    def plan_of(vary, **given):
        plan = SweepPlan.of(given | {"algorithm": "dqn"}, vary, 1, None, "return_mean", False)
        plan.parse_values()
        return plan

    plan_of({"batch_size": [32, 64]}, learning_rate=0.1, n_envs=2).save(tmp_path)
    continued = plan_of({"minibatch": [32, 64]}, lr=0.1, envs=2)  # As `flame resume` names them.
    continued.take_on(tmp_path, lambda: False)
    runs = [continued.config({"minibatch": size}).settings for size in (32, 64)]
    assert [(run["intensity"], run["decay_lr"]) for run in runs] == [(4, False), (8, False)]
    assert "decay_lr" not in plan_of({"lr": [1, 2]}, learning_rate=0.1).config({"lr": 1}).settings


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
        ("ppo", {"cost_limit": 2}, "'cost_limit'. `flame train"),
        ("ppo", {"log_dir": "runs"}, "as out="),
        ("ppo", {"max_steps": 9}, "Set steps for the whole run"),
        ("ppo", {"num_minibatches": 4}, "'num_minibatches'. `flame train"),
        ("ppo", {"policy_kwargs": {}}, r"hidden \(net_arch\) and activation, or pass network="),
        ("sac", {"ent_coef": "auto"}, "Its first value is temperature"),
        ("sac", {"train_freq": 4}, "Set intensity to"),
        ("dqn", {"target_update_interval": 100}, "target_every, which counts gradient steps"),
        ("sac", {"target_update_interval": 1}, "move by tau at every gradient step"),
        ("es", {"n_steps": 8}, "Set population and episodes_per_candidate"),
        ("ppo", {"net_arch": {"pi": [8]}}, "other name is net_arch. Give one list of widths"),
        ("sac", {"target_entropy": -6, "batch_size": 8}, "use our names: minibatch for batch_size"),
        ("ppo", {"lstm_hidden_size": 8, "memory": "gru"}, "For a GRU's, set memory_size"),
        ("bc", {"total_timesteps": 8}, "Give steps, which counts gradient steps"),
        ("ars", {"n_delta": 8}, "also set top to n_delta"),
        ("A2C", {}, "a case of ppo: set epochs=1"),
        ("td3", {}, "examples/td3"),
    ],
)
def test_what_has_no_twin_gets_the_right_hint(algorithm, given, message):
    with pytest.raises(InputError, match=message):
        train(algorithm, "CartPole-v1", **given)


def test_none_turns_a_setting_off_in_a_file_a_flag_and_a_resume():
    Path("a.toml").write_text("target_kl = None\nclip_range_vf = null  # As in the zoo.\n")
    flags = ["--config=a.toml", "--set=max_grad_norm=None", "--set=n_steps=4", "--iterations=1"]
    assert flame(*TRAIN, *flags).status == 0
    off = dict.fromkeys(("target_kl", "max_grad_norm", "clip_range_vf"))
    run = flame_rl.resume("run", **off, iterations=2, workers=0)
    assert (run.settings.target_kl, run.settings.max_grad_norm, len(run.metrics)) == (0, 0, 2)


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
            max_grad_norm: float = 1.0

        def __init__(self, settings, task):
            task.make_actor()

        def update(self, experience, progress):
            pass

    settings = train(Own, "CartPole-v1", n_envs=3, envs=2, total_timesteps=7).settings
    assert (settings.n_envs, settings.envs, settings.total_timesteps) == (3, 2, 7)
    with pytest.raises(InputError, match="max_grad_norm must be a number"):
        train(Own, "CartPole-v1", max_grad_norm=None)  # There, 0 might erase every gradient.
