"""Runs a torch network where a policy acts, behind the interface of the NumPy one."""

import torch

from flame_rl.envs.spaces import Space
from flame_rl.envs.trees import Array, Tree
from flame_rl.errors import InputError
from flame_rl.networks.bodies import build_body, to_tensors
from flame_rl.rollout.blueprint import Network
from flame_rl.seeding import isolated


class TorchBody:
    def __init__(self, network: Network, space: Space) -> None:
        with isolated(0):  # Its first weights are thrown away, and must not use up the caller's.
            self._module = build_body(network, space, gain=1.0).eval()

    def load(self, weights: dict[str, Array]) -> None:
        try:
            self._module.load_state_dict({key: torch.tensor(x) for key, x in weights.items()})
        except RuntimeError as error:
            raise InputError(
                f"The weights do not fit the network that was given. {error}"
            ) from None

    def __call__(self, inputs: Tree) -> Array:
        with torch.no_grad():
            return self._module(to_tensors(inputs)).float().numpy()  # type: ignore[no-any-return]
