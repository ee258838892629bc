"""Value functions: of states and of actions, and their targets."""

import copy
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from flame_rl.nn.actors import PolicyNetwork
from flame_rl.policy.residual_network import ResidualNetwork
from flame_rl.policy.torch_networks import MLP, TORCH_ACTIVATIONS, in_float32
from flame_rl.spaces import Tree


class Critic(nn.Module):
    """A state-value function."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, inputs: Tree) -> Tensor:
        """A value [n] for each observation."""
        return self.body(inputs).squeeze(1)  # type: ignore[no-any-return]

    def scale_values(self, factor: float) -> None:
        """Multiplies every value that it gives, unless the network is the user's own."""
        _scale_last_layer(self.body, factor)


class QNetwork(PolicyNetwork):
    """Action values, and an epsilon-greedy policy over them.

    A dueling one (Wang et al., 2016) has an advantage for each action and then one value.
    """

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

    def scale_values(self, factor: float) -> None:
        """Multiplies every value that it gives, unless the network is the user's own."""
        _scale_last_layer(self.body, factor)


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
        *hidden, (last_weight, last_bias) = self._layers
        for weight, bias in hidden:
            x = self._activate(torch.baddbmm(bias, x, weight))
        with in_float32(x):
            return torch.baddbmm(last_bias, x.float(), last_weight)

    def scale_values(self, factor: float) -> None:
        """Multiplies every value that it gives."""
        _multiply(self._layers[-1], factor)


class RenormCritics(nn.Module):
    """Two action-value MLPs with batch renormalization before each layer, as CrossQ has them."""

    def __init__(self, encoder: nn.Module | None, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.encoder, self._activate = encoder, TORCH_ACTIVATIONS[activation]
        self.norms: Any = nn.ModuleList(
            nn.ModuleList(map(BatchRenorm, sizes[:-1])) for _ in range(2)
        )
        self.layers: Any = nn.ModuleList(
            nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(sizes))) for _ in range(2)
        )

    def forward(self, inputs: Tree, actions: Tensor, *, use_batch: bool) -> Tensor:
        """Values [2, n, 1]. `use_batch` normalizes by these rows, and updates the statistics."""
        first = inputs.float() if self.encoder is None else self._activate(self.encoder(inputs))
        first, values = torch.cat([first, actions], dim=1), []
        for norms, (*hidden, last) in zip(self.norms, self.layers, strict=True):
            x = norms[0](first, use_batch)
            for layer, norm in zip(hidden, norms[1:], strict=True):
                x = norm(self._activate(layer(x)), use_batch)
            with in_float32(x):
                values.append(last(x.float()))
        return torch.stack(values)

    def scale_values(self, factor: float) -> None:
        """Multiplies every value that it gives."""
        for layers in self.layers:
            _multiply(layers[-1].parameters(), factor)


class ResidualCritics(nn.ModuleList):
    """Two action-value networks of residual blocks, as FlashSAC has them."""

    def __init__(self, inputs: int, widths: Sequence[int], outputs: int) -> None:
        super().__init__(ResidualNetwork(inputs, widths, outputs) for _ in range(2))

    def forward(self, inputs: Tensor, actions: Tensor, *, use_batch: bool) -> Tensor:
        """[2, n, outputs]. `use_batch` normalizes by these rows, and updates the statistics."""
        joined = torch.cat([inputs, actions], dim=1)
        return torch.stack([network(joined, use_batch) for network in self])

    def project(self) -> None:
        """After a gradient step, brings the weights back to their norms."""
        for network in self:
            cast(ResidualNetwork, network).project()


class RenormMLP(nn.Module):
    """An MLP with batch renormalization before each layer. It learns for one that acts without.

    It starts with that one's weights, and `fold_into` gives that one its function.
    """

    def __init__(self, plain: MLP) -> None:
        super().__init__()
        self.layers: Any = copy.deepcopy(plain.layers)
        self.norms: Any = nn.ModuleList(BatchRenorm(x.in_features) for x in plain._layers)
        self._activate = TORCH_ACTIVATIONS[plain._activation]

    def forward(self, x: Tensor, *, use_batch: bool) -> Tensor:
        (*hidden, last), x = self.layers, self.norms[0](x, use_batch)
        for index, layer in enumerate(hidden, 1):
            x = self.norms[index](self._activate(layer(x)), use_batch)
        with in_float32(x):
            return last(x.float())  # type: ignore[no-any-return]

    @torch.no_grad()
    def fold_into(self, plain: Any) -> None:
        for norm, ours, theirs in zip(self.norms, self.layers, plain.layers, strict=True):
            scale = norm.weight * (norm.variance + norm.EPS).rsqrt()
            theirs.weight.copy_(ours.weight * scale)
            theirs.bias.copy_(
                ours.bias + (ours.weight * (norm.bias - norm.mean * scale)).sum(dim=1)
            )


class BatchRenorm(nn.Module):
    """Batch renormalization (Ioffe, 2017). It is batch normalization for its first updates."""

    MOMENTUM, EPS, WARM_UP, MAX_RATIO, MAX_SHIFT = 0.01, 1e-3, 100_000, 3.0, 5.0

    mean: Tensor
    variance: Tensor
    updates: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor, use_batch: bool) -> Tensor:
        inverse_std = (self.variance + self.EPS).rsqrt()
        if not use_batch:
            scale = self.weight * inverse_std
            return torch.addcmul(self.bias - self.mean * scale, x, scale)
        normalized, mean, inverse = torch.native_batch_norm(
            x.float(), None, None, None, None, True, 0.0, self.EPS
        )
        with torch.no_grad():
            is_warm = self.updates >= self.WARM_UP
            ratio = (inverse_std / inverse).clamp(1 / self.MAX_RATIO, self.MAX_RATIO)
            shift = ((mean - self.mean) * inverse_std).clamp(-self.MAX_SHIFT, self.MAX_SHIFT)
            ratio, shift = ratio.where(is_warm, 1.0), shift * is_warm
            self.mean.lerp_(mean, self.MOMENTUM)
            self.variance.lerp_(inverse.pow(-2) - self.EPS, self.MOMENTUM)
            self.updates.add_(1)
        return torch.addcmul(self.bias + self.weight * shift, normalized, self.weight * ratio)


VALUE_FUNCTIONS = Critic, QNetwork, TwinCritics, RenormCritics


def _scale_last_layer(body: nn.Module, factor: float) -> None:
    if isinstance(mlp := getattr(body, "mlp", body), MLP):
        _multiply(mlp.layers[-1].parameters(), factor)


@torch.no_grad()
def _multiply(parameters: Iterable[Tensor], factor: float) -> None:
    for parameter in parameters:
        parameter.mul_(factor)


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target's parameters the share `tau` of the way to its source's. Copies buffers."""
    for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
        ours.lerp_(theirs, tau)
    for buffer, original in zip(target.buffers(), source.buffers(), strict=True):
        (buffer if buffer.shape == original.shape else buffer.resize_as_(original)).copy_(original)
