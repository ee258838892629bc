"""The built-in multilayer perceptron, in NumPy.

Weights with one more first axis give each row of the batch a network of its own.
"""

from collections.abc import Callable

import numpy as np

from flame_rl.envs.trees import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
}


class Affine:
    def __init__(self, weight: Array, bias: Array) -> None:
        self._weight, self._bias = weight.swapaxes(-1, -2).copy(), bias

    def __call__(self, x: Array) -> Array:
        y: Array = (
            x.dot(self._weight) if self._bias.ndim == 1 else (x[:, None] @ self._weight)[:, 0]
        )
        y += self._bias
        return y


class NumpyMLP:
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
