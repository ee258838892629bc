"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016).

With a memory, as in the preset r2d2, it is R2D2 (Kapturowski et al., 2019), and replays sequences.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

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
    value_at,
)


class DQN:
    """Learns action values from replay, and acts epsilon-greedily by them."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        _has_critic: ClassVar[bool] = False
        _presets: ClassVar[dict[str, dict[str, Any]]] = {
            "r2d2": {"memory": "lstm", "hidden": (64,), "minibatch": 256, "prioritized": True},
            "atari": {"hidden": (), "lr": 1e-4, "warm_up": 20_000, "target_every": 500}
            | {"minibatch": 32, "huber": 1.0},
            "her": {"hidden": (256,)},
        }

        envs: int = 8
        groups: int = 2
        horizon: int = 16
        n_step: int = 5
        lr: float | str = setting(
            1e-3, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        decay_lr: bool = setting(True, "Unless lr is a schedule, lower it linearly to 0.")
        double: bool = setting(True, "Choose the next action by the network being trained.")
        dueling: bool = setting(True, "Learn a value and advantages apart.")
        compress_values: bool = setting(True, "Learn about the square roots of the values.")
        huber: float = setting(0.0, "Errors beyond this count linearly; 0 squares them all.")
        target_every: int = setting(100, "Gradient steps between copies to the target.", 1)
        epsilon: float | str = setting(
            0.02,
            "The probability of a random action, in the end.",
            0,
            1,
            alias="exploration_final_eps",
            scheduled=True,
        )
        explore_for: float = setting(
            0.2,
            "The share of the run in which it falls from 1, unless it is a schedule.",
            0,
            1,
            alias="exploration_fraction",
        )
        max_grad_norm: float = setting(10.0, "Gradients are scaled down to this; 0 is never.")

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.critic_keys:
                raise InputError("DQN acts by its critic, so critic_keys does not apply. Use sac.")

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
            layout = ActionLayout(action_space)
            if layout.continuous or len(layout.counts) > 1:
                other = "ppo" if layout.choices else "sac, rnnsac or ppo"
                raise InputError(
                    f"DQN chooses one of a few actions, so it needs a Discrete action space, not "
                    f"{action_space}. Use {other}."
                )
            return {"lr": 2e-4, "intensity": 8.0} if has_image(observation_space) else {}

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_q_network(settings.dueling)
        self.target = task.make_target(self.actor)
        self.optimizer = FlatAdam(self.actor.parameters(), settings.max_grad_norm)
        self.reward_scale = task.make_reward_normalizer(self._scale_values)
        self.replay = task.make_replay(random_warm_up=True)
        self.step = task.make_step(self._gradient_step)
        self.updates = 0

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings = self.settings
        lr = value_at(settings.lr, progress, decays=settings.decay_lr)
        every = settings.target_every
        figures: list[tuple[Tensor, ...]] = []
        for stack in self.replay.stacks(experience, progress, lambda: every - self.updates % every):
            if self.updates % every == 0:
                self.target.load_state_dict(self.actor.state_dict())
            figures += self._learn(stack, lr)
        epsilon = value_at(settings.epsilon, progress)
        if settings.explore_for and not isinstance(settings.epsilon, str):
            epsilon += (1 - epsilon) * max(0, 1 - progress / settings.explore_for)
        self.actor.epsilon.fill_(epsilon)
        metrics = self.replay.metrics(("value_loss", "value_mean"), figures)
        if figures:
            metrics["value_mean"] *= self.reward_scale.value
        return metrics | {"epsilon": epsilon}

    def state_values(self, inputs: Any, critic_inputs: Any, masks: Tensor | None) -> Tensor:
        q = self.actor(inputs)
        values = losses.double_q_values(q, q, masks)
        if self.settings.compress_values:
            values = losses.expand_values(values)
        return values * self.reward_scale.value

    def _scale_values(self, factor: float) -> None:
        """Compressed values go about as the square root."""
        for network in (self.actor, self.target):
            network.scale_values(factor**0.5 if self.settings.compress_values else factor)

    def _learn(self, stack: Minibatch, lr: float) -> Iterator[tuple[Tensor, Tensor]]:
        """The target network's pass is made once for a whole stack, which is quicker."""
        parts = list(stack.split())
        with torch.no_grad():
            target_q = self.target(stack.inputs(self.target.memory)[1])
        for steps, values in zip(parts, target_q.chunk(len(parts)), strict=True):
            loss, mean, errors = self.step(steps, values, lr)
            steps.update_priorities(errors)
            self.updates += 1
            yield loss, mean

    def _gradient_step(self, steps: Minibatch, target_q: Tensor, lr: float) -> tuple[Tensor, ...]:
        """Gives the loss, the targets' mean before compression, and the errors."""
        settings, (obs, next_obs) = self.settings, steps.inputs(self.actor.memory)
        with torch.no_grad():
            selecting_q = self.actor(next_obs) if settings.double else target_q
            next_values = losses.double_q_values(selecting_q, target_q, steps.next_masks)
            if settings.compress_values:
                next_values = losses.expand_values(next_values)
            returns = steps.returns.addcmul(steps.discounts, next_values)
        q = self.actor(obs).gather(1, steps.samples.long()).squeeze(1)
        if not settings.compress_values:
            errors = q - returns
        elif settings.huber:
            errors = q - losses.compress_values(returns)
        else:
            errors = losses.compressed_errors(q, returns)
        loss = (losses.huber_losses(errors, settings.huber) * steps.weights).mean()
        self.optimizer.minimize(loss, lr)
        return loss.detach(), returns.mean(), errors.detach()
