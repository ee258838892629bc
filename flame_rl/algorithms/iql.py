"""Implicit Q-learning (Kostrikov et al., 2022), which never values an action outside the data.

Rewards are normalized, and advantages are standardized before they weight the actor's loss.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from flame_rl.algorithms import losses
from flame_rl.algorithms.api import (
    ActionLayout,
    Dataset,
    FlatAdam,
    InputError,
    Minibatch,
    OfflineSettings,
    Task,
    polyak_update,
    setting,
    value_at,
)


class IQL:
    """Learns the values of the data's better actions, and clones those actions the most."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(OfflineSettings):
        hidden: tuple[int, ...] = (128, 128)
        actor: Literal["ppo", "sac"] = setting("ppo", "Whose actor it trains, for init= to start.")
        lr: float | str = setting(
            1e-3, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        decay_lr: bool = setting(True, "Unless lr is a schedule, lower it linearly to 0.")
        expectile: float = setting(0.8, "Of action values, that a state's value learns.", 0.5, 1)
        beta: float = setting(3.0, "The inverse temperature of standardized advantages.")
        tau: float = setting(0.02, "How far the target critics move at each step.", 0, 1)
        min_std: float = setting(0.1, "The noise that continuous actions are taken to have.", 1e-4)

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.memory != "none" or self.held_out:
                raise InputError(
                    "IQL has no memory and no held-out loss. Leave those out, or use bc."
                )

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
            layout = ActionLayout(action_space)
            if len(layout.counts) + bool(layout.continuous) > 1:
                raise InputError(f"IQL takes Boxes or one Discrete, not {action_space}. Use bc.")
            return {}

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings, self.has_choices = settings, bool(task.action_layout.choices)
        self.actor = task.make_actor() if settings.actor == "ppo" else task.make_squashed_actor()
        self.critics, self.value = task.make_twin_critics(), task.make_critic()
        self.target_critics = task.make_target(self.critics)
        self.reward_scale = task.make_reward_normalizer(self._scale_values)
        networks = self.actor, self.critics, self.value
        self.optimizer = FlatAdam(x for network in networks for x in network.parameters())
        self.step = task.make_step(self._gradient_step)

    def update(self, data: Dataset, progress: float) -> dict[str, float]:
        lr = value_at(self.settings.lr, progress, decays=self.settings.decay_lr)
        figures = [self.step(steps, lr) for steps in data.minibatches()]
        metrics = data.metrics(("value_loss", "q_loss", "policy_loss", "value_mean"), figures)
        return metrics | {"value_mean": metrics["value_mean"] * self.reward_scale.value}

    def state_values(self, inputs: Any, critic_inputs: Any, masks: Tensor | None) -> Tensor:
        return self.value(critic_inputs) * self.reward_scale.value  # type: ignore[no-any-return]

    def _scale_values(self, factor: float) -> None:
        for network in (self.critics, self.target_critics, self.value):
            network.scale_values(factor)

    def _gradient_step(self, steps: Minibatch, lr: float) -> tuple[Tensor, ...]:
        """Equations 5, 6 and 7. No two of their losses reach the same weights."""
        settings, (obs, next_obs) = self.settings, steps.critic_inputs()
        with torch.no_grad():
            target_q = self._q_values(self.target_critics, obs, steps.samples).amin(dim=0)
            targets = steps.returns.addcmul(steps.discounts, self.value(next_obs))
        advantages = target_q - (values := self.value(obs))
        value_loss = losses.expectile_losses(advantages, settings.expectile).mean()
        q_loss = (self._q_values(self.critics, obs, steps.samples) - targets).square().mean()
        log_probs = self.actor.log_likelihood(
            steps.inputs()[0], steps.samples, steps.masks, settings.min_std
        )
        weights = losses.advantage_weights(advantages.detach(), settings.beta)
        policy_loss = -(weights * log_probs).mean()
        self.optimizer.minimize(value_loss + q_loss + policy_loss, lr)
        polyak_update(self.target_critics, self.critics, settings.tau)
        return value_loss.detach(), q_loss.detach(), policy_loss.detach(), values.detach().mean()

    def _q_values(self, critics: Any, inputs: Any, samples: Tensor) -> Tensor:
        """[2, n]: of the actions that were taken."""
        if not self.has_choices:
            return critics(inputs, samples).squeeze(2)  # type: ignore[no-any-return]
        return critics(inputs, None).gather(2, samples.long().expand(2, -1, -1)).squeeze(2)  # type: ignore[no-any-return]
