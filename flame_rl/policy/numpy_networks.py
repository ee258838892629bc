"""The built-in MLP, GRU and LSTM in NumPy, so that acting needs no torch.

Weights with one more leading axis give each row of the batch a network of its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from flame_rl.policy.distributions import LOG_STD_RANGE, Weights, with_prefix
from flame_rl.policy.spec import NetworkSpec
from flame_rl.spaces import Array, Tree

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
    "elu": lambda x: np.maximum(x, np.exp(np.minimum(x, 0)) - 1, out=x),
}
BATCH_NORM_EPS, RMS_NORM_EPS = 1e-5, 1e-6


class Affine:
    """A linear layer."""

    def __init__(self, weight: Array, bias: Array) -> None:
        self._weight, self._bias = weight.swapaxes(-1, -2).copy(), bias

    def __call__(self, x: Array) -> Array:
        y: Array = (
            x.dot(self._weight) if self._bias.ndim == 1 else (x[:, None] @ self._weight)[:, 0]
        )
        y += self._bias
        return y


class NumpyMLP:
    """The forward pass of the torch MLP."""

    def __init__(self, activation: str) -> None:
        self._activate = ACTIVATIONS[activation]
        self._layers: list[Affine] = []

    def load(self, weights: dict[str, Array]) -> None:
        """Takes the state dict of the torch module."""
        self._layers = [
            Affine(weights[f"layers.{i}.weight"], weights[f"layers.{i}.bias"])
            for i in range(len(weights) // 2)
        ]

    def __call__(self, x: Array) -> Array:
        x = x.astype(np.float32, copy=False)
        for index, layer in enumerate(self._layers):
            x = layer(self._activate(x) if index else x)
        return x


class NumpyResidualNetwork:
    """The forward pass of an actor's ResidualNetwork, with its statistics folded into layers."""

    def load(self, weights: Weights) -> None:
        layers = with_prefix(weights, "weights.")
        first, *inner, last = (layers[str(index)] for index in range(len(layers)))
        (scale, shift), *norms = (_folded(weights, index) for index in range(len(inner) + 1))
        self._first, self._inner = Affine(first * scale, first @ shift), []
        for weight, (scale, shift) in zip(inner, norms, strict=True):
            self._inner.append(Affine(weight * scale[:, None], shift))
        self._last = Affine(last * weights["scale"], weights["bias"])

    def __call__(self, x: Array) -> Array:
        x, relu = self._first(x.astype(np.float32, copy=False)), ACTIVATIONS["relu"]
        for widen, narrow in zip(self._inner[::2], self._inner[1::2], strict=True):
            x += relu(narrow(relu(widen(x))))
        outputs = self._last(x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + RMS_NORM_EPS))
        (means, raw), (low, high) = np.hsplit(outputs, 2), LOG_STD_RANGE
        return np.hstack([means, low + (high - low) * _sigmoid(2 * raw)])


def _folded(weights: Weights, index: int) -> tuple[Array, Array]:
    """A batch normalization as a scale and a shift."""
    norm = with_prefix(weights, f"norms.{index}.")
    scale = norm["weight"] / np.sqrt(norm["variance"] + np.float32(BATCH_NORM_EPS))
    return scale, norm["bias"] - scale * norm["mean"]


class NumpyMemory:
    """One step of the torch Memory: an encoder, and then a GRU or an LSTM cell."""

    def __init__(self, network: NetworkSpec, encoder: Any) -> None:
        self._encoder, self._size = encoder, network.memory_size
        self._activate = ACTIVATIONS[network.activation]
        self._advance = self._lstm if network.memory == "lstm" else self._gru

    def load(self, weights: Weights) -> None:
        self._encoder.load(with_prefix(weights, "encoder."))
        self._from_input, self._from_state = (
            Affine(weights[f"cell.weight_{side}_l0"], weights[f"cell.bias_{side}_l0"])
            for side in ("ih", "hh")
        )

    def __call__(self, inputs: Tree, state: Array) -> tuple[Array, Array]:
        """The features [n, 2 * size] that the rest of the network sees, and the next state."""
        encoded = self._activate(self._encoder(inputs))
        state = self._advance(self._from_input(encoded), state)
        return np.hstack([encoded, state[:, : self._size]]), state

    def _gru(self, given: Array, state: Array) -> Array:
        size, recalled = self._size, self._from_state(state)
        gates = _sigmoid(given[:, : 2 * size] + recalled[:, : 2 * size])
        new = np.tanh(given[:, 2 * size :] + gates[:, :size] * recalled[:, 2 * size :])
        return new + gates[:, size:] * (state - new)  # type: ignore[no-any-return]

    def _lstm(self, given: Array, state: Array) -> Array:
        size = self._size
        given += self._from_state(state[:, :size])
        gates, new = _sigmoid(given), np.tanh(given[:, 2 * size : 3 * size])
        cell = gates[:, size : 2 * size] * state[:, size:] + gates[:, :size] * new
        return np.hstack([gates[:, 3 * size :] * np.tanh(cell), cell])


def _sigmoid(x: Array) -> Array:
    return 0.5 * np.tanh(0.5 * x) + 0.5
