"""The built-in multilayer perceptron, in NumPy."""

from collections.abc import Callable

import numpy as np

from flame_rl.envs.trees import Array

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
}


class NumpyMLP:
    def __init__(self, activation: str) -> None:
        self._activate = _ACTIVATIONS[activation]
        self._layers: list[tuple[Array, Array]] = []

    def load(self, weights: dict[str, Array]) -> None:
        """Takes the state dict of the torch module."""
        self._layers = [
            (weights[f"layers.{i}.weight"].T.copy(), weights[f"layers.{i}.bias"])
            for i in range(len(weights) // 2)
        ]

    def __call__(self, x: Array) -> Array:
        x = x.astype(np.float32, copy=False)
        for index, (weight, bias) in enumerate(self._layers):
            x = (self._activate(x) if index else x).dot(weight)
            x += bias
        return x
