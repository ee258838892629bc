"""Short trainings, which CI also runs under Gymnasium 0.29."""

import numpy as np

import flame_rl
from recording import train
from toy_envs import NestedCue, collect_episode


def test_ppo_learns_cartpole():
    run = train("ppo", "CartPole-v1", iterations=8, engine="gymnasium")
    policy = flame_rl.load_policy(run.folder)
    assert flame_rl.evaluate(policy, "CartPole-v1", 4, workers=0).mean > 100


def test_ppo_trains_on_a_users_loop_with_continuous_actions():
    run = train("ppo", "Pendulum-v1", collect=collect_episode, episodes_per_iteration=2, epochs=1)
    assert run.metrics[0]["env_steps"] == 400
    assert abs(run.policy.act(np.ones(3))[0]) <= 2
    assert run.metrics[0]["kl"] > 1e-7


def test_ppo_learns_with_nested_spaces():
    run = train("ppo", NestedCue, iterations=8, envs=16, horizon=16, minibatch=64, lr=3e-3)
    policy = flame_rl.load_policy(run.folder)
    assert flame_rl.evaluate(policy, NestedCue, 40, workers=0).mean > 0.9
