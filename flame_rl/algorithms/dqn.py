"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016).

With a memory it is R2D2 (Kapturowski et al., 2019): the same loss, on replayed sequences.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.replayed import Minibatch, Replayer, ReplaySettings
from flame_rl.algorithms.settings import setting
from flame_rl.algorithms.task import Task
from flame_rl.envs.spaces import Space, has_image
from flame_rl.envs.trees import Tree
from flame_rl.errors import InputError
from flame_rl.networks.action_values import QNetwork, frozen_copy
from flame_rl.networks.adam import FlatAdam
from flame_rl.rollout.layout import ActionLayout

_SLOPE = 1e-3


def best_values(choosing: Tensor, valuing: Tensor, masks: Tensor | None) -> Tensor:
    """[n]: what `valuing` [n, choices] gives the allowed choice that `choosing` rates highest."""
    allowed = choosing if masks is None else choosing.where(masks, -torch.inf)
    return valuing.gather(1, allowed.argmax(dim=1, keepdim=True)).squeeze(1)


def huber_slopes(errors: Tensor, threshold: float) -> Tensor:
    """[n]: of a loss that is half the square, and linear beyond any threshold."""
    return errors.clamp(-threshold, threshold) if threshold else errors


def compress(values: Tensor) -> Tensor:
    """About the signed square root (Pohlen et al., 2018), which suits rewards of any scale."""
    return values.sign() * ((values.abs() + 1).sqrt() - 1) + _SLOPE * values


def expand(values: Tensor) -> Tensor:
    """The inverse of `compress`, in a form that loses no digits."""
    shifted = values.abs() + 1 + _SLOPE
    root = 2 * shifted / (1 + (1 + 4 * _SLOPE * shifted).sqrt())
    return values.sign() * (root.square() - 1)


class DQN:
    @dataclass(frozen=True, kw_only=True)
    class Settings(ReplaySettings):
        envs: int = 8
        groups: int = 2
        horizon: int = 16
        n_step: int = 5
        lr: float = setting(1e-3, "Adam's learning rate.")
        decay_lr: bool = setting(True, "Lower the rate linearly to 0 over the run.")
        double: bool = setting(True, "Choose the next action by the network being trained.")
        dueling: bool = setting(True, "Learn a value and advantages apart.")
        compress_values: bool = setting(True, "Learn about the square roots of the values.")
        huber: float = setting(1.0, "Errors beyond this count linearly; 0 squares them all.")
        target_every: int = setting(100, "Gradient steps between copies to the target.", 1)
        epsilon: float = setting(0.02, "The chance of a random action, in the end.", 0, 1)
        explore_for: float = setting(0.2, "The share of the run in which it falls from 1.", 0, 1)
        max_grad_norm: float = setting(10.0, "Gradients are scaled down to this; 0 is never.")

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.critic_keys:
                raise InputError("DQN acts by its critic, so critic_keys does not apply. Use sac.")

        @classmethod
        def defaults(cls, observation_space: Space, action_space: Space) -> dict[str, Any]:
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
        outputs = task._layout.choices + settings.dueling
        form = settings.dueling, task._builder is None
        self.actor = task._make_policy(QNetwork, "greedy", outputs, 0.1, *form)
        self.target = frozen_copy(self.actor)
        self.optimizer = FlatAdam(self.actor.parameters(), settings.max_grad_norm)
        self.replay = Replayer(settings, task)
        self.updates = 0

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings = self.settings
        rate = settings.lr * (1 - progress if settings.decay_lr else 1)
        every = settings.target_every
        figures: list[tuple[Tensor, ...]] = []
        for stack in self.replay.stacks(experience, progress, lambda: every - self.updates % every):
            if self.updates % every == 0:
                self.target.load_state_dict(self.actor.state_dict())
            figures += self._learn(stack, rate)
        unexplored = max(0, 1 - progress / settings.explore_for) if settings.explore_for else 0
        epsilon = settings.epsilon + (1 - settings.epsilon) * unexplored
        self.actor.epsilon.fill_(epsilon)
        return self.replay.report(("value_loss", "value_mean"), figures) | {"epsilon": epsilon}

    def _learn(self, stack: Minibatch, rate: float) -> Iterator[tuple[Tensor, Tensor]]:
        """What the target network alone decides is worked out once for a whole stack."""
        parts = list(stack.split())
        with torch.no_grad():
            valuing = self.target(stack.seen_through(self.target.memory)[1])
        if self.settings.double:
            for steps, values in zip(parts, valuing.chunk(len(parts)), strict=True):
                now, later = steps.seen_through(self.actor.memory)
                with torch.no_grad():
                    targets, mean = self._targets(steps, self.actor(later), values)
                yield self._descend(steps, now, targets, rate), mean
        else:
            all_targets, mean = self._targets(stack, valuing, valuing)
            for steps, targets in zip(parts, all_targets.chunk(len(parts)), strict=True):
                now = steps.seen_through(self.actor.memory)[0]
                yield self._descend(steps, now, targets, rate), mean

    def _descend(self, steps: Minibatch, now: Tree, targets: Tensor, rate: float) -> Tensor:
        self.updates += 1
        values, gradient = self.actor.chosen(now, steps.samples.long(), self.optimizer)
        errors = values - targets
        slopes = huber_slopes(errors, self.settings.huber)
        weighted = slopes * (steps.weights * (1 / len(errors)))
        self.optimizer.step(gradient(weighted), rate)
        steps.reprioritize(errors)
        return errors.sub(slopes, alpha=0.5).dot(weighted)

    def _targets(
        self, steps: Minibatch, choosing: Tensor, valuing: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The targets in the network's units, and their mean in units of reward."""
        settings = self.settings
        futures = best_values(choosing, valuing, steps.later_masks)
        futures = expand(futures) if settings.compress_values else futures
        targets = steps.returns.addcmul(steps.discounts, futures)
        return compress(targets) if settings.compress_values else targets, targets.mean()


class R2D2(DQN):
    """DQN, with other defaults."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(DQN.Settings):
        memory: Literal["none", "gru", "lstm"] = "lstm"
        hidden: tuple[int, ...] = (64,)
        minibatch: int = 256
        prioritized: bool = True
