"""Adam (Kingma and Ba, 2015), with its moments in flat tensors.

For networks this small, `torch.optim` spends most of a step on its bookkeeping, and over a second
on its first import.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flame_rl.errors import ContractError

_BETAS = (0.9, 0.999)
_LEAST_SQUARE = 1e-37
"""Its root is lost in `eps`. Torch takes several times as long over roots of 0, which every idle
unit has, and tens of times as long over those of subnormal numbers."""


def split_like(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view_as(tensor) for piece, tensor in zip(pieces, like, strict=True)]


class FlatAdam:
    """Adam, with gradient clipping. It is quicker than `torch.optim.Adam` for small networks.

    The parameters must already be on their device.

    Args:
        max_norm: Gradients are scaled down to this norm; 0 is never.
    """

    def __init__(
        self, parameters: Iterable[Tensor], max_norm: float = 0.0, eps: float = 1e-8
    ) -> None:
        self.parameters = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        if not self.parameters:
            raise ContractError("The network has no parameter that requires a gradient.")
        self._max_norm, self._eps = max_norm, eps
        if any(p.is_complex() for p in self.parameters):
            raise ContractError("Keep a complex parameter as real pairs, for view_as_complex.")
        flat = torch.cat([p.detach().reshape(-1) for p in self.parameters])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        self._mean, self._square, self.scratch = (torch.zeros_like(flat) for _ in range(3))
        """Room for a gradient, which `step` uses up."""
        self.scratch_parts = split_like(self.scratch, self.parameters)
        self._mean_parts = split_like(self._mean, self.parameters)
        self._steps = 0
        self._inverse_lr_scales: Tensor | None = None

    def set_lr_scale(self, parameters: Iterable[Tensor], factor: float) -> None:
        """Gives some of the parameters a multiple of the learning rate."""
        chosen = set(parameters)
        pairs = zip(self.parameters, self.scratch_parts, strict=True)
        parts = [torch.full_like(part, 1 / factor if p in chosen else 1) for p, part in pairs]
        self._inverse_lr_scales = torch.cat([part.reshape(-1) for part in parts])

    def minimize(self, loss: Tensor, lr: float) -> None:
        """One gradient step on a loss, at this learning rate."""
        self.step(self.gradient(loss), lr)

    def gradient(self, loss: Tensor) -> Tensor:
        """The flat gradient of a loss. It is valid until the next call."""
        parts = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        pairs = zip(parts, self.parameters, strict=True)
        pieces = [(torch.zeros_like(p) if g is None else g.to_dense()).flatten() for g, p in pairs]
        return torch.cat(pieces, out=self.scratch)

    def step(self, gradient: Tensor, lr: float) -> None:
        """One step down a flat gradient, which is first scaled to at most `max_norm`."""
        if self._max_norm:
            excess = torch.linalg.vector_norm(gradient).div_(self._max_norm).clamp_(min=1.0)
            gradient = torch.div(gradient, excess, out=self.scratch)
        self._steps += 1
        self._mean.lerp_(gradient, 1 - _BETAS[0])
        self._square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        first, second = 1 - _BETAS[0] ** self._steps, math.sqrt(1 - _BETAS[1] ** self._steps)
        scale = torch.clamp(self._square, min=_LEAST_SQUARE, out=self.scratch)
        scale.sqrt_().add_(self._eps * second)
        if self._inverse_lr_scales is not None:
            scale.mul_(self._inverse_lr_scales)
        with torch.no_grad():
            moves = self._mean_parts, self.scratch_parts, -lr * second / first
            torch._foreach_addcdiv_(self.parameters, *moves)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self._mean, "square": self._square, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._mean.copy_(state["mean"])
        self._square.copy_(state["square"])
        self._steps = state["steps"]
