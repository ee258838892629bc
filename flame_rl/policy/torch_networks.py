"""The networks that both act and learn in torch: the MLP, the CNN and a user's own.

This is imported only by a learner, or for a policy that cannot act in NumPy.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from flame_rl.errors import InputError
from flame_rl.policy.own_network import OwnNetwork
from flame_rl.policy.residual_network import ResidualNetwork
from flame_rl.policy.spec import NetworkSpec
from flame_rl.seeding import isolated
from flame_rl.spaces import (
    Array,
    Space,
    Tree,
    as_tree,
    leaves,
    tree_map,
)
from flame_rl.spaces.images import (
    NATURE_CONVOLUTIONS,
    convolutions,
    is_image,
    pixel_scale,
    reading_of,
)
from flame_sdk.internal import usable_memory

TORCH_ACTIVATIONS: dict[str, Any] = {"tanh": torch.tanh, "relu": torch.relu, "elu": functional.elu}
_IN_PLACE: dict[str, Any] = {"tanh": torch.tanh_, "relu": torch.relu_, "elu": functional.elu_}
_LEAST_STD, _MOST_STDS, _IMAGES_SAMPLED = 0.01, 5.0, 256
"""Of standardized pixels. The first is a share of their range."""


class MLP(nn.Module):
    """Orthogonally initialized, with the last layer scaled by `gain`."""

    def __init__(self, sizes: Sequence[int], activation: str, gain: float) -> None:
        super().__init__()
        check_memory(sizes)
        layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
        for layer in layers:
            _initialize(layer, gain if layer is layers[-1] else math.sqrt(2))
        self.layers = nn.ModuleList(layers)
        self._layers = layers  # A plain list is quicker to go through.
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        x, activate = x.float(), _IN_PLACE[self._activation]
        for layer in self._layers[:-1]:
            x = activate(functional.linear(x, layer.weight, layer.bias))
        with in_float32(x):
            return functional.linear(x.float(), self._layers[-1].weight, self._layers[-1].bias)


def in_float32(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """For a last layer, whose outputs bfloat16 would round to two or three digits."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return torch.autocast(like.device.type, enabled=False)
    return contextlib.nullcontext()


class ImageEncoder(nn.Module):
    """Convolutions and a linear layer, for an image or a board.

    With `standardizes`, each pixel is scaled by its own running mean and standard deviation, which
    takes out a still background. Otherwise all are scaled by the space's bounds.

    `features` is as `NetworkSpec.image_features`.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, image: spaces.Box, standardizes: bool = False, features: int = 0) -> None:
        super().__init__()
        reading = reading_of(image)
        self._channels_last, self._standardizes = reading.channels_last, standardizes
        # Convolutions are quicker with channels innermost, but that changes their last bits.
        self._layout = torch.preserve_format if reading.is_by_shape else torch.channels_last
        self._low, self._range = pixel_scale(image)
        channels, *sides = self._as_channels(torch.empty(1, *image.shape, device="meta")).shape[1:]
        if standardizes:
            self.register_buffer("mean", torch.full((*sides, channels), self._low))
            self.register_buffer("variance", torch.full((*sides, channels), self._range**2))
            self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.layers, plan = nn.Sequential(), convolutions(reading, sides)
        if features:
            if tuple(plan[:3]) != NATURE_CONVOLUTIONS:
                raise InputError(
                    "image_features is for images of at least 36 by 36, and not for a board or "
                    f"one of shape {image.shape}. Leave it out."
                )
            plan = plan[:3]
        for layer in plan:
            self.layers.extend([_initialize(nn.Conv2d(channels, *layer)), nn.ReLU(inplace=True)])
            channels, sides = layer.channels, layer.sides_after(sides)
        self.size = features or (512 if len(plan) > 2 else 128)
        check_memory(sizes := [channels * math.prod(sides), self.size])
        self.layers.extend([nn.Flatten(), _initialize(nn.Linear(sizes[0], self.size)), nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        x = self._as_channels(images).to(torch.float32, copy=True, memory_format=self._layout)
        if not self._standardizes:
            return self.layers(x.sub_(self._low).div_(self._range))  # type: ignore[no-any-return]
        factors = (self.variance + (self._range * _LEAST_STD) ** 2).rsqrt()
        x.sub_(self.mean.movedim(-1, 0)).mul_(factors.movedim(-1, 0))
        return self.layers(x.clamp_(-_MOST_STDS, _MOST_STDS))  # type: ignore[no-any-return]

    def update_statistics(self, images: Tensor) -> None:
        """From a sample of an iteration's images, evenly spread."""
        x = self._as_channels(images[:: -(-len(images) // _IMAGES_SAMPLED)]).float().movedim(1, -1)
        share, mean = len(x) / int(self.count.add_(len(x))), x.mean(dim=0)
        variance = (x - mean).square_().mean(dim=0) + (1 - share) * (mean - self.mean).square()
        self.variance.lerp_(variance, share)
        self.mean.lerp_(mean, share)

    def _as_channels(self, images: Tensor) -> Tensor:
        """[n, channels, height, width], with any stacked frames among the channels."""
        images = images.movedim(-1, -3) if self._channels_last else images
        return images.reshape(images.shape[0], -1, *images.shape[-2:])


class Encoders(nn.ModuleList):
    """An encoder for each image. It gives their features, joined with the other values."""

    def __init__(self, space: Space, standardizes: bool, features: int) -> None:
        parts = leaves(as_tree(space))
        super().__init__(
            ImageEncoder(x, standardizes, features) if is_image(x) else nn.Identity() for x in parts
        )
        pairs = zip(self, parts, strict=True)
        self.size = sum(getattr(e, "size", math.prod(x.shape)) for e, x in pairs)

    def forward(self, inputs: Tree) -> Tensor:
        pairs = zip(self, leaves(inputs), strict=True)
        return torch.cat([e(x).reshape(x.shape[0], -1).float() for e, x in pairs], dim=1)

    def update_statistics(self, inputs: Tree) -> None:
        for encoder, images in zip(self, leaves(inputs), strict=True):
            if isinstance(encoder, ImageEncoder):
                encoder.update_statistics(images)


class CNN(nn.Module):
    """Encoders, and then an MLP."""

    def __init__(self, space: Space, network: NetworkSpec, gain: float) -> None:
        super().__init__()
        self.encoders = Encoders(space, network.standardizes_pixels, network.image_features)
        sizes = [self.encoders.size, *network.hidden, network.outputs]
        self.mlp = MLP(sizes, network.activation, gain)

    def forward(self, inputs: Tree) -> Tensor:
        return self.mlp(self.encoders(inputs))  # type: ignore[no-any-return]


def build_body(
    network: NetworkSpec, space: Space, gain: float, copies: dict[int, Any] | None = None
) -> nn.Module:
    """`gain` scales a built-in network's last layer. `copies` is as for an OwnNetwork."""
    if network.kind == "mlp":
        assert space.shape
        return MLP([space.shape[0], *network.hidden, network.outputs], network.activation, gain)
    if network.kind == "residual":
        assert space.shape
        return ResidualNetwork(space.shape[0], network.hidden, network.outputs, gives_log_stds=True)
    if network.builder is None:
        return CNN(space, network, gain)
    return OwnNetwork(network.builder, space, network.outputs, {} if copies is None else copies)


def check_memory(sizes: Sequence[int]) -> None:
    """Refuses layers that the kernel would kill the process for. Adam keeps four copies."""
    count = sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))
    if count > 10**7 and (needed := 16 * count) > (room := usable_memory()):
        raise InputError(
            f"Layers of {', '.join(map(str, sizes))} units need {needed / 1e9:,.0f} GB to train, "
            f"and this machine has {room / 1e9:,.0f} GB. Lower hidden, or the observation's size."
        )


def load_weights(module: nn.Module, weights: dict[str, Array]) -> None:
    try:
        module.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    except RuntimeError as error:
        raise InputError(f"The stored weights do not fit this network. {error}") from None


def to_array(tensor: Tensor) -> Array:
    """A view where it can be. NumPy has no bfloat16, which float32 holds exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def to_tensors(tree: Tree, device: Any = None) -> Tree:
    """Copies, with floats as float32. Torch's own alignment keeps its results the same."""

    def convert(leaf: Array | Tensor) -> Tensor:
        if isinstance(leaf, Tensor):
            return leaf.to(device, torch.float32 if leaf.is_floating_point() else None, copy=True)
        dtype = torch.float32 if leaf.dtype.kind == "f" else None
        return torch.tensor(np.ascontiguousarray(leaf), dtype=dtype, device=device)

    return tree_map(convert, tree)


def _initialize(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class TorchNetwork:
    """A torch module where a policy acts, behind the interface of NumpyMLP."""

    def __init__(self, network: NetworkSpec, space: Space, device: str) -> None:
        self._device = None if device == "cpu" else find_device(device, "act_device")
        with isolated(0):  # Its first weights are thrown away, and must not use up the caller's.
            self._module = build_body(network, space, gain=1.0).eval().to(self._device)

    def load(self, weights: dict[str, Array]) -> None:
        load_weights(self._module, weights)

    def __call__(self, inputs: Tree) -> Array:
        with (
            torch.no_grad(),
            repeatable_convolutions() if self._device else contextlib.nullcontext(),
        ):
            return self._module(to_tensors(inputs, self._device)).float().numpy(force=True)  # type: ignore[no-any-return]


def find_device(device: Any, name: str = "device") -> torch.device:
    try:
        probe = torch.zeros(1, device=torch.device(device))
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        if str(device).startswith("cuda") and not torch.cuda.is_available():
            reason = "torch finds no GPU"
        raise InputError(f'Cannot use {name} {device!r}: {reason:.200}. Try "cpu".') from None
    return probe.device  # With the index of its GPU.


@contextlib.contextmanager
def repeatable_convolutions() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
