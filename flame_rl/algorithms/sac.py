"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018).

For choices, sums over every action take the place of one drawn action (Christodoulou, 2019).
A memory or an image encoder that the actor and the critics share is trained by the critics alone.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from flame_rl.algorithms import losses
from flame_rl.algorithms.api import (
    ActionLayout,
    Experience,
    FlatAdam,
    InputError,
    Minibatch,
    ReplaySettings,
    Task,
    has_image,
    polyak_update,
    setting,
    value_at,
)


class SAC:
    """A stochastic actor and twin critics, trained from replay to maximize return and entropy."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        _presets: ClassVar[dict[str, dict[str, Any]]] = {
            "rnnsac": {"memory": "lstm", "hidden": (64,), "minibatch": 256, "capacity": 100_000}
        }

        envs: int = 4
        groups: int = 2
        horizon: int = 16
        hidden: tuple[int, ...] = (128, 128)
        capacity: int = 1_000_000
        intensity: float = 128.0
        lr: float | str = setting(
            1e-3, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        critic_hidden: tuple[int, ...] | None = setting(
            None, "Widths of the critics, if they are not those of hidden.", 1, 65_536
        )
        tau: float = setting(0.01, "How far the target critics move at each step.", 0, 1)
        temperature: float = setting(0.2, "The first weight of entropy.", 1e-9)
        target_entropy: float = setting(
            -1.0, "For each continuous value; for choices, as a share of the most.", -math.inf
        )
        share_encoder: bool = setting(False, "The actor and the critics share one image encoder.")
        adapt_gamma: bool = setting(
            False, "Lower gamma to suit a short time limit. On, unless gamma is given."
        )

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.her and self.adapt_gamma:
                raise InputError("her stores returns of one gamma. Leave adapt_gamma out.")

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
            layout = ActionLayout(action_space)
            found: dict[str, Any] = {}
            if layout.choices:
                found |= {"target_entropy": 0.5, "n_step": 5, "intensity": 32.0}
            if has_image(observation_space):
                found |= {"lr": 3e-4, "intensity": 8.0, "capacity": 100_000, "share_encoder": True}
            return found

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_squashed_actor(share_encoder=settings.share_encoder)
        if task.action_layout.choices and not 0 <= settings.target_entropy < 1:
            raise InputError(
                "For choices, target_entropy is a share of the most entropy. Give one from 0 to "
                f"under 1, not {settings.target_entropy}."
            )
        if settings.target_entropy < -1 and (count := task.action_layout.continuous) > 1:
            message = "target_entropy is for each of the %d action values, so %g in all."
            logging.getLogger("flame").warning(message, count, count * settings.target_entropy)
        self.critics = task.make_twin_critics(settings.critic_hidden)
        first = torch.tensor(math.log(settings.temperature), device=task.device)
        self.log_temperature = nn.ParameterList([first])  # A module, so that init= takes it too.
        self.actor_optimizer = FlatAdam([*self.actor.head.parameters(), *self.log_temperature])
        self.target: Any = task.make_target(self._trained_by_critics())
        self.critic_optimizer = FlatAdam(self._trained_by_critics().parameters())
        self.reward_scale = task.make_reward_normalizer(self._scale_values)
        self.replay = task.make_replay(random_warm_up=True)
        self.step = task.make_step(self._gradient_step)

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        figures, lr = [], value_at(self.settings.lr, progress)
        for steps in self.replay.minibatches(experience, progress):
            with torch.no_grad():
                between = steps.between(self.actor.memory) if self.settings.n_step > 1 else None
            errors, *more = self.step(steps, between, lr)
            steps.update_priorities(errors)
            figures.append(more)
        return self.replay.metrics(("value_loss", "policy_loss", "entropy", "temperature"), figures)

    def state_values(self, inputs: Any, critic_inputs: Any, masks: Tensor | None) -> Tensor:
        actions = self.actor.deterministic(inputs, masks)
        if actions.is_floating_point():
            q = self.critics(critic_inputs, actions)
        else:
            q = self.critics(critic_inputs, None).gather(2, actions.expand(2, -1, -1))
        return q.amin(dim=0).squeeze(1) * self.reward_scale.value  # type: ignore[no-any-return]

    def _scale_values(self, factor: float) -> None:
        for critics in (self.critics, self.target["critics"]):
            critics.scale_values(factor)
        self.log_temperature[0].data.add_(math.log(factor))

    def _trained_by_critics(self) -> nn.Module:
        shared: Any = {"memory": self.actor.memory, "encoder": self.actor.encoder}
        return nn.ModuleDict({"critics": self.critics} | shared)

    def _gradient_step(self, steps: Minibatch, between: Any, lr: float) -> tuple[Tensor, ...]:
        temperature = self.log_temperature[0].detach().exp()
        memory, encoder = self.actor.memory, self.actor.encoder
        obs, next_obs = steps.inputs(memory)
        obs = encoder(obs) if encoder else obs
        own = steps.critic_inputs() if memory and self.settings.critic_keys else None
        features = torch.cat([obs, own[0]], dim=1) if own else obs
        with torch.no_grad():
            if memory:
                critic_obs, next_critic_obs = features, steps.inputs(self.target["memory"])[1]
                if own:
                    next_critic_obs = torch.cat([next_critic_obs, own[1]], dim=1)
            elif encoder:
                critic_obs, next_critic_obs = obs, self.target["encoder"](next_obs)
                next_obs = encoder(next_obs)
            else:
                critic_obs, next_critic_obs = steps.critic_inputs()
            actions, probs, log_probs = self.actor(next_obs, steps.next_masks)
            next_q = self.target["critics"](next_critic_obs, actions)
            next_values = losses.soft_values(next_q, probs, log_probs, temperature)
            returns = self._soft_returns(steps, between, temperature) if between else steps.returns
            targets = returns.addcmul(steps.discounts, next_values)
        errors, value_loss = self._fit_critics(steps, critic_obs, targets, actions is not None, lr)
        if memory or encoder:
            obs, critic_obs = obs.detach(), critic_obs.detach()
        policy_loss, entropy = self._improve_actor(obs, critic_obs, steps.masks, temperature, lr)
        for name, source in (("critics", self.critics), ("memory", memory), ("encoder", encoder)):
            if source:
                polyak_update(self.target[name], source, self.settings.tau)
        return errors, value_loss, policy_loss, entropy, temperature

    def _soft_returns(self, steps: Minibatch, between: Any, temperature: Tensor) -> Tensor:
        inputs, masks, discounts = between
        inputs = encoder(inputs) if (encoder := self.actor.encoder) else inputs
        _, probs, log_probs = self.actor(inputs, masks)
        entropies = -(probs * log_probs).sum(dim=1).view_as(discounts)
        return losses.soft_returns(steps.returns, entropies, discounts, temperature)

    def _fit_critics(
        self, steps: Minibatch, inputs: Any, targets: Tensor, continuous: bool, lr: float
    ) -> tuple[Tensor, Tensor]:
        values = self.critics(inputs, steps.samples if continuous else None)
        if not continuous:
            values = values.gather(2, steps.samples.long().expand(2, -1, -1))
        errors = values.squeeze(2) - targets
        loss = (errors.square() * steps.weights).mean()
        self.critic_optimizer.minimize(loss, lr)
        return errors.detach().abs().mean(dim=0), loss.detach()

    def _improve_actor(
        self, inputs: Any, critic_inputs: Any, masks: Tensor | None, temperature: Tensor, lr: float
    ) -> tuple[Tensor, Tensor]:
        """One step on equation 7 for the actor, and on equation 18 for the temperature."""
        actions, probs, log_probs = self.actor(inputs, masks)
        values = self.critics(critic_inputs, actions)
        loss = -losses.soft_values(values, probs, log_probs, temperature).mean()
        entropy = -(probs * log_probs).detach().sum(dim=1).mean()
        unit: Any = math.log(probs.shape[1]) if actions is None else actions.shape[1]
        if masks is not None:
            unit = masks.sum(dim=1).log().mean()
        excess = entropy - self.settings.target_entropy * unit
        self.actor_optimizer.minimize(loss + self.log_temperature[0] * excess, lr)
        return loss.detach(), entropy
