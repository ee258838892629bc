"""One iteration's steps where they have been collected, on a device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flame_rl.algorithms.experience import Experience
from flame_rl.data.batch import Batch
from flame_rl.data.rollout import TableReader
from flame_rl.data.tensor_batch import TensorBatch
from flame_rl.spaces import Tree


class TensorExperience(Experience):
    """`values` and `returns` give tensors, so that no figure for each step goes to the host."""

    _steps: TensorBatch

    @functools.cached_property
    def final_critic_inputs(self) -> Tree:
        return self._for_critic.inputs(TableReader(self._steps, self._steps.final_index))

    def returns(self, gamma: float) -> Any:
        future_steps = 1 / (1 - gamma) if gamma < 1 else 0
        values = torch.zeros(len(self), device=self._device)
        return self.advantages(values, self.mean_rewards() * future_steps, gamma, 1.0).double()

    def advantages(self, values: Any, final_values: Any, gamma: float, lam: float) -> Any:
        """A scan that doubles its reach in each round, so it launches few kernels."""
        now, finals = (
            torch.as_tensor(x, device=self._device).detach() for x in (values, final_values)
        )
        if now.shape != (len(self),) or finals.shape != (len(self._steps),):
            raise ValueError(
                f"Shapes {tuple(now.shape)} and {tuple(finals.shape)} do not fit {len(self)} steps "
                f"of {len(self._steps)} pieces."
            )
        rewards, lasts, goes_on = self._for_advantages
        next_values = now.float().roll(-1).index_copy_(0, lasts, finals.float().where(goes_on, 0))
        errors = rewards + gamma * next_values - now.float()
        decays, reach = torch.full_like(errors, gamma * lam).index_fill_(0, lasts, 0), 1
        while reach < self._steps.lengths.max():
            errors = errors.addcmul(decays, functional.pad(errors[reach:], (0, reach)))
            decays, reach = decays * functional.pad(decays[reach:], (0, reach)), 2 * reach
        return errors if isinstance(values, Tensor) else errors.double().numpy(force=True)

    @functools.cached_property
    def _for_advantages(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each step's reward, and each piece's last step and whether it has a future."""
        steps = self._steps
        lasts = steps.final_index - torch.arange(1, len(steps) + 1, device=self._device)
        return steps.table["rewards"][steps.step_index], lasts, self.tensor(~steps.terminated)

    @functools.cached_property
    def _batch(self) -> Batch:
        return self._steps.with_host_rewards()

    def _as_values(self, outputs: Tensor) -> Any:
        return outputs.float()

    def _gather(self, read: Callable[[TableReader], Tree], column: str) -> Tree:
        return read(TableReader(self._steps, self._steps.step_index))
