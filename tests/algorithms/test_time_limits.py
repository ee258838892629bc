"""A critic stays bounded where episodes end only at a short time limit."""

import gymnasium
import numpy as np
import pytest

from flame_rl.algorithms.api import TimeLimitBootstrap
from flame_rl.algorithms.ppo import PPO
from recording import record, train
from toy_envs import Counter


class Drift(gymnasium.Env):
    """A point that wanders from its start, so final observations lie beyond all others."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-0.1, 0.1, 2), 0
        return self.position, {}

    def step(self, action):
        self.position, self.steps = self.position + 0.1 + 0.1 * action, self.steps + 1
        return self.position, float(np.exp(-abs(self.position).sum())), False, self.steps == 12, {}


@pytest.mark.parametrize("horizon", [4, 16])
def test_ppos_values_stay_within_what_rewards_allow(horizon):
    means = []

    class Watched(PPO):
        def update(self, experience, progress):
            means.append(abs(experience.values(self.critic)[0]).mean() * self.scale.value)
            return super().update(experience, progress)

    how = {"envs": 256 // horizon, "horizon": horizon, "minibatch": 64, "gamma": 0.995}
    train(Watched, Drift, iterations=30, **how)
    assert min(means[-10:]) > 12  # More than an episode pays, so it does look past the limit.
    assert max(means[-10:]) < 1 / (1 - 0.995)  # The first inputs outrun their normalizer.


def bootstrapped(first_values, final_values):
    _, [seen] = record(lambda: Counter(2, "truncated"), envs=2, horizon=2)
    values = np.repeat(first_values, 2)
    return TimeLimitBootstrap()(seen.whole, values, np.array(final_values), 0.9).tolist()


def test_final_values_that_vary_as_first_ones_do_are_kept():
    assert bootstrapped([1.0, 5.0], [4.0, 1.0]) == [4, 1]


def test_final_values_that_stray_are_drawn_to_the_spread_of_first_ones():
    assert bootstrapped([3.0, 7.0], [9.0, 1.0]) == pytest.approx([7, 3])


def test_a_share_that_grows_with_the_episodes_length_is_always_kept():
    assert bootstrapped([3.0, 3.0], [13.0, 3.0]) == pytest.approx([3 + 1.9, 3])


@pytest.mark.parametrize(("final", "kept"), [(15.0, 15), (99.0, 2 / (1 - 0.9)), (-1.0, 0)])
def test_a_piece_whose_episode_goes_on_keeps_any_final_value_that_rewards_allow(final, kept):
    _, [seen] = record(lambda: Counter(5), envs=1, horizon=2)
    found = TimeLimitBootstrap()(seen.whole, np.zeros(2), np.array([final]), 0.9)
    assert found.item() == pytest.approx(kept)
