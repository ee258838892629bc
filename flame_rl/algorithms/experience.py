"""One iteration's steps, as the tensors that a learner needs."""

import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from flame_rl.algorithms import returns
from flame_rl.algorithms.task import Task
from flame_rl.connectors.steps import Rows
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.batch import Batch
from flame_rl.episodes.episode import Episode
from flame_rl.networks.bodies import to_tensors


class Experience:
    """Tensors have a row for each step, episode after episode. Each is made when first read."""

    def __init__(self, batch: Batch, task: Task) -> None:
        self._batch, self._task = batch, task
        self._steps = Rows(batch, batch.step_rows)

    def __len__(self) -> int:
        return self._batch.steps

    @property
    def episodes(self) -> Sequence[Episode]:
        """The episodes, or pieces of them, that the rows come from."""
        return self._batch

    @functools.cached_property
    def inputs(self) -> Tree:
        """The observations, as the actor saw them when it acted."""
        return self._tensors(self._task._for_actor.inputs(self._steps))

    @functools.cached_property
    def critic_inputs(self) -> Tree:
        if self._task._for_critic is self._task._for_actor:
            return self.inputs
        return self._tensors(self._task._for_critic.inputs(self._steps))

    @functools.cached_property
    def final_critic_inputs(self) -> Tree:
        """A row for each of `episodes`: its final observation."""
        finals = Rows(self._batch, self._batch.final_rows)
        return self._tensors(self._task._for_critic.inputs(finals))

    @functools.cached_property
    def masks(self) -> Tensor | None:
        masks = self._task._for_actor.masks(self._steps)
        return None if masks is None else self._tensor(masks)

    @functools.cached_property
    def samples(self) -> Tensor:
        """The actions as they were drawn, before any rescaling or clipping."""
        return self._tensor(self._batch.table["extras"]["sample"][self._batch.step_rows])

    @functools.cached_property
    def log_probs(self) -> Tensor:
        """Of the samples, under the policy that drew them."""
        return self._tensor(self._batch.table["extras"]["log_prob"][self._batch.step_rows])

    def advantages(self, values: Tensor, final_values: Tensor, gamma: float, lam: float) -> Tensor:
        """Generalized advantage estimates. Add `values` to them for a critic's targets.

        A terminated episode has no future. A truncated or cut one goes on at its final value.
        """
        arrays = (tensor.detach().cpu().numpy() for tensor in (values, final_values))
        return self._tensor(self._advantages(next(arrays), next(arrays), gamma, lam))

    def _advantages(self, values: Array, final_values: Array, gamma: float, lam: float) -> Array:
        batch = self._batch
        rewards = batch.table["rewards"][batch.step_rows]
        return returns.advantages(
            rewards, values, final_values, batch.lengths, batch.terminated, gamma, lam
        )

    def _tensor(self, array: Array) -> Tensor:
        return to_tensors(np.asarray(array), self._task.device)  # type: ignore[no-any-return]

    def _tensors(self, tree: Tree) -> Tree:
        return to_tensors(tree, self._task.device)
