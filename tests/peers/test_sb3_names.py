"""Stable-Baselines3's names, given to it and to us. .ci/release installs it."""

import numpy as np
import pytest
import torch

from flame_rl.algorithms.ars import shares_of_best
from flame_rl.nn.adam import FlatAdam
from recording import train

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
make_vec_env = pytest.importorskip("stable_baselines3.common.env_util").make_vec_env
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
THEIRS = {"ppo": sb3.PPO, "dqn": sb3.DQN, "sac": sb3.SAC, "crossq": contrib.CrossQ}


def their_model(algorithm, env, n_envs=1, net_arch=(8,), **given):
    network = {"net_arch": list(net_arch)}
    envs = make_vec_env(env, n_envs)
    return THEIRS[algorithm]("MlpPolicy", envs, policy_kwargs=network, device="cpu", **given)


@pytest.fixture
def our_rates(monkeypatch):
    """The learning rate of each of our gradient steps."""
    rates, step = [], FlatAdam.step

    def counted(self, gradient, lr):
        rates.append(float(lr))
        return step(self, gradient, lr)

    monkeypatch.setattr(FlatAdam, "step", counted)
    return rates


@pytest.mark.parametrize(("batch_size", "n_envs"), [(16, 1), (300, 1), (64, 4)])
@pytest.mark.parametrize("algorithm", ["dqn", "sac", "crossq"])
def test_replay_takes_as_many_gradient_steps(algorithm, batch_size, n_envs):
    env = "CartPole-v1" if algorithm == "dqn" else "Pendulum-v1"
    given = {"batch_size": batch_size, "n_envs": n_envs, "learning_starts": 64, "net_arch": [8]}
    theirs = their_model(algorithm, env, **given).learn(128)
    ours = train(algorithm, env, total_timesteps=128, iterations=None, **given)
    assert ours.metrics[-1]["replayed_steps"] / batch_size == theirs._n_updates > 0


@pytest.mark.parametrize("batch_size", [16, 30, 48, 100])
def test_ppo_takes_the_same_gradient_steps_at_the_same_rates(batch_size, our_rates):
    given = {"n_envs": 2, "n_steps": 32, "n_epochs": 2, "batch_size": batch_size}
    given |= {"learning_rate": 0.003, "net_arch": [8]}
    theirs, their_rates = their_model("ppo", "Pendulum-v1", **given), []
    theirs.policy.optimizer.register_step_post_hook(
        lambda optimizer, *_: their_rates.extend(group["lr"] for group in optimizer.param_groups)
    )
    theirs.learn(150)
    ours = train("ppo", "Pendulum-v1", total_timesteps=150, iterations=None, **given)
    assert our_rates == their_rates
    assert ours.metrics[-1]["env_steps"] == theirs.num_timesteps
    assert ours.settings.critic_lr_factor == 1


def test_dqn_explores_and_learns_on_the_same_schedules(our_rates):
    given = {"exploration_fraction": 0.6, "exploration_final_eps": 0.1, "learning_rate": 0.003}
    given |= {"learning_starts": 0, "n_envs": 2, "net_arch": [8]}
    theirs = their_model("dqn", "CartPole-v1", **given)
    rows = train("dqn", "CartPole-v1", total_timesteps=320, iterations=None, **given).metrics
    left = 1 - np.arange(len(rows)) / len(rows)
    expected = [theirs.exploration_schedule(share) for share in left]
    assert [row["epsilon"] for row in rows] == pytest.approx(expected)
    assert set(our_rates) == {theirs.lr_schedule(share) for share in left}


def test_crossqs_net_arch_sizes_the_actor_and_the_critics():
    def widths(network):
        return tuple(x.out_features for x in network.modules() if isinstance(x, torch.nn.Linear))

    theirs = their_model("crossq", "Pendulum-v1", net_arch=[8, 4]).policy
    ours = train("crossq", "Pendulum-v1", net_arch=[8, 4]).settings
    assert ours.hidden == widths(theirs.actor.latent_pi)
    assert (*ours.critic_hidden, 1) == widths(theirs.critic.q_networks[0])


@pytest.mark.parametrize("algorithm", ["sac", "crossq"])
def test_the_automatic_target_entropy_is_the_same_total(algorithm):
    theirs = their_model(algorithm, "Hopper-v5", target_entropy="auto", buffer_size=100)
    ours = train(algorithm, "Hopper-v5", target_entropy="auto", buffer_size=100).settings
    assert ours.target_entropy * theirs.action_space.shape[0] == theirs.target_entropy


@pytest.mark.parametrize("n_top", [1, 3])
def test_ars_takes_the_same_step(n_top, monkeypatch):
    given = {"n_top": n_top, "learning_rate": 0.5, "delta_std": 0.1}
    theirs = contrib.ARS("LinearPolicy", "Pendulum-v1", n_delta=4, **given)
    theirs.set_logger(sb3.common.logger.Logger(None, []))
    fitness, candidates = np.random.default_rng(0).normal(size=(4, 2)), []

    def evaluate(weights, *_):
        candidates.append(weights.numpy())
        return torch.tensor(fitness.T.reshape(-1), dtype=torch.float32)

    monkeypatch.setattr(theirs, "evaluate_candidates", evaluate)
    theirs._do_one_update(None, None)
    ours = train("ars", "Pendulum-v1", population=8, max_episode_steps=2, **given).settings
    directions = candidates[0][:4] / ours.sigma
    step = ours.lr * shares_of_best(fitness, ours.top) @ directions
    np.testing.assert_allclose(step, theirs.weights, rtol=1e-4)
