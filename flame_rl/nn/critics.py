"""Value functions: of states and of actions, their targets, and the scale of their returns."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flame_rl.nn.actors import PolicyNetwork
from flame_rl.nn.adam import FlatAdam
from flame_rl.policy.torch_networks import MLP, TORCH_ACTIVATIONS
from flame_rl.spaces import Array, Tree


class Critic(nn.Module):
    """A state-value function."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, inputs: Tree) -> Tensor:
        """A value [n] for each observation."""
        return self.body(inputs).squeeze(1)  # type: ignore[no-any-return]


class QNetwork(PolicyNetwork):
    """Action values, and an epsilon-greedy policy over them.

    A dueling one (Wang et al., 2016) has an advantage for each action and then one value.
    """

    epsilon: Tensor

    def __init__(self, body: nn.Module, dueling: bool, is_built_in: bool) -> None:
        super().__init__(body)
        self._dueling, self._is_built_in = dueling, is_built_in
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, inputs: Tree) -> Tensor:
        """Values [n, choices]."""
        return self._values(self.body(inputs))

    def values_with_backward(
        self, inputs: Tree, actions: Tensor, optimizer: FlatAdam
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The values [n] of actions [n, 1], and a function from a loss's grads [n] at those to
        its flat gradient. A plain MLP goes without autograd, for speed, and gets the same bits."""
        body = self.body
        if self.memory or not (self._is_built_in and isinstance(body, MLP)):
            values = self(inputs).gather(1, actions).squeeze(1)
            return values.detach(), lambda grads: optimizer.gradient(values.dot(grads))
        with torch.no_grad():
            trace = body.trace(inputs)
        every = self._values(trace[-1])

        def gradient(grads: Tensor) -> Tensor:
            column = grads.unsqueeze(1)
            grads = torch.zeros_like(every).scatter_(1, actions, column)
            if self._dueling:
                grads = torch.cat([grads - column / every.shape[1], column], dim=1)
            body.backward(trace, grads, optimizer.scratch_parts)
            return optimizer.scratch

        return every.gather(1, actions).squeeze(1), gradient

    def _values(self, outputs: Tensor) -> Tensor:
        if not self._dueling:
            return outputs
        advantages, value = outputs.split([outputs.shape[1] - 1, 1], dim=1)
        return advantages + (value - advantages.mean(dim=1, keepdim=True))  # type: ignore[no-any-return]


class TwinCritics(nn.Module):
    """Two action-value MLPs, computed together. Any `encoder` in front of them is shared."""

    def __init__(self, encoder: nn.Module | None, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.encoder, self._activate = encoder, TORCH_ACTIVATIONS[activation]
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


class ValueNormalizer:
    """The root mean square of all returns so far. A critic learns returns divided by it."""

    def __init__(self) -> None:
        self._count, self._mean_square = 0, 0.0

    @property
    def value(self) -> float:
        return math.sqrt(self._mean_square) or 1.0

    def update(self, returns: Array) -> None:
        self._count += len(returns)
        gap = float(np.square(returns).mean()) - self._mean_square
        self._mean_square += gap * len(returns) / self._count

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "mean_square": self._mean_square}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._mean_square = state["count"], state["mean_square"]


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target's parameters the share `tau` of the way to its source's. Copies buffers."""
    for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
        ours.lerp_(theirs, tau)
    for buffer, original in zip(target.buffers(), source.buffers(), strict=True):
        buffer.resize_as_(original).copy_(original)
