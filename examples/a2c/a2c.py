"""Advantage actor-critic (Mnih et al., 2016), as an algorithm outside the package."""

from dataclasses import dataclass

import torch

import flame_rl


class A2C:
    @dataclass(frozen=True, kw_only=True)
    class Settings(flame_rl.Settings):
        envs: int = 16
        horizon: int = 16
        lr: float = 7e-4
        gamma: float = 0.98
        lam: float = 1.0
        entropy: float = 0.001
        value_weight: float = 0.25
        max_grad_norm: float = 0.5

    def __init__(self, settings, task):
        """Checkpoints hold every attribute that has a state_dict, with no more said."""
        self.settings = settings
        self.actor = task.make_actor()
        self.critic = task.make_critic()
        parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.RMSprop(parameters, lr=settings.lr, eps=1e-5)

    def update(self, experience, progress):
        """One gradient step on one iteration's steps. `progress` goes from 0 to 1."""
        settings = self.settings
        reach = 1 / (1 - settings.gamma)  # The critic learns values per step, which stay small.
        values = reach * self.critic(experience.critic_inputs)
        final_values = reach * self.critic(experience.final_critic_inputs)
        advantages = experience.advantages(values, final_values, settings.gamma, settings.lam)
        log_probs, entropies = self.actor(experience.inputs, experience.samples, experience.masks)

        policy_loss = -(advantages * log_probs).mean()
        value_loss = (advantages + values.detach() - values).square().mean() / reach
        entropy = entropies.mean()
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy * entropy

        self.optimizer.zero_grad()
        loss.backward()
        for network in (self.actor, self.critic):
            torch.nn.utils.clip_grad_norm_(network.parameters(), settings.max_grad_norm)
        self.optimizer.step()
        return {
            "policy_loss": policy_loss.item(),
            "value_loss": value_loss.item(),
            "entropy": entropy.item(),
        }
