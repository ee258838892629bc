"""Estimates values for a whole iteration, for the algorithms that learn a state-value critic."""

import numpy as np
import torch
from torch import nn

from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.sequences import Sequences
from flame_rl.envs import trees
from flame_rl.envs.trees import Array, Tree

_ROWS_AT_ONCE = 2048


def estimate(
    critic: nn.Module, experience: Experience, scale: float, sequences: Sequences | None = None
) -> tuple[Array, Array]:
    """The values of the steps [steps] and of the final observations [pieces], in reward units."""
    if sequences:
        steps, finals = sequences.all_features()
    else:
        steps, finals = experience.critic_inputs, experience.final_critic_inputs
    return _values(critic, steps) * scale, _values(critic, finals) * scale


def _values(critic: nn.Module, inputs: Tree) -> Array:
    starts = range(0, len(trees.leaves(inputs)[0]), _ROWS_AT_ONCE)
    critic.eval()
    with torch.no_grad():
        parts = [critic(trees.take(inputs, slice(at, at + _ROWS_AT_ONCE))) for at in starts]
    critic.train()
    return torch.cat(parts).cpu().numpy().astype(np.float64)
