"""REINFORCE and PPO, by what they learn."""

import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl.connectors import FrameStack
from recording import train
from toy_envs import Counter, Cue, NestedCue, Recall, collect_episode


def score(run, env, episodes=40):
    return flame_rl.evaluate(run.policy, env, episodes, workers=0).mean


def test_reinforce_learns_cartpole():
    run = train("reinforce", "CartPole-v1", iterations=25, stop_return=100)
    assert run.metrics[0]["return_mean"] < 30
    assert run.metrics[-1]["return_mean"] >= 100


def test_reinforce_learns_nested_spaces_with_a_baseline():
    run = train("reinforce", NestedCue, iterations=15, envs=64, episodes_per_iteration=64, lr=0.01)
    assert run.settings.baseline
    assert score(run, NestedCue) > 0.85


def test_ppo_learns_on_the_users_loop_from_the_rewards_that_it_records():
    def contrary(env, policy, seed):
        episode = collect_episode(env, policy, seed)
        episode.set_rewards(-episode.rewards)
        return episode

    run = train("ppo", Cue, collect=contrary, iterations=3, episodes_per_iteration=64)
    assert (run.metrics[-1]["episodes"], score(run, Cue)) == (192, 0)


def test_ppo_remembers_through_stacked_frames_across_fragments():
    how = {"iterations": 9, "envs": 48, "horizon": 2, "minibatch": 48, "lr": 3e-3}
    run = train("ppo", Recall, connectors=[FrameStack(3)], **how)
    assert score(run, Recall) == 1


class Exit(Cue):
    """Action 0 terminates with a reward of 2, and action 1 earns 1 and meets the time limit."""

    def __init__(self, both=False):
        self.both = both

    def show(self):
        return 0

    def step(self, action):
        return 0, 2.0 - action, action == 0 or self.both, action == 1, {}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("reinforce", {}), ("reinforce", {"baseline": True}), ("ppo", {"horizon": 2})],
)
@pytest.mark.parametrize(("both", "best"), [(False, 1), (True, 0)])
def test_a_time_limit_is_not_taken_for_the_end_of_rewards(algorithm, settings, both, best):
    how = {"envs": 32, "episodes_per_iteration": 32, "iterations": 30, "hidden": [8], "lr": 0.02}
    run = train(algorithm, lambda: Exit(both), **how, **settings)
    assert run.policy.probs(0)[best] > 0.75


def test_without_a_baseline_a_truncated_episode_goes_on_at_its_mean_reward():
    how = {"normalize_returns": False, "gamma": 0.5, "episodes_per_iteration": 1}
    run = train("reinforce", lambda: Counter(2, "truncated"), **how)
    # The rewards 1 and 2 have a future of 1.5 / (1 - 0.5), so their returns are 2.75 and 3.5.
    assert run.metrics[0]["policy_loss"] == pytest.approx(3.125 * np.log(2), rel=0.01)


class Flat(Cue):
    def __init__(self, reward, action_space):
        self.reward, self.action_space = reward, action_space
        self.observation_space = spaces.Box(0, 9, (2,))

    def show(self):
        return [7, 7]

    def pay(self, action):
        return self.reward


@pytest.mark.parametrize("algorithm", ["reinforce", "ppo"])
@pytest.mark.parametrize(
    ("samples", "reward", "space"),
    [
        (1, 1.0, spaces.Discrete(2)),
        (1, 0.0, spaces.Box(-1, 1)),
        (4, 1e30, spaces.Box(-1, 1)),
        (4, 0.0, spaces.Discrete(1)),
    ],
)
def test_degenerate_batches_leave_everything_finite(algorithm, samples, reward, space):
    run = train(algorithm, lambda: Flat(reward, space), envs=samples, horizon=1, iterations=3)
    assert np.isfinite([value for row in run.metrics for value in row.values()]).all()
    assert space.contains(run.policy.act([0, 9]))
