"""A recurrent policy's memory, as the learner sees it: over whole sequences at once."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from flame_rl.policy.spec import NetworkSpec
from flame_rl.policy.torch_networks import TORCH_ACTIVATIONS, build_body
from flame_rl.spaces import Space, Tree


class Memory(nn.Module):
    """An encoder, then a GRU or an LSTM. The rest of the network sees the outputs of both."""

    def __init__(self, network: NetworkSpec, space: Space, copies: Any = None) -> None:
        super().__init__()
        size = network.memory_size
        self.encoder = build_body(network.encoder(size), space, math.sqrt(2), copies)
        self.cell = (nn.LSTM if network.memory == "lstm" else nn.GRU)(size, size)
        self._activate = TORCH_ACTIVATIONS[network.activation]
        for name, parameter in self.cell.named_parameters():
            for gate in parameter.detach().split(size):
                (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(gate)
        # The second gate of either cell keeps the state. Opened at first, it carries a cue further.
        self.cell.get_parameter("bias_hh_l0").detach()[size : 2 * size] = 1.0

    def forward(self, inputs: Tree, states: Tensor) -> tuple[Tensor, Tensor]:
        """From inputs [steps * n], step after step, and states [n, state size], the features
        [steps * n, 2 * size] and the states after the last step."""
        encoded = self._activate(self.encoder(inputs))
        sequences = encoded.unflatten(0, (-1, len(states)))
        with torch.autocast(states.device.type, enabled=False):  # Its rounding would build up.
            if isinstance(self.cell, nn.LSTM):
                halves = tuple(half.contiguous() for half in states[None].chunk(2, dim=2))
                outputs, both = self.cell(sequences, halves)
                last = torch.cat(both, dim=2)
            else:
                outputs, last = self.cell(sequences, states[None])
        return torch.cat([encoded, outputs.flatten(0, 1)], dim=1), last[0]

    def step(self, inputs: Tree, states: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward` for one step, in operations that export with a batch of any size."""
        encoded, weights = self._activate(self.encoder(inputs)), list(self.cell.parameters())
        if isinstance(self.cell, nn.LSTM):
            states = torch.cat(torch.lstm_cell(encoded, states.chunk(2, dim=1), *weights), dim=1)
        else:
            states = torch.gru_cell(encoded, states, *weights)
        return torch.cat([encoded, states[:, : self.cell.hidden_size]], dim=1), states
