"""A Brax env on a device. Arrays pass between JAX and torch by DLPack, and stay where they are."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from flame_rl.envs.engines.brax import compile_env, jax
from flame_rl.envs.spec import EnvCall, EnvSpec
from flame_rl.envs.tensors.base import TensorEnvs, TensorTransition
from flame_rl.envs.tensors.graphs import outside
from flame_rl.errors import InputError
from flame_rl.spaces import Tree, trees


class BraxEnvs(TensorEnvs):
    """Its state stays in JAX. What torch reads of it is copied to buffers, on the same device."""

    def __init__(self, spec: EnvSpec, size: int, device: torch.device) -> None:
        self.name, (self._compiled, self._limit) = spec.name, compile_env(spec)
        try:
            self._place = jax.devices("cpu" if device.type == "cpu" else "gpu")[device.index or 0]
        except RuntimeError:
            raise InputError(
                f'JAX cannot use {device}. Run: pip install "jax[cuda13]". Or set device="cpu".'
            ) from None

        def zeros(leaf: Any) -> Any:
            return jax.numpy.zeros((size, *leaf.shape), leaf.dtype, device=self._place)

        self._state = jax.tree.map(zeros, self._compiled.shapes)
        self._seeds = torch.zeros(size, dtype=torch.int32, device=device)
        self._mask = torch.zeros(size, dtype=torch.bool, device=device)
        self._everywhere = jax.numpy.ones(size, bool, device=self._place)
        self._actions = torch.zeros(size, self._compiled.action_size, device=device)
        self._seen = trees.tree_map(lambda x: from_dlpack(x).clone(), self._results())

    @property
    def limit(self) -> int:
        return self._limit

    def reset(self, mask: Tensor) -> Tree:
        self._mask.copy_(mask)
        self._seeds.random_(2**31 - 1)
        outside(lambda: self._apply(self._compiled.reset, self._seeds, _to_jax(self._mask)))
        return self._seen[0]

    def step(self, actions: Tensor) -> TensorTransition:
        self._actions.copy_(actions)
        outside(lambda: self._apply(self._compiled.step, self._actions, self._everywhere))
        observations, rewards, dones = self._seen
        return TensorTransition(observations, rewards, dones > 0)

    def state_dict(self) -> dict[str, Any]:
        return {"leaves": tuple(from_dlpack(x).clone() for x in jax.tree.leaves(self._state))}

    def load_state_dict(self, state: dict[str, Any], calls: list[EnvCall]) -> bool:
        leaves = [_to_jax(torch.as_tensor(x).to(self._mask.device)) for x in state["leaves"]]
        self._state = jax.tree.unflatten(jax.tree.structure(self._state), leaves)
        return True

    def _apply(self, function: Any, argument: Tensor, chosen: Any) -> None:
        self._state = function(self._state, _to_jax(argument), chosen)
        trees.tree_map(lambda x, new: x.copy_(from_dlpack(new)), self._seen, self._results())

    def _results(self) -> Tree:
        return self._state.obs, self._state.reward, self._state.done


def _to_jax(tensor: Tensor) -> Any:
    """A copy, since JAX takes its arrays never to change."""
    return jax.dlpack.from_dlpack(tensor.clone())
