"""What the collector on a device steps, whoever has written the envs."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flame_rl.envs.spec import EnvCall
from flame_rl.spaces import Array, Tree


class TensorTransition(NamedTuple):
    """One step of every env. Its tensors last until the next.

    Attributes:
        observations: Where an episode has ended, its final one.
        truncated: By the envs themselves. `TensorEnvs.limit` is left to the caller.
        failed: Where the step went wrong, and its values mean nothing.
        lacks_final: Where an episode has ended, and its final observation was not given.
        successes: 1 or 0 where the env has said whether an episode succeeded, and else -1.
    """

    observations: Tree
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor | None = None
    reward_terms: Mapping[str, Tensor] = {}
    failed: Tensor | None = None
    lacks_final: Tensor | None = None
    successes: Tensor | None = None


class BufferFull(Exception):
    """The simulator has dropped contacts. The rollout is to be made again, with these `sizes`."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes


class TensorEnvs(abc.ABC):
    """A batch of envs on a device.

    `reset` and `step` are called in turn, and may be captured as a CUDA graph. So they run the same
    operations each time, and leave any other work to `graphs.outside`.

    Attributes:
        resets_itself: Whether episodes start only where the envs start them, and no state is given.
        version: Changes whenever a captured graph would no longer do what the two calls do.
    """

    name: str
    resets_itself = False
    version = 0

    @property
    def limit(self) -> int:
        """The step at which episodes are to be truncated, or 0."""
        return 0

    @abc.abstractmethod
    def reset(self, mask: Tensor) -> Tree:
        """Returns every env's observation, of which only those in the mask are to be used."""

    @abc.abstractmethod
    def step(self, actions: Tree) -> TensorTransition: ...

    def start(self, seed: int, staggers: bool) -> bool:
        """For envs that reset themselves: begins anew. Says if their first episodes end early."""
        return False

    def follow(self, calls: list[EnvCall], params: dict[str, Any]) -> None:  # noqa: B027
        """Makes those of the calls that it has not had, and then sets the parameters."""

    def check(self) -> list[str]:
        """After each rollout. Raises for a fault, and gives any warnings."""
        return []

    def take_info_totals(self) -> dict[str, Array]:
        """As `InfoTotals.totals`, since this was last asked."""
        return {}

    def abandon_step(self) -> None:  # noqa: B027
        """After a capture that failed midway, and so ran nothing."""

    def state_dict(self) -> dict[str, Any]:
        """Copies, on the device."""
        return {}

    def load_state_dict(self, state: dict[str, Any], calls: list[EnvCall]) -> bool:
        """Into envs that have not been stepped. False if their episodes must start afresh."""
        return False

    def close(self) -> None:  # noqa: B027
        """Frees whatever garbage collection would not."""


def dtype_of(space: Any, widest: torch.dtype = torch.float32) -> torch.dtype:
    """What its space says, but floats are float32 unless `widest` allows a space's float64."""
    own: torch.dtype = getattr(torch, space.dtype.name)
    return torch.float32 if own.is_floating_point and own != widest else own


def zeros_in(space: Any, rows: int, device: torch.device) -> Tensor:
    """For one leaf of a space."""
    return torch.zeros(rows, *space.shape, dtype=dtype_of(space), device=device)
