"""What the shards of an update work out together. Outside a shard, each gives its argument back.

Every shard must make the same calls in the same order. Sums go in the order of the shards, so
their bits do not depend on where those run.
"""

import contextlib
import contextvars
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from flame_rl.errors import ContractError
from flame_rl.spaces import Array

Value = TypeVar("Value")
Mean = TypeVar("Mean", Tensor, float)


class Contribution(NamedTuple):
    """What one shard brings to an exchange."""

    topic: str
    weight: float
    value: Any


class Round:
    """All shards' contributions to one exchange. Their arrays last until the next."""

    def __init__(self, contributions: list[Contribution]) -> None:
        first, *others = self.contributions = contributions
        for index, other in enumerate(others, 1):
            if other.topic != first.topic:
                raise ContractError(
                    f"The shards are out of step: shard 0 is at {first.topic}, and shard {index} "
                    f"at {other.topic}. All must take the same gradient steps. Draw them with "
                    "experience.minibatches, and decide only by what mean_over_shards gives. Or "
                    "start a run with shards=0."
                )

    @functools.cached_property
    def mean(self) -> Array:
        first, *others = [each for each in self.contributions if each.weight]
        total_weight = sum(each.weight for each in self.contributions)
        total: Array = first.value.copy()
        for other in others:
            is_equal = other.weight == first.weight
            total += other.value if is_equal else other.value * (other.weight / first.weight)
        total *= first.weight / total_weight
        return total


@dataclass
class Shard:
    """One of the replicas that take an update together.

    Attributes:
        weight: The steps that its present loss is a mean over. With 0, it counts in no mean.
    """

    index: int
    count: int
    exchange: Callable[[Contribution], Round]
    weight: float = 1.0


_shard = contextvars.ContextVar[Shard | None]("shard", default=None)
current_shard = _shard.get


@contextlib.contextmanager
def acting_as(shard: Shard | None) -> Iterator[None]:
    token = _shard.set(shard)
    try:
        yield
    finally:
        _shard.reset(token)


@contextlib.contextmanager
def traced() -> Iterator[None]:
    """Shards trace a step at different times, so a trace records its exchanges and makes none."""
    with acting_as(current_shard() and Shard(0, 1, lambda own: Round([own]))):
        yield


def gather(topic: str, value: Value) -> list[Value]:
    """Each shard's value, in order."""
    if not (shard := current_shard()):
        return [value]
    done = shard.exchange(Contribution(topic, 1.0, pickle.dumps(value, 5)))
    return [pickle.loads(each.value) for each in done.contributions]


def mean_over_shards(value: Mean) -> Mean:
    """The mean over all shards' steps, from each shard's mean over its own.

    The steps are those of the present minibatch, or else of the iteration. A gradient flows to this
    shard's `value` alone.
    """
    if isinstance(value, Tensor):
        return weighted_mean(value, 0)
    return weighted_mean(torch.tensor(value, dtype=torch.float64), 0).item()


def weighted_mean(value: Tensor, weight: float) -> Tensor:
    """As `mean_over_shards`, for a mean over `weight` steps. 0 stands for the shard's weight."""
    if not current_shard():
        return value
    mean: Tensor = torch.ops.flame_rl.mean_over_shards(value.detach(), float(weight))
    return mean + (value - value.detach()) if value.requires_grad else mean


def _mean_over_shards(value: Tensor, weight: float) -> Tensor:
    shard = current_shard()
    assert shard
    array = value.to(torch.promote_types(value.dtype, torch.float32)).contiguous().numpy(force=True)
    topic = f"a gradient or a mean of {array.size:,} values"
    weight = (weight or shard.weight) if shard.weight else 0
    mean = shard.exchange(Contribution(topic, weight, array.reshape(-1))).mean
    return torch.from_numpy(mean).view(value.shape).to(value, copy=True)


# As an operator, it can stand in the middle of a compiled step.
_library = torch.library.Library("flame_rl", "DEF")
_library.define("mean_over_shards(Tensor value, float weight) -> Tensor")
for _key in ("CPU", "CUDA"):
    _library.impl("mean_over_shards", _mean_over_shards, _key)
_library.impl("mean_over_shards", lambda value, _: value.new_empty(value.shape), "Meta")


def pooled_moments(values: Array) -> tuple[Any, Any, Any]:
    """The mean, the standard deviation and the largest magnitude of all shards' values."""
    own = values.size, values.mean(), (values - values.mean()).var(), abs(values).max()
    sizes, means, variances, magnitudes = zip(*gather("standardize", own), strict=True)
    shares = [size / sum(sizes) for size in sizes]
    mean = sum(share * each for share, each in zip(shares, means, strict=True))
    parts = zip(shares, means, variances, strict=True)
    variance = sum(share * (within + (each - mean) ** 2) for share, each, within in parts)
    return mean, np.sqrt(variance), max(magnitudes)


class BackwardAveraging:
    """Ends each `backward` by averaging its gradients over the shards, for torch's optimizers."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._reached: dict[int, Tensor] = {}
        for index, parameter in enumerate(parameters):
            if parameter.is_floating_point():
                is_trained, parameter.requires_grad = parameter.requires_grad, True  # It may thaw.
                parameter.register_post_accumulate_grad_hook(functools.partial(self._note, index))
                parameter.requires_grad = is_trained

    def _note(self, index: int, parameter: Tensor) -> None:
        if not self._reached:
            torch.autograd.Variable._execution_engine.queue_callback(self._average)
        self._reached[index] = parameter

    def _average(self) -> None:
        reached, self._reached = dict(sorted(self._reached.items())), {}
        gather(f"a backward pass to the parameters {[*reached]}", None)
        gradients: list[Any] = [parameter.grad for parameter in reached.values()]
        if any(gradient.is_sparse for gradient in gradients):
            raise ContractError(
                "shards cannot average the sparse gradients of backward. Use FlatAdam."
            )
        mean = mean_over_shards(torch.cat([gradient.flatten() for gradient in gradients]))
        parts = mean.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))
