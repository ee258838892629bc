"""An env and a network about which format 2 guessed otherwise than format 3 does."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Market(gymnasium.Env):
    """A table that was taken for an image, and a mask that was not obeyed."""

    observation_space = spaces.Box(-np.inf, np.inf, (8, 8, 1))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(2, 1, (8, 8, 1)), {}

    def step(self, action):
        return self.np_random.normal(2, 1, (8, 8, 1)), float(action), False, False, {}

    def action_masks(self):
        return [True, False, False]


class Projected(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.matrix, self.last = torch.randn(64, 2), torch.nn.Linear(2, outputs)

    def forward(self, x):
        return self.last(x.flatten(1) @ self.matrix / 8)


def compiled(observation_space, output_space):
    return torch.compile(Projected(output_space.shape[0]), backend="eager")
