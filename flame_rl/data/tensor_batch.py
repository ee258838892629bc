"""A Batch whose table is on a device. All that says which rows are whose is on the host."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flame_rl.data.batch import Batch
from flame_rl.spaces import Array, Space, Tree, as_tree, trees

_KEPT_EXTRAS = ("sample", "log_prob", "memory")


@dataclasses.dataclass(eq=False, repr=False)
class TensorBatch(Batch):
    """Its pieces have no lookback, and their episodes are views of a copy on the host.

    Attributes:
        spaces: Of the observations and of the actions, whose dtypes that copy has.
    """

    spaces: tuple[Space, Space] = dataclasses.field(kw_only=True)

    @functools.cached_property
    def final_index(self) -> Tensor:
        """`final_rows`, on the device."""
        return torch.tensor(self.final_rows, device=self.table["rewards"].device)

    @functools.cached_property
    def step_index(self) -> Tensor:
        """`step_rows`, on the device."""
        is_step = torch.ones_like(self.table["rewards"], dtype=torch.bool)
        return is_step.index_fill_(0, self.final_index, False).nonzero()[:, 0]

    def returns(self) -> Array:
        lengths = torch.tensor(self.lengths + 1, device=self.final_index.device)
        sums = torch.segment_reduce(self.table["rewards"].double(), "sum", lengths=lengths)
        return sums.numpy(force=True)

    def with_host_rewards(self) -> Batch:
        rewards = self.table["rewards"].double().numpy(force=True)
        return Batch(self.table | {"rewards": rewards}, **self._pieces())

    def to_batch(self) -> Batch:
        return self._on_host

    @classmethod
    def join(cls, batches: Sequence[Any]) -> "TensorBatch":
        if len(batches) == 1:
            return batches[0]  # type: ignore[no-any-return]
        table = trees.tree_map(lambda *parts: torch.cat(parts), *(x.table for x in batches))
        pieces = trees.concatenate([batch._pieces() for batch in batches])
        return cls(table, **pieces, spaces=batches[0].spaces)

    def __getitem__(self, index: Any) -> Any:
        return self._on_host[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return self._on_host.__reduce__()

    @functools.cached_property
    def _on_host(self) -> Batch:
        """It cannot be written to, since no learner would see that."""

        def copy(tensor: Tensor, dtype: Any = np.float32) -> Array:
            array = tensor.numpy(force=True).astype(dtype)
            array.flags.writeable = False
            return array

        def in_space(name: str, space: Space) -> Tree:
            pairs = as_tree(space), self.table[name]
            return trees.tree_map(lambda leaf, tensor: copy(tensor, leaf.dtype), *pairs)

        table = {
            "observations": in_space("observations", self.spaces[0]),
            "actions": in_space("actions", self.spaces[1]),
            "rewards": copy(self.table["rewards"], np.float64),
            "extras": {k: copy(x) for k, x in self.table["extras"].items() if k in _KEPT_EXTRAS},
            "infos": {},
        }
        return Batch(table, **self._pieces())
