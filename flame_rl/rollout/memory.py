"""One step of a recurrent policy's memory, in NumPy. It follows torch's GRU and LSTM."""

from typing import Any

import numpy as np

from flame_rl.envs.trees import Array, Tree
from flame_rl.rollout.blueprint import Network
from flame_rl.rollout.heads import Weights, under
from flame_rl.rollout.mlp import ACTIVATIONS, Affine


class NumpyMemory:
    def __init__(self, network: Network, encoder: Any) -> None:
        self._encoder, self._size = encoder, network.memory_size
        self._activate = ACTIVATIONS[network.activation]
        self._advance = self._lstm if network.memory == "lstm" else self._gru

    def load(self, weights: Weights) -> None:
        self._encoder.load(under(weights, "encoder."))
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
