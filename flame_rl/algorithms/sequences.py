"""Runs a policy's memory along an iteration's steps, cut into sequences."""

import numpy as np
import torch
from torch import Tensor

from flame_rl.algorithms.experience import Experience
from flame_rl.connectors.steps import Rows
from flame_rl.envs import trees
from flame_rl.episodes.batch import ranges
from flame_rl.networks.memory import Memory

_ROWS_AT_ONCE = 4096


class Sequences:
    """Each starts from the state that the policy had there when it acted. Padding comes last, so
    it cannot reach a real step."""

    def __init__(self, experience: Experience, memory: Memory, length: int) -> None:
        batch, self._memory, tensor = experience._batch, memory, experience._tensor
        length = min(length, int(batch.lengths.max()))
        # A long piece's first sequence is cut short at random, so that the cuts fall anywhere.
        shifts = np.random.randint(length, size=len(batch)) * (batch.lengths > length)
        counts = -(-(batch.lengths + shifts) // length)
        pieces = np.repeat(np.arange(len(batch)), counts)
        finals = batch.final_rows[pieces]
        starts = finals - batch.lengths[pieces]
        ends = starts - shifts[pieces] + ranges(np.ones_like(counts), counts) * length
        firsts, ends = np.maximum(ends - length, starts), np.minimum(ends, finals)
        window = firsts + np.arange(length + 1)[:, None]
        rows = np.minimum(window, ends)
        inputs = experience._task._for_actor.inputs(Rows(batch, rows.reshape(-1)))
        self._inputs = trees.tree_map(lambda x: tensor(x).unflatten(0, rows.shape), inputs)
        self._states = tensor(batch.table["extras"]["memory"][firsts])
        self._real = tensor(window[:-1] < ends)
        self._steps = tensor(np.searchsorted(batch.step_rows, rows[:-1]))
        lasts = np.cumsum(counts) - 1
        self._finals = tensor((finals - firsts)[lasts]), tensor(lasts)

    def __len__(self) -> int:
        return len(self._states)

    def features(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Which steps the chosen sequences hold, and the features of each."""
        real = self._real[:, chosen]
        return self._steps[:, chosen][real], self._unroll(chosen, len(real))[real]

    @torch.no_grad()
    def all_features(self) -> tuple[Tensor, Tensor]:
        """Of every step, in order, and of each piece's final observation."""
        rows = len(self._real) + 1
        chunks = torch.arange(len(self)).split(max(1, _ROWS_AT_ONCE // rows))
        features = torch.cat([self._unroll(chunk, rows) for chunk in chunks], dim=1)
        return features[:-1].transpose(0, 1)[self._real.T], features[self._finals]

    def _unroll(self, chosen: Tensor, steps: int) -> Tensor:
        inputs = trees.tree_map(lambda x: x[:steps, chosen].flatten(0, 1), self._inputs)
        return self._memory(inputs, self._states[chosen])[0].unflatten(0, (steps, -1))  # type: ignore[no-any-return]
