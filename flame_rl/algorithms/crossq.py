"""CrossQ (Bhatt et al., 2024): soft actor-critic with batch renormalization and no target network.

A step and its successor pass through the critics as one batch, so that both are normalized alike.
"""

import math
from dataclasses import dataclass
from typing import Any, cast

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
    setting,
    tree_map,
    value_at,
)

_BETAS = (0.5, 0.999)


class CrossQ:
    """SAC's actor, with critics that bootstrap from themselves. It needs fewer env steps."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        envs: int = 4
        groups: int = 2
        horizon: int = 16
        hidden: tuple[int, ...] = (256, 256)
        capacity: int = 1_000_000
        warm_up: int = setting(5_000, "Steps collected before learning.", alias="learning_starts")
        intensity: float = 128.0
        renormalize_actor: bool = setting(True, "The actor's MLP has batch renormalization too.")
        critic_hidden: tuple[int, ...] = setting((256, 256), "Widths of the critics.", 1, 65_536)
        lr: float | str = setting(
            1e-3, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        policy_delay: int = setting(3, "Gradient steps of the critics for one of the actor.", 1)
        temperature: float = setting(0.2, "The first weight of entropy.", 1e-9)
        target_entropy: float = setting(-1.0, "For each continuous value.", -math.inf)

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.memory != "none":
                raise InputError("CrossQ has no memory. Use rnnsac, or the connector FrameStack.")

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
            if ActionLayout(action_space).choices:
                raise InputError(f"CrossQ takes Boxes as actions, not {action_space}. Use sac.")
            is_image = has_image(observation_space)
            return {"lr": 3e-4, "intensity": 8.0, "capacity": 100_000} if is_image else {}

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_squashed_actor()
        self.critics = task.make_renorm_critics(settings.critic_hidden)
        first = torch.tensor(math.log(settings.temperature), device=task.device)
        self.log_temperature = nn.ParameterList([first])  # A module, so that init= takes it too.
        self.renorm_body = task.make_renorm_body() if settings.renormalize_actor else None
        trained = [*(self.renorm_body or self.actor).parameters(), *self.log_temperature]
        self.actor_optimizer = FlatAdam(trained, betas=_BETAS)
        self.critic_optimizer = FlatAdam(self.critics.parameters(), betas=_BETAS)
        self.reward_scale = task.make_reward_normalizer(self._scale_values)
        self.replay = task.make_replay(random_warm_up=True)
        self.critic_step = task.make_step(self._fit_critics)
        self.actor_step = task.make_step(self._improve_actor)
        self.updates = 0

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings, critic_figures, actor_figures = self.settings, [], []
        lr = value_at(settings.lr, progress)
        for steps in self.replay.minibatches(experience, progress):
            between = steps.between() if settings.n_step > 1 else None
            errors, loss = self.critic_step(steps, between, lr)
            steps.update_priorities(errors)
            critic_figures.append([loss])
            if self.updates % settings.policy_delay == 0:
                actor_figures.append(self.actor_step(steps, lr))
            self.updates += 1
        metrics = self.replay.metrics(("policy_loss", "entropy", "temperature"), actor_figures)
        return self.replay.metrics(("value_loss",), critic_figures) | metrics

    def state_values(self, inputs: Any, critic_inputs: Any, masks: Tensor | None) -> Tensor:
        q = self.critics(critic_inputs, self.actor.deterministic(inputs, masks), use_batch=False)
        return q.amin(dim=0).squeeze(1) * self.reward_scale.value  # type: ignore[no-any-return]

    def _scale_values(self, factor: float) -> None:
        self.critics.scale_values(factor)
        self.log_temperature[0].data.add_(math.log(factor))

    def _fit_critics(self, steps: Minibatch, between: Any, lr: float) -> tuple[Tensor, Tensor]:
        """One step on equation 4."""
        temperature, returns = self.log_temperature[0].detach().exp(), steps.returns
        with torch.no_grad():
            next_actions, probs, log_probs = self.actor(steps.inputs()[1], None)
            if between:
                inputs, _, discounts = between
                entropies = -self.actor(inputs, None)[2].view_as(discounts)
                returns = losses.soft_returns(returns, entropies, discounts, temperature)
        both = tree_map(lambda *halves: torch.cat(halves), *steps.critic_inputs())
        actions = torch.cat([steps.samples, next_actions])
        q, next_q = self.critics(both, actions, use_batch=True).chunk(2, dim=1)
        next_values = losses.soft_values(next_q.detach(), probs, log_probs, temperature)
        errors = q.squeeze(2) - returns.addcmul(steps.discounts, next_values)
        loss = (errors.square() * steps.weights).mean()
        self.critic_optimizer.minimize(loss, lr)
        return errors.detach().abs().mean(dim=0), loss.detach()

    def _improve_actor(self, steps: Minibatch, lr: float) -> tuple[Tensor, Tensor, Tensor]:
        """SAC's step for the actor and the temperature, on the critics' running statistics."""
        temperature = self.log_temperature[0].detach().exp()
        inputs, body = steps.inputs()[0], self.renorm_body
        outputs = body(inputs, use_batch=True) if body else self.actor.body(inputs)
        actions, probs, log_probs = cast(Any, self.actor.draw(outputs, None))
        q = self.critics(steps.critic_inputs()[0], actions, use_batch=False)
        loss = -losses.soft_values(q, probs, log_probs, temperature).mean()
        entropy = -log_probs.detach().mean()
        excess = entropy - self.settings.target_entropy * actions.shape[1]
        self.actor_optimizer.minimize(loss + self.log_temperature[0] * excess, lr)
        if body:
            body.fold_into(self.actor.body)
        return loss.detach(), entropy, temperature
