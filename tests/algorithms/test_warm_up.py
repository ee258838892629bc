"""How an algorithm acts before it has learned: uniformly, or with the noise that was asked for."""

import math

import numpy as np
import pytest

import flame_rl
from small_runs import outcome

HERE = {"workers": 0, "quiet": True}


def first_actions(algorithm, env, **settings):
    actions = []

    def keep(run, metrics, episodes):
        actions.extend(episode.actions for episode in episodes)

    flame_rl.train(algorithm, env, callbacks=[keep], envs=16, **settings, **HERE)
    return np.concatenate(actions).ravel()


def test_dqn_acts_uniformly_until_it_learns_though_its_epsilon_has_fallen():
    actions = first_actions("dqn", "Acrobot-v1", steps=2_048, warm_up=2_000, explore_for=0.01)
    assert np.bincount(actions) / len(actions) == pytest.approx([1 / 3] * 3, abs=0.04)


@pytest.mark.parametrize("algorithm", ["sac", "crossq"])
def test_continuous_actions_are_uniform_until_then(algorithm):
    actions = first_actions(algorithm, "Pendulum-v1", horizon=256, iterations=1, warm_up=5_000)
    shares = np.histogram(actions, 4, (-2, 2))[0] / len(actions)
    assert shares == pytest.approx([0.25] * 4, abs=0.02)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_run_that_stops_in_its_warm_up_resumes_in_it_and_saves_its_real_policy(overlap):
    how = {"horizon": 4, "warm_up": 50, "hidden": (8,), "intensity": 4, "overlap": overlap} | HERE
    flame_rl.train("sac", "Pendulum-v1", iterations=6, out="alone", **how)
    policy = flame_rl.train("sac", "Pendulum-v1", iterations=2, out="run", **how).policy
    assert policy.act(np.float32([1, 0, 1]), deterministic=True) != 0
    flame_rl.resume("run", iterations=6, **HERE)
    assert outcome("run") == outcome("alone")


def test_log_std_init_is_in_the_envs_units_and_log_std_in_the_policys():
    how = {"horizon": 64, "iterations": 1, "epochs": 1}
    stds = [
        first_actions("ppo", "Pendulum-v1", **how, **{name: -2}).std()
        for name in ("log_std_init", "log_std")
    ]
    assert stds == pytest.approx([math.exp(-2), 2 * math.exp(-2)], rel=0.1)
    with pytest.raises(flame_rl.InputError, match="Give one of them"):
        first_actions("ppo", "Pendulum-v1", log_std=-1, log_std_init=-1)
