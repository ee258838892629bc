"""Networks that give the value of an action, and their slowly following copies."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from flame_rl.envs.trees import Tree
from flame_rl.networks.actor import Acting
from flame_rl.networks.bodies import ACTIVATIONS

Module = TypeVar("Module", bound=nn.Module)


class QNetwork(Acting):
    """It acts by its values, and at random with chance `epsilon`. A dueling one (Wang et al.,
    2016) has an advantage for each action and then one value."""

    epsilon: Tensor

    def __init__(self, body: nn.Module, dueling: bool) -> None:
        super().__init__(body)
        self._dueling = dueling
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, inputs: Tree) -> Tensor:
        """Values [n, choices]."""
        outputs: Tensor = self.body(inputs)
        if not self._dueling:
            return outputs
        advantages, value = outputs.split([outputs.shape[1] - 1, 1], dim=1)
        return advantages + (value - advantages.mean(dim=1, keepdim=True))  # type: ignore[no-any-return]


class TwinCritics(nn.Module):
    """Two perceptrons, worked out together. Any `encoder` in front of them is shared."""

    def __init__(self, encoder: nn.Module | None, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.encoder, self._activate = encoder, ACTIVATIONS[activation]
        self._layers = []
        for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            weight, bias = (
                nn.Parameter(torch.empty(2, rows, outputs).uniform_(-1, 1) / math.sqrt(inputs))
                for rows in (inputs, 1)
            )
            self.register_parameter(f"weight{index}", weight)
            self.register_parameter(f"bias{index}", bias)
            self._layers.append((weight, bias))

    def forward(self, inputs: Tree, actions: Tensor | None) -> Tensor:
        """Values [2, n, 1] of continuous actions, or with None, [2, n, choices] of each choice."""
        x = inputs.float() if self.encoder is None else self._activate(self.encoder(inputs))
        x = (x if actions is None else torch.cat([x, actions], dim=1)).expand(2, -1, -1)
        for index, (weight, bias) in enumerate(self._layers):
            x = torch.baddbmm(bias, self._activate(x) if index else x, weight)
        return x


def frozen_copy(module: Module) -> Module:
    return copy.deepcopy(module).requires_grad_(False)


def follow(targets: Sequence[Tensor], sources: Sequence[Tensor], share: float) -> None:
    """Moves each target a share of the way to its source."""
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.lerp_(source, share)
