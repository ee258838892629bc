"""Proximal policy optimization (Schulman et al., 2017), with the clipped objective.

Advantages are estimated again before each pass, as Andrychowicz et al. (2021) advise. With a
memory, minibatches are made of sequences, and the critic reads the actor's memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flame_rl.algorithms import values
from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.returns import ReturnScale, standardize
from flame_rl.algorithms.sequences import Sequences
from flame_rl.algorithms.settings import SequenceSettings, setting
from flame_rl.algorithms.task import Task
from flame_rl.envs import trees
from flame_rl.envs.spaces import Space, has_image
from flame_rl.envs.trees import Tree
from flame_rl.networks.adam import FlatAdam
from flame_rl.rollout.layout import ActionLayout

_LARGEST_LOG_RATIO = 20.0


def clipped_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The negative of equation 7, for log_ratios [n] and advantages [n]."""
    ratios = log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


class PPO:
    @dataclass(frozen=True, kw_only=True)
    class Settings(SequenceSettings):
        horizon: int = 64
        lr: float = setting(1e-3, "Adam's learning rate.")
        critic_lr_factor: float = setting(1.0, "The critic's rate, as a multiple of lr.", 1e-6)
        decay_lr: bool = setting(True, "Lower the rate linearly to 0 over the run.")
        epochs: int = setting(8, "Passes over each iteration's steps.", 1)
        minibatch: int = setting(256, "Steps in each gradient step.", 1)
        gamma: float = setting(0.99, "The discount.", 0, 1)
        lam: float = setting(0.95, "The lambda of generalized advantage estimation.", 0, 1)
        clip: float = setting(0.2, "How far a probability ratio may move from 1.")
        entropy: float = setting(0.0, "The weight of the entropy bonus.")
        value_weight: float = setting(0.5, "The weight of the critic's loss.")
        max_grad_norm: float = setting(0.5, "Gradients are scaled down to this; 0 is never.")
        log_std: float = setting(-0.8, "The first log deviation of continuous actions.", -20, 5)

        @classmethod
        def defaults(cls, observation_space: Space, action_space: Space) -> dict[str, Any]:
            if has_image(observation_space):
                return {"lr": 3e-4, "epochs": 4, "entropy": 0.01, "activation": "relu"}
            if ActionLayout(action_space).continuous:
                return {
                    "activation": "relu",
                    "critic_lr_factor": 3.0,
                    "epochs": 6,
                    "gamma": 0.995,
                    "lr": 6e-4,
                }
            return {"entropy": 0.005}

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_actor(settings.log_std)
        self.critic = task.make_critic()
        self.scale = ReturnScale()
        parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = FlatAdam(parameters, settings.max_grad_norm, eps=1e-5)
        self.optimizer.hasten(self.critic.parameters(), settings.critic_lr_factor)

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings = self.settings
        rate = settings.lr * (1 - progress if settings.decay_lr else 1)
        count = max(1, round(len(experience) / settings.minibatch))
        memory = self.actor.memory
        sequences = Sequences(experience, memory, settings.sequence) if memory else None
        for epoch in range(settings.epochs):
            advantages, targets = self._estimate(experience, sequences, first=epoch == 0)
            reports = [
                self._descend(experience, rows, seen, advantages, targets, rate)
                for rows, *seen in _minibatches(experience, sequences, count)
            ]
        policy_losses, value_losses, entropies, log_ratios = zip(*reports, strict=True)
        moved = torch.cat(log_ratios).clamp(max=_LARGEST_LOG_RATIO)
        return {
            "policy_loss": torch.stack(policy_losses).mean().item(),
            "value_loss": torch.stack(value_losses).mean().item(),
            "entropy": torch.cat(entropies).mean().item(),
            "kl": (moved.expm1() - moved).mean().item(),
            "clip_fraction": (moved.expm1().abs() > settings.clip).float().mean().item(),
        }

    def _estimate(
        self, experience: Experience, sequences: Sequences | None, first: bool
    ) -> tuple[Tensor, Tensor]:
        """Standardized advantages, and the critic's targets in its own units."""
        now, finals = values.estimate(self.critic, experience, self.scale.value, sequences)
        advantages = experience._advantages(now, finals, self.settings.gamma, self.settings.lam)
        if first:
            self.scale.update(advantages + now)
        targets = (advantages + now) / self.scale.value
        return experience._tensor(standardize(advantages)), experience._tensor(targets)

    def _descend(
        self,
        experience: Experience,
        rows: Tensor,
        seen: list[Tree],
        advantages: Tensor,
        targets: Tensor,
        rate: float,
    ) -> tuple[Tensor, ...]:
        settings, (inputs, critic_inputs) = self.settings, seen
        masks = None if experience.masks is None else experience.masks[rows]
        samples, before, advantages, targets = _pick(
            rows, experience.samples, experience.log_probs, advantages, targets
        )
        log_probs, entropies = self.actor(inputs, samples, masks)
        log_ratios = log_probs - before
        policy_loss = clipped_loss(log_ratios, advantages, settings.clip)
        value_loss = torch.nn.functional.mse_loss(self.critic(critic_inputs), targets)
        loss = policy_loss.add(value_loss, alpha=settings.value_weight)
        if settings.entropy:
            loss = loss.add(entropies.mean(), alpha=-settings.entropy)
        self.optimizer.minimize(loss, rate)
        return policy_loss.detach(), value_loss.detach(), entropies.detach(), log_ratios.detach()


def _minibatches(
    experience: Experience, sequences: Sequences | None, count: int
) -> Iterator[tuple[Tensor, Tree, Tree]]:
    """For each: its steps, and what the actor and the critic see of them."""
    order = torch.randperm(len(sequences or experience)).to(experience.samples.device)
    for chosen in order.tensor_split(min(count, len(order))):
        if sequences:
            rows, features = sequences.features(chosen)
            yield rows, features, features
        else:
            (inputs,) = _pick(chosen, experience.inputs)
            shared = experience.critic_inputs is experience.inputs
            yield chosen, inputs, inputs if shared else trees.take(experience.critic_inputs, chosen)


def _pick(rows: Tensor, *columns: Tree) -> list[Tree]:
    """`index_select` is quicker than `[rows]`."""
    return [x.index_select(0, rows) if type(x) is Tensor else trees.take(x, rows) for x in columns]
