"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018), on the public API.

flame train td3:TD3 --env Pendulum-v1 --steps 20k
"""

from dataclasses import dataclass

import torch

from flame_rl.algorithms.api import FlatAdam, InputError, ReplaySettings, polyak_update, setting


class TD3:
    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        envs: int = 4
        groups: int = 2
        horizon: int = 16
        hidden: tuple[int, ...] = (128, 128)
        intensity: float = 128.0  # With minibatches of 128, one gradient step for each env step.
        lr: float = setting(1e-3, "Adam's learning rate.", alias="learning_rate")
        tau: float = setting(0.01, "How far the target networks move at each update.", 0, 1)
        policy_delay: int = setting(2, "Critic updates for each update of the actor.", 1)
        exploration_noise: float = setting(0.1, "The standard deviation of the actions' noise.")
        target_policy_noise: float = setting(0.2, "That of the noise on the target's actions.")
        target_noise_clip: float = setting(0.5, "The most that the target's noise may be.")

    def __init__(self, settings, task):
        """Checkpoints hold these networks, optimizers and numbers, and the replay buffer."""
        if settings.memory != "none":
            raise InputError("This TD3 has no recurrent form. Leave memory out, or use rnnsac.")
        self.settings = settings
        self.actor = task.make_deterministic_actor(settings.exploration_noise)
        self.critics = task.make_twin_critics()
        self.target_actor = task.make_target(self.actor)
        self.target_critics = task.make_target(self.critics)
        self.actor_optimizer = FlatAdam(self.actor.parameters())
        self.critic_optimizer = FlatAdam(self.critics.parameters())
        self.reward_scale = task.make_reward_normalizer(self.scale_values)
        self.replay = task.make_replay(random_warm_up=True)
        self.critic_step = task.make_step(self.update_critics)
        self.actor_step = task.make_step(self.update_actor)
        self.updates = 0

    def update(self, experience, progress):
        settings, figures = self.settings, []
        for steps in self.replay.minibatches(experience, progress):
            errors, *more = self.critic_step(steps)
            steps.update_priorities(errors)
            figures.append(more)
            self.updates += 1
            if self.updates % settings.policy_delay == 0:
                self.actor_step(steps)
        return self.replay.metrics(("value_loss", "value_mean"), figures)

    def scale_values(self, factor):
        self.critics.scale_values(factor)
        self.target_critics.scale_values(factor)

    def update_critics(self, steps):
        """Clipped double Q-learning, with target policy smoothing (equations 10 and 14)."""
        settings, (obs, next_obs) = self.settings, steps.critic_inputs()
        with torch.no_grad():
            noise = settings.target_policy_noise * torch.randn_like(steps.samples)
            noise = noise.clamp(-settings.target_noise_clip, settings.target_noise_clip)
            next_actions = self.actor.clip(self.target_actor(steps.inputs()[1]) + noise)
            next_values = self.target_critics(next_obs, next_actions).amin(dim=0).squeeze(1)
            targets = steps.returns + steps.discounts * next_values
        errors = self.critics(obs, steps.samples).squeeze(2) - targets
        loss = (steps.weights * errors.square()).mean()
        self.critic_optimizer.minimize(loss, settings.lr)
        return errors.detach().abs().mean(dim=0), loss.detach(), targets.mean()

    def update_actor(self, steps):
        """The deterministic policy gradient, through the first critic. Then the targets move."""
        values = self.critics(steps.critic_inputs()[0], self.actor(steps.inputs()[0]))[0]
        self.actor_optimizer.minimize(-values.mean(), self.settings.lr)
        polyak_update(self.target_actor, self.actor, self.settings.tau)
        polyak_update(self.target_critics, self.critics, self.settings.tau)
