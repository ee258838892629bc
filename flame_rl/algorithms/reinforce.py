"""REINFORCE (Williams, 1992): one gradient step on each batch of whole episodes.

A terminated episode's return ends with its last reward. A truncated or cut one goes on at the
baseline's value of its final observation; with no baseline, at what its own mean reward would earn
for ever, so that an episode is never made to look worse for having reached its time limit.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flame_rl.algorithms import values
from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.returns import ReturnScale, standardize
from flame_rl.algorithms.settings import Settings as SharedSettings
from flame_rl.algorithms.settings import setting
from flame_rl.algorithms.task import Task
from flame_rl.envs import trees
from flame_rl.envs.spaces import Space
from flame_rl.envs.trees import Array
from flame_rl.networks.adam import FlatAdam
from flame_rl.rollout.layout import ActionLayout

_BASELINE_STEPS = 32
_BASELINE_ROWS = 256
_BASELINE_RATE = 3e-3
_ROWS_AT_ONCE = 2048


class Reinforce:
    @dataclass(frozen=True, kw_only=True)
    class Settings(SharedSettings):
        horizon: int = 0
        envs: int = 100
        episodes_per_iteration: int = 100
        lr: float = setting(1e-2, "Adam's learning rate.")
        decay_lr: bool = setting(False, "Lower the rate linearly to 0 over the run.")
        gamma: float = setting(0.99, "The discount.", 0, 1)
        baseline: bool = setting(False, "Subtract a learned value from each return.")
        normalize_returns: bool = setting(True, "Standardize each batch's returns.")
        entropy: float = setting(0.0, "The weight of the entropy bonus.")

        @classmethod
        def defaults(cls, observation_space: Space, action_space: Space) -> dict[str, Any]:
            if not ActionLayout(action_space).continuous:
                return {}
            return {
                "envs": 8,
                "groups": 2,
                "episodes_per_iteration": 8,
                "lr": 5e-3,
                "decay_lr": True,
                "baseline": True,
            }

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_actor()
        self.optimizer = FlatAdam(self.actor.parameters())
        if settings.baseline:
            self.critic = task.make_critic()
            self.critic_optimizer = FlatAdam(self.critic.parameters(), max_norm=1.0)
            self.scale = ReturnScale()

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings, metrics = self.settings, {}
        if settings.baseline:
            baselines, futures = values.estimate(self.critic, experience, self.scale.value)
        else:
            baselines, futures = np.zeros(len(experience)), self._futures(experience)
        weights = experience._advantages(baselines, futures, settings.gamma, lam=1.0)
        if settings.baseline:
            metrics["value_loss"] = self._fit_baseline(experience, weights + baselines)
        weights = standardize(weights) if settings.normalize_returns else weights
        rate = settings.lr * (1 - progress if settings.decay_lr else 1)
        return self._ascend(experience, experience._tensor(weights), rate) | metrics

    def _futures(self, experience: Experience) -> Array:
        batch, gamma = experience._batch, self.settings.gamma
        return batch.returns() / batch.lengths * (1 / (1 - gamma) if gamma < 1 else 0)

    def _ascend(
        self, experience: Experience, weights: torch.Tensor, rate: float
    ) -> dict[str, float]:
        """The gradient is summed over chunks, which bounds memory and stays in the CPU's cache."""
        gradient, totals = torch.tensor(0.0), torch.zeros(2, device=weights.device)
        for start in range(0, len(experience), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            masks = None if experience.masks is None else experience.masks[rows]
            inputs, samples = trees.take(experience.inputs, rows), experience.samples[rows]
            log_probs, entropies = self.actor(inputs, samples, masks)
            sums = torch.stack([-(log_probs * weights[rows]).sum(), entropies.sum()])
            parts = sums / len(weights)
            loss = parts[0] - self.settings.entropy * parts[1]
            gradient = gradient + self.optimizer.gradient(loss)
            totals += parts.detach()
        self.optimizer.step(gradient, rate)
        return dict(zip(("policy_loss", "entropy"), totals.tolist(), strict=True))

    def _fit_baseline(self, experience: Experience, returns: Array) -> float:
        self.scale.update(returns)
        targets = experience._tensor(returns / self.scale.value)
        for rows in torch.randint(len(targets), (_BASELINE_STEPS, _BASELINE_ROWS)):
            predicted = self.critic(trees.take(experience.critic_inputs, rows))
            loss = (predicted - targets[rows]).square().mean()
            self.critic_optimizer.minimize(loss, _BASELINE_RATE)
        return float(loss.detach())
