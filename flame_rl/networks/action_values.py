"""Networks that give the value of an action, and their slowly following copies."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from flame_rl.envs.trees import Tree
from flame_rl.networks.actor import Acting
from flame_rl.networks.adam import FlatAdam
from flame_rl.networks.bodies import ACTIVATIONS, MLP

Module = TypeVar("Module", bound=nn.Module)


class QNetwork(Acting):
    """It acts by its values, and at random with chance `epsilon`. A dueling one (Wang et al.,
    2016) has an advantage for each action and then one value."""

    epsilon: Tensor

    def __init__(self, body: nn.Module, dueling: bool, is_built_in: bool) -> None:
        super().__init__(body)
        self._dueling, self._is_built_in = dueling, is_built_in
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, inputs: Tree) -> Tensor:
        """Values [n, choices]."""
        return self._values(self.body(inputs))

    def chosen(
        self, inputs: Tree, choices: Tensor, optimizer: FlatAdam
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The values [n] of choices [n, 1], and a function from a loss's slopes [n] at those to
        its flat gradient. A plain MLP goes without autograd, for speed, and gets the same bits."""
        body = self.body
        if self.memory or not (self._is_built_in and isinstance(body, MLP)):
            values = self(inputs).gather(1, choices).squeeze(1)
            return values.detach(), lambda slopes: optimizer.gradient(values.dot(slopes))
        with torch.no_grad():
            trace = body.trace(inputs)
        every = self._values(trace[-1])

        def gradient(slopes: Tensor) -> Tensor:
            column = slopes.unsqueeze(1)
            slopes = torch.zeros_like(every).scatter_(1, choices, column)
            if self._dueling:
                slopes = torch.cat([slopes - column / every.shape[1], column], dim=1)
            body.backward(trace, slopes, optimizer.scratch_parts)
            return optimizer.scratch

        return every.gather(1, choices).squeeze(1), gradient

    def _values(self, outputs: Tensor) -> Tensor:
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
