"""REINFORCE (Williams, 1992): one gradient step on each batch of whole episodes.

A terminated episode's return ends with its last reward. A truncated or cut one continues at the
baseline's value of its final observation; with no baseline, at what its own mean reward would earn
for ever, so that an episode is never made to look worse for having reached its time limit.
"""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from flame_rl.algorithms import api, losses
from flame_rl.algorithms.api import (
    ActionLayout,
    Experience,
    FlatAdam,
    InputError,
    Task,
    TimeLimitBootstrap,
    TimeLimitDiscount,
    ValueNormalizer,
    setting,
    take,
    value_at,
)

_BASELINE_STEPS = 32
_BASELINE_ROWS = 256
_BASELINE_LR = 3e-3
_ROWS_AT_ONCE = 2048


class Reinforce:
    """The plain policy gradient, with an optional learned baseline."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(api.Settings):
        horizon: int = 0
        envs: int = 100
        episodes_per_iteration: int = 100
        lr: float | str = setting(
            1e-2, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        decay_lr: bool = setting(False, "Unless lr is a schedule, lower it linearly to 0.")
        gamma: float = setting(0.99, "The discount factor.", 0, 1)
        adapt_gamma: bool = setting(
            False, "Lower gamma to suit a short time limit. On, unless gamma is given."
        )
        baseline: bool = setting(False, "Subtract a learned value from each return.")
        normalize_returns: bool = setting(True, "Standardize each batch's returns.")
        entropy: float | str = setting(
            0.0, "The weight of the entropy bonus.", alias="ent_coef", scheduled=True
        )

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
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
        self.discount = TimeLimitDiscount()
        self.gradient = task.make_step(self._gradient)
        if settings.baseline:
            self.baseline_step = task.make_step(self._baseline_step)
            self.critic = task.make_critic()
            self.critic_optimizer = FlatAdam(self.critic.parameters(), max_norm=1.0)
            self.scale = ValueNormalizer()
            self.bootstrap = TimeLimitBootstrap()

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings, metrics = self.settings, {}
        gamma = settings.gamma
        if settings.adapt_gamma:
            gamma = metrics["gamma"] = self.discount(experience, gamma)
        weights = experience.returns(gamma)
        if settings.baseline:
            self.scale.update(weights)
            baselines, finals = (x * self.scale.value for x in experience.values(self.critic))
            finals = self.bootstrap(experience, baselines, finals, gamma)
            weights = experience.advantages(baselines, finals, gamma, lam=1.0)
            metrics["value_loss"] = self._fit_baseline(experience, weights + baselines)
            metrics["explained_variance"] = losses.explained_variance(
                baselines, weights + baselines
            )
        weights = losses.standardize(weights) if settings.normalize_returns else weights
        lr = value_at(settings.lr, progress, decays=settings.decay_lr)
        bonus = value_at(settings.entropy, progress)
        return self._policy_step(experience, experience.tensor(weights), lr, bonus) | metrics

    def state_values(self, inputs: Any, critic_inputs: Any, masks: Tensor | None) -> Tensor:
        if not self.settings.baseline:
            raise InputError("REINFORCE has a critic only as its baseline. Set baseline=true.")
        return self.critic(critic_inputs) * self.scale.value  # type: ignore[no-any-return]

    def _policy_step(
        self, experience: Experience, weights: Tensor, lr: float, bonus: float
    ) -> dict[str, float]:
        """The gradient is summed over chunks, which bounds memory and stays in the CPU's cache."""
        gradient, totals = torch.tensor(0.0), torch.zeros(2, device=weights.device)
        for chunk in torch.arange(len(weights), device=weights.device).split(_ROWS_AT_ONCE):
            rows, real = self.gradient.padded(chunk, _ROWS_AT_ONCE)
            shares = torch.full((len(rows),), 1 / len(weights), device=weights.device)
            shares = shares if real is None else shares * (real > 0)
            masks = None if experience.masks is None else experience.masks[rows]
            seen = take(experience.inputs, rows), experience.samples[rows], masks
            part, figures = self.gradient(seen, weights[rows], shares, bonus)
            gradient, totals = gradient + part, totals + figures
        self.optimizer.step(gradient, lr)
        return dict(zip(("policy_loss", "entropy"), totals.tolist(), strict=True))

    def _gradient(
        self, seen: Any, weights: Tensor, shares: Tensor, bonus: float
    ) -> tuple[Tensor, Tensor]:
        log_probs, entropies = self.actor(*seen)
        loss, entropy = -(log_probs * weights * shares).sum(), (entropies * shares).sum()
        gradient = self.optimizer.gradient(loss - bonus * entropy)
        return gradient, torch.stack([loss, entropy]).detach()

    def _fit_baseline(self, experience: Experience, returns: NDArray[Any]) -> float:
        targets = experience.tensor(returns / self.scale.value)
        shape = _BASELINE_STEPS, _BASELINE_ROWS
        for rows in torch.randint(len(targets), shape, device=targets.device):
            loss = self.baseline_step(take(experience.critic_inputs, rows), targets[rows])
        return float(loss)

    def _baseline_step(self, inputs: Any, targets: Tensor) -> Tensor:
        loss: Tensor = (self.critic(inputs) - targets).square().mean()
        self.critic_optimizer.minimize(loss, _BASELINE_LR)
        return loss.detach()
