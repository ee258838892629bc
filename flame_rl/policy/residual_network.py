"""FlashSAC's network in torch: inverted residual blocks, whose weights are kept at a fixed norm."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from flame_rl.policy.distributions import LOG_STD_RANGE
from flame_rl.policy.numpy_networks import BATCH_NORM_EPS, RMS_NORM_EPS

_EXPANSION, _MOMENTUM = 4, 0.01


class BatchNorm(nn.Module):
    """Its caller says whether to normalize by the batch, which also updates the statistics."""

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, x: Tensor, use_batch: bool) -> Tensor:
        parts = self.mean, self.variance, self.weight, self.bias
        return functional.batch_norm(x.float(), *parts, use_batch, _MOMENTUM, BATCH_NORM_EPS)


class ResidualNetwork(nn.Module):
    """Batch normalization, a linear layer, a block for each of `widths`, RMSNorm and the outputs.

    Args:
        gives_log_stds: Whether the second half of its outputs is squashed to the range of those.
    """

    def __init__(
        self, inputs: int, widths: Sequence[int], outputs: int, gives_log_stds: bool = False
    ) -> None:
        super().__init__()
        width, self._gives_log_stds = widths[0], gives_log_stds
        sizes = [inputs, width, *[_EXPANSION * width, width] * len(widths), outputs]
        self.weights = nn.ParameterList(
            nn.init.orthogonal_(torch.empty(after, before))
            for before, after in itertools.pairwise(sizes)
        )
        self.norms = nn.ModuleList(map(BatchNorm, [inputs, *sizes[2:-1]]))
        self.scale, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(outputs))
        self._weights, self._norms = [*self.weights], [*self.norms]  # Lists are quicker.
        self.project()

    def forward(self, x: Tensor, use_batch: bool = False) -> Tensor:
        first, *inner, last = self._weights
        x = functional.linear(self._norms[0](x, use_batch), first)
        for at in range(0, len(inner), 2):
            wide = self._norms[at + 1](functional.linear(x, inner[at]), use_batch).relu_()
            x = x + self._norms[at + 2](functional.linear(wide, inner[at + 1]), use_batch).relu_()
        x = x * (x.square().mean(dim=1, keepdim=True) + RMS_NORM_EPS).rsqrt() * self.scale
        with torch.autocast(x.device.type, enabled=False):
            outputs = functional.linear(x, last, self.bias)
        if not self._gives_log_stds:
            return outputs
        (means, raw), (low, high) = outputs.chunk(2, dim=1), LOG_STD_RANGE
        return torch.cat([means, low + (high - low) * (2 * raw).sigmoid()], dim=1)

    @torch.no_grad()
    def project(self) -> None:
        """After a gradient step: rows of weights get the norm 1, and scales that of ones."""
        for weight in self._weights:
            weight.div_(torch.linalg.vector_norm(weight, dim=1, keepdim=True).clamp_(min=1e-8))
        for parts in (*((x.weight, x.bias) for x in self._norms), (self.scale,)):
            norm = torch.linalg.vector_norm(torch.cat(parts)).clamp_(min=1e-8)
            for part in parts:
                part.mul_(math.sqrt(len(part)) / norm)
