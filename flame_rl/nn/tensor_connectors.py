"""The connectors' forms in torch, for export, and for acting and learning on a device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flame_rl.connectors.base import Connector
from flame_rl.connectors.observations import Moments
from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.spaces import Array, Tree, leaves, tree_map

PREVIOUS_REWARD = "previous_reward"
Constants = list[tuple[Array, Tensor]]
"""Each constant that a pipeline asks for, in order, with the values that its tensor has."""


class TensorStep:
    """One step of a policy on tensors. Each connector's `_on_tensors` reads it, and may add to it.

    Args:
        inputs: The inputs besides the observation, by name. Any that is missing is added.
        state: What the policy remembers, or None for zeros.
        dtype: Of the state, and of observations until they are normalized.
        constants: Those of earlier steps. They are changed in place, as a CUDA graph needs.
    """

    def __init__(
        self,
        observations: Tree,
        inputs: dict[str, Tensor],
        state: Tensor | None,
        dtype: torch.dtype,
        constants: Constants,
    ) -> None:
        self.dtype = dtype
        self.observations, self.inputs = observations, inputs
        self.masks: Tensor | None = None
        self._state, self._read = state, 0
        self._like: Tensor = leaves(observations)[0]
        self._constants, self._constants_used = constants, 0
        self._left: list[Callable[[], Tensor]] = []
        self.actions: Tree = None

    def observe(self, connectors: Sequence[Any]) -> Tree:
        """Runs them, and gives a network's inputs."""
        for connector in connectors:
            self.observations = connector._on_tensors(self)
        return tree_map(lambda x: x.float() if x.is_floating_point() else x, self.observations)

    def next_state(self) -> Tensor | None:
        """Once `actions` are the env's. None if nothing is remembered."""
        return self.join([part().to(self.dtype) for part in self._left]) if self._left else None

    def input(self, name: str, example: Array) -> Tensor:
        if name not in self.inputs:
            self.inputs[name] = self.constant(np.stack([example] * self._like.shape[0]))
        return self.inputs[name]

    def constant(self, values: Array, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or (torch.float32 if values.dtype.kind == "f" else None)
        number, self._constants_used = self._constants_used, self._constants_used + 1
        if number == len(self._constants):
            tensor = torch.tensor(values, dtype=dtype, device=self._like.device)
            self._constants.append((values, tensor))
        known, tensor = self._constants[number]
        if known is not values and not np.array_equal(known, values):
            self._constants[number] = values, tensor.copy_(torch.tensor(values))
        return tensor

    def precise(self, values: Array) -> Tensor:
        return self.constant(values, self.dtype)

    def rows(self, leaf: Tensor) -> Tensor:
        return leaf.flatten(1) if leaf.ndim > 1 else leaf[:, None]

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

    def carry(self, size: int, next_value: Callable[[], Tensor]) -> Tensor:
        """The part [n, size] that `next_value` gave at the step before. With no state, zeros."""
        self._left.append(next_value)
        self._read += size
        if self._state is None:
            return self._like.new_zeros(self._like.shape[0], size, dtype=self.dtype)
        return self._state[:, self._read - size : self._read]

    def has_begun(self) -> Tensor:
        """[n, 1]: false at an episode's first step."""
        return self.carry(1, lambda: self._like.new_ones(self._like.shape[0], 1)) > 0


def has_tensor_form(connector: Connector) -> bool:
    """A subclass of a built-in one may do other work."""
    return "_on_tensors" in vars(type(connector))


class TensorPreprocessor:
    """A Preprocessor's observation connectors, for rows of tensors. It follows that one's state.

    What they remember of earlier steps is stored with each row, so they look back at no other.

    Attributes:
        column: The extra that holds it.
        history_size: Its width, which may be 0.
    """

    lookback = 0

    def __init__(self, preprocessor: Preprocessor, column: str, example: Tree) -> None:
        self.host, self.column, self._constants = preprocessor, column, Constants()
        self.pipelines, self.has_masks = preprocessor.pipelines, preprocessor.has_masks
        step = self.begin(example, None, leaves(example)[0].new_zeros(1, dtype=torch.float32))
        step.observe(self.pipelines.env_to_policy)
        self.history_size = step._read

    def begin(self, observations: Tree, state: Tensor | None, rewards: Any) -> TensorStep:
        """`rewards` are those of the step before."""
        inputs = {PREVIOUS_REWARD: rewards}
        return TensorStep(observations, inputs, state, torch.float32, self._constants)

    def inputs(self, source: Any) -> Tree:
        return self._begin_at(source).observe(self.pipelines.env_to_policy)

    def masks(self, source: Any) -> Tensor | None:
        if not self.has_masks:
            return None
        step = self._begin_at(source)
        step.observe(self.pipelines.env_to_policy)
        return step.masks

    def moments(self, source: Any) -> dict[int, list[Moments]]:
        """As the Preprocessor's, which can `absorb` them."""
        found = {}
        for index, normalizer in self.host.normalizers.items():
            seen = self._begin_at(source).observe(self.pipelines.env_to_policy[:index])
            found[index] = [*map(_moments_of, normalizer._scaled_columns(seen))]
        return found

    def _begin_at(self, source: Any) -> TensorStep:
        past = map(source.extra, (self.column, PREVIOUS_REWARD))
        state, rewards = past if self.history_size else (None, None)
        return self.begin(source.read("observations", 0), state, rewards)


def _moments_of(values: Tensor) -> Moments:
    wide = values.to(torch.float64, copy=True)
    mean = wide.mean(dim=0)
    variance = wide.sub_(mean).square_().mean(dim=0)
    return len(values), mean.numpy(force=True), variance.numpy(force=True)
