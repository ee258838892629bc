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
from flame_rl.nn.collectives import mean_over_shards
from flame_rl.nn.step import is_tracing

_LEAST_SQUARE = 1e-37
"""Its root is lost in `eps`. Torch takes several times as long over roots of 0, which every idle
unit has, and tens of times as long over those of subnormal numbers."""
_LEAST_MEAN = 1e-20
"""A smaller mean is set to 0. An idle unit's would decay to a subnormal number, and stay there."""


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
        self,
        parameters: Iterable[Tensor],
        max_norm: float = 0.0,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        self.parameters = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        if not self.parameters:
            raise ContractError("The network has no parameter that requires a gradient.")
        self._max_norm, self._eps, self._betas = max_norm, eps, betas
        if any(p.is_complex() for p in self.parameters):
            raise ContractError("Keep a complex parameter as real pairs, for view_as_complex.")
        flat = torch.cat([p.detach().reshape(-1) for p in self.parameters])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        self._mean, self._square = torch.zeros_like(flat), torch.zeros_like(flat)
        self._steps = torch.zeros((), dtype=torch.float64, device=flat.device)
        self._norm = flat.new_full((), torch.nan)
        self._inverse_lr_scales: Tensor | None = None
        self._flushed_every = 128 if betas[0] >= 0.9 else 16
        self._scratch = torch.zeros_like(flat)
        self._mean_parts = split_like(self._mean, self.parameters)
        self._scratch_parts = split_like(self._scratch, self.parameters)

    def set_lr_scale(self, parameters: Iterable[Tensor], factor: float) -> None:
        """Gives some of the parameters a multiple of the learning rate."""
        chosen, pairs = set(parameters), zip(self.parameters, self._mean_parts, strict=True)
        parts = [torch.full_like(part, 1 / factor if p in chosen else 1) for p, part in pairs]
        self._inverse_lr_scales = torch.cat([part.reshape(-1) for part in parts])

    def minimize(self, loss: Tensor, lr: float | Tensor) -> None:
        """One gradient step on a loss, at this learning rate."""
        self.step(self.gradient(loss), lr)

    def gradient(self, loss: Tensor) -> Tensor:
        """The flat gradient of a loss."""
        parts = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        pairs = zip(parts, self.parameters, strict=True)
        pieces = [(torch.zeros_like(p) if g is None else g.to_dense()).flatten() for g, p in pairs]
        return torch.cat(pieces).to(self._mean.dtype)

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float | Tensor) -> None:
        """One step down a flat gradient, which is first scaled to at most `max_norm`.

        With shards, it is the mean of all their gradients, each weighted by its steps.
        """
        gradient = mean_over_shards(gradient)
        if not self._steps.is_cpu or is_tracing():
            self._step_in_tensors(gradient, lr)
            return
        if self._max_norm:
            gradient = torch.div(gradient, self._excess(gradient), out=self._scratch)
        offset, size = self._corrections(steps := self._steps.add_(1).item(), lr)
        self._update_moments(gradient)
        if steps % self._flushed_every == 0:
            self._mean.mul_(self._mean.abs() > _LEAST_MEAN)
        scale = torch.clamp(self._square, min=_LEAST_SQUARE, out=self._scratch).sqrt_().add_(offset)
        if self._inverse_lr_scales is not None:
            scale.mul_(self._inverse_lr_scales)
        torch._foreach_addcdiv_(self.parameters, self._mean_parts, self._scratch_parts, float(size))

    def _step_in_tensors(self, gradient: Tensor, lr: float | Tensor) -> None:
        """Python's arithmetic and scratch space are quicker, but a graph can have neither."""
        scalars = [*self._corrections(self._steps.add_(1), lr)]
        scalars += [self._excess(gradient)] if self._max_norm else []
        # Unless they are stacked, Inductor works these out again for every few weights.
        offset, size, *excess = torch.stack([x.to(gradient.dtype) for x in scalars])
        self._update_moments(gradient / excess[0] if excess else gradient)
        self._mean.mul_(self._mean.abs() > _LEAST_MEAN)
        scale = self._square.clamp_(min=_LEAST_SQUARE).sqrt() + offset
        if self._inverse_lr_scales is not None:
            scale.mul_(self._inverse_lr_scales)
        torch._foreach_add_(self.parameters, split_like(self._mean / scale * size, self.parameters))

    def _gradient_norm(self) -> float | None:
        """The last one, before clipping. With no `max_norm`, no step measures it, and this is the
        root mean square that the second moments hold. None before any step."""
        if not (steps := self._steps.item()):
            return None
        if self._max_norm:
            return self._norm.item()
        return math.sqrt(self._square.sum().item() / (1 - self._betas[1] ** steps))

    def _excess(self, gradient: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(gradient)
        self._norm.copy_(norm)
        return norm.div_(self._max_norm).clamp_(min=1.0)

    def _corrections(self, steps: Any, lr: float | Tensor) -> tuple[Any, Any]:
        """`eps` and the step size, with the moments' bias corrections moved into them."""
        first, second = 1 - self._betas[0] ** steps, (1 - self._betas[1] ** steps) ** 0.5
        return self._eps * second, -lr * second / first

    def _update_moments(self, gradient: Tensor) -> None:
        self._mean.lerp_(gradient, 1 - self._betas[0])
        self._square.mul_(self._betas[1]).addcmul_(gradient, gradient, value=1 - self._betas[1])

    def state_dict(self) -> dict[str, Any]:
        return {
            "mean": self._mean,
            "square": self._square,
            "steps": int(self._steps),
            "norm": self._norm,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._mean.copy_(state["mean"])
        self._square.copy_(state["square"])
        self._steps.fill_(state["steps"])
        self._norm.fill_(state.get("norm", torch.nan))
