"""FlashSAC: soft actor-critic with large residual networks, whose norms are all kept in bounds.

Weights, features and gradients stay bounded through fixed weight norms, batch normalization, and
critics that are categorical over a fixed support, in which scaled rewards keep every return.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.signal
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
    polyak_update,
    setting,
    value_at,
)

_ATOMS, _LARGEST_VALUE = 101, 5.0


class FlashSAC:
    """A residual actor and twin categorical critics. It needs the fewest env steps."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        envs: int = 4
        groups: int = 2
        horizon: int = 16
        hidden: tuple[int, ...] = (64, 64)
        capacity: int = 1_000_000
        warm_up: int = setting(5_000, "Steps collected before learning.", alias="learning_starts")
        intensity: float = 128.0
        critic_hidden: tuple[int, ...] = setting(
            (64, 64), "The critics' width, once for each residual block.", 1, 65_536
        )
        lr: float | str = setting(
            "cosine(6e-4, 3e-4)", "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        tau: float = setting(0.01, "How far the target critics move at each step.", 0, 1)
        policy_delay: int = setting(2, "Gradient steps of the critics for one of the actor.", 1)
        temperature: float = setting(0.01, "The first weight of entropy.", 1e-9)
        target_std: float = setting(0.15, "The entropy aims at that of such a Gaussian.", 1e-6)
        noise_repeat: int = setting(16, "The most steps for which exploration holds its noise.", 1)

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.memory != "none":
                raise InputError("FlashSAC has no memory. Use rnnsac, or the connector FrameStack.")
            if self.minibatch < 2:
                raise InputError("FlashSAC normalizes by its minibatch. Give that 2 steps or more.")

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
            if ActionLayout(action_space).choices:
                raise InputError(f"FlashSAC takes Boxes as actions, not {action_space}. Use sac.")
            return {}

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor: Any = task.make_residual_actor(settings.noise_repeat)
        self.critics: Any = task.make_residual_critics(settings.critic_hidden, _ATOMS)
        self.target = task.make_target(self.critics)
        first = torch.tensor(math.log(settings.temperature), device=task.device)
        self.log_temperature = nn.ParameterList([first])  # A module, so that init= takes it too.
        self.actor_optimizer = FlatAdam([*self.actor.parameters(), *self.log_temperature])
        self.critic_optimizer = FlatAdam(self.critics.parameters())
        self.support = torch.linspace(-_LARGEST_VALUE, _LARGEST_VALUE, _ATOMS, device=task.device)
        self.scale = ReturnScale().to(task.device)
        self.unfinished_returns: dict[Any, float] = {}
        self.replay = task.make_replay(random_warm_up=True)
        self.critic_step = task.make_step(self._fit_critics)
        self.actor_step = task.make_step(self._improve_actor)
        self.updates = 0

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings, critic_figures, actor_figures = self.settings, [], []
        lr = value_at(settings.lr, progress)
        if not self.replay.collected:  # After init=, the rewards may be in another unit.
            self.scale.load_state_dict(ReturnScale().state_dict())
        self.scale.update(self._running_returns(experience))
        for steps in self.replay.minibatches(experience, progress):
            if self.updates % settings.policy_delay == 0:
                actor_figures.append(self.actor_step(steps, lr))
            errors, loss = self.critic_step(steps, lr)
            steps.update_priorities(errors)
            critic_figures.append([loss])
            self.updates += 1
        metrics = self.replay.metrics(("policy_loss", "entropy", "temperature"), actor_figures)
        return self.replay.metrics(("value_loss",), critic_figures) | metrics

    def state_values(self, inputs: Any, critic_inputs: Any, masks: Tensor | None) -> Tensor:
        actions = self.actor.deterministic(inputs, masks)
        q = self.critics(critic_inputs, actions, use_batch=False).softmax(dim=2) @ self.support
        return q.amin(dim=0) * self.scale.unit()  # type: ignore[no-any-return]

    def _running_returns(self, experience: Experience) -> Tensor:
        """At each step, the discounted sum of its episode's rewards so far."""
        gamma, earlier, parts = self.settings.gamma, self.unfinished_returns, []
        self.unfinished_returns = {}
        for piece in experience.episodes:
            carried = [gamma * earlier.get(piece.seed, 0.0) if piece.start else 0.0]
            parts.append(scipy.signal.lfilter([1], [1, -gamma], piece.rewards, zi=carried)[0])
            if not piece.done:
                self.unfinished_returns[piece.seed] = float(parts[-1][-1])
        return experience.tensor(np.concatenate(parts))  # type: ignore[no-any-return]

    def _fit_critics(self, steps: Minibatch, lr: float) -> tuple[Tensor, Tensor]:
        """A step and its successor are one batch, so that both are normalized alike."""
        rows, temperature = len(steps.returns), self.log_temperature[0].detach().exp()
        with torch.no_grad():
            next_actions, _, log_probs = self.actor(steps.inputs()[1], None)
            both = torch.cat(steps.critic_inputs()), torch.cat([steps.samples, next_actions])
            probs = self.target(*both, use_batch=True)[:, rows:].softmax(dim=2)
            values = probs @ self.support
            lower = probs[0].where((values[0] <= values[1])[:, None], probs[1])
            future = steps.discounts[:, None] * (self.support - temperature * log_probs)
            atoms = self.scale(steps.returns)[:, None] + future
            targets = losses.categorical_projection(lower, atoms, self.support)
        log_predictions = self.critics(*both, use_batch=True)[:, :rows].log_softmax(dim=2)
        cross_entropies = -(targets * log_predictions).sum(dim=2).mean(dim=0)
        loss = (cross_entropies * steps.weights).mean()
        self.critic_optimizer.minimize(loss, lr)
        self.critics.project()
        polyak_update(self.target, self.critics, self.settings.tau)
        return cross_entropies.detach(), loss.detach()

    def _improve_actor(self, steps: Minibatch, lr: float) -> tuple[Tensor, Tensor, Tensor]:
        """Its statistics cover the next observations too, at which the critics ask it."""
        rows, temperature = len(steps.returns), self.log_temperature[0].exp()
        outputs = self.actor.body(torch.cat(steps.inputs()), use_batch=True)[:rows]
        actions, probs, log_probs = self.actor.draw(outputs, None)
        logits = self.critics(steps.critic_inputs()[0], actions, use_batch=False)
        q = (logits.softmax(dim=2) * self.support).sum(dim=2, keepdim=True)
        loss = -losses.soft_values(q, probs, log_probs, temperature.detach()).mean()
        entropy, variance = -log_probs.detach().mean(), self.settings.target_std**2
        target_entropy = 0.5 * math.log(2 * math.pi * math.e * variance) * actions.shape[1]
        self.actor_optimizer.minimize(loss + temperature * (entropy - target_entropy), lr)
        self.actor.body.project()
        return loss.detach(), entropy, temperature.detach()


class ReturnScale(nn.Module):
    """Divides rewards by the returns' standard deviation, or by more if the largest needs it."""

    sums: Tensor
    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, dtype=torch.float64))  # Of powers 0, 1 and 2.
        self.register_buffer("largest", torch.tensor(1e-30))

    def update(self, returns: Tensor) -> None:
        self.sums += torch.stack([returns.double().pow(power).sum() for power in range(3)])
        self.largest.clamp_(min=returns.abs().max())

    def forward(self, rewards: Tensor) -> Tensor:
        """Those of demonstrations or of hindsight may be larger than any that the run has met."""
        self.largest.copy_(self.largest.maximum(rewards.abs().max()))
        return rewards.div(self.unit())

    def unit(self) -> Tensor:
        _, mean, square = self.sums / self.sums[0]
        std = (square - mean.square()).clamp(min=0).sqrt().float()
        return torch.maximum(std, self.largest / _LARGEST_VALUE)
