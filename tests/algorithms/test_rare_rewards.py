"""DQN takes a rare large reward or loss at its true value."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from flame_rl.algorithms import losses


class Gamble(flame_rl.BatchedEnv):
    """Action 0 pays 1. Action 1 pays `usual`, and one time in a hundred `rare`."""

    action_space, params = spaces.Discrete(2), {"usual": 0.0, "rare": 0.0}

    def reset(self, mask):
        pass

    def observe(self):
        return self.zeros(1)

    def step(self, actions):
        gamble = np.where(self.uniform(0, 1) < 0.01, self.params["rare"], self.params["usual"])
        return np.where(actions == 1, gamble, 1.0), actions >= 0


@pytest.mark.parametrize(("usual", "rare", "best"), [(0.0, 300.0, 1), (3.0, -500.0, 0)])
def test_it_chooses_by_the_mean(usual, rare, best):
    how = {"envs": 64, "steps": 20_000, "intensity": 8, "epsilon": 1.0, "workers": 0, "quiet": True}
    how["env_kwargs"] = {"usual": usual, "rare": rare}
    for changes, choice in (({}, best), ({"huber": 1.0}, 1 - best)):
        policy = flame_rl.train("dqn", Gamble, **how, **changes).policy
        assert policy.act(np.zeros(1), deterministic=True) == choice


def test_compressed_errors_vanish_at_the_true_mean_and_match_small_ones():
    targets = torch.tensor([0.0] * 99 + [900.0], dtype=torch.float64)
    at_mean = losses.compress_values(targets.mean()).expand(100)
    assert losses.compressed_errors(at_mean, targets).mean().item() == pytest.approx(0, abs=1e-9)
    near = torch.tensor([-50.0, 0.5, 9.0], dtype=torch.float64)
    errors = losses.compressed_errors(losses.compress_values(near) + 1e-3, near)
    assert errors.tolist() == pytest.approx([1e-3] * 3, rel=1e-2)
