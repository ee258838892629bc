"""A network of your own. It is built once for the actor, and once for the critic."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, observation_space, output_space):
        super().__init__()
        inputs = sum(part.shape[0] for part in observation_space.values())
        self.enter = nn.Linear(inputs, 64)
        self.block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.SiLU())
        self.leave = nn.Linear(64, output_space.shape[0])

    def forward(self, observations):
        x = self.enter(torch.cat([observations["puck"], observations["goal"]], dim=1))
        return self.leave(x + self.block(x))
