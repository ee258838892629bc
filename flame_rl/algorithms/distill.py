"""Policy distillation, as DAgger (Ross et al., 2011): a student acts, and a teacher corrects it.

The student meets its own mistakes, which a clone of the teacher's episodes never does. It may see
fewer keys than the teacher, and make up for them with a memory.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from flame_rl.algorithms.api import (
    Experience,
    FlatAdam,
    InputError,
    Sequences,
    SequenceSettings,
    Task,
    setting,
    take,
    value_at,
)


class Distill:
    """Trains an actor on the negative log-likelihood of the teacher's actions at its own steps."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(SequenceSettings):
        tolerates_lag: ClassVar[bool] = True
        _has_critic: ClassVar[bool] = False

        hidden: tuple[int, ...] = (128, 128)
        activation: Literal["tanh", "relu", "elu"] = "elu"
        teacher: Any = setting("", "The run folder, policy file or Policy to learn from.")
        lr: float | str = setting(
            2e-3, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        decay_lr: bool = setting(True, "Unless lr is a schedule, lower it linearly to 0.")
        epochs: int = setting(2, "Passes over each iteration's steps.", 1)
        minibatch: int = setting(256, "About the steps in a gradient step.", 1)
        min_std: float = setting(0.05, "The noise that the teacher is taken to have.", 1e-4)

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.critic_keys:
                raise InputError(
                    "distill has no critic. Leave critic_keys out, and give "
                    f"connectors=[HideKeys({[*self.critic_keys]})]."
                )

        def for_batched_env(
            self, observation_space: Any, steps: int, given: frozenset[str]
        ) -> dict[str, Any]:
            return {"envs": 64, "groups": 2, "horizon": 32}

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_actor(log_std=-1.0)
        self.teacher = task.make_teacher(settings.teacher)
        self.optimizer = FlatAdam(self.actor.parameters(), max_norm=10.0)
        self.step = task.make_step(self._gradient_step)

    def update(self, experience: Experience, progress: float) -> dict[str, float]:
        settings, memory, masks = self.settings, self.actor.memory, experience.masks
        lr = value_at(settings.lr, progress, decays=settings.decay_lr)
        targets = self.teacher.samples(experience)
        sequences = Sequences(experience, memory, settings.sequence) if memory else None
        count, losses = -(-experience.total_steps // settings.minibatch), []
        for _ in range(settings.epochs):
            for rows in experience.minibatches(count, sequences):
                if sequences:
                    (rows, inputs), weights = sequences.features(rows), None
                else:
                    rows, weights = self.step.padded(rows, settings.minibatch)
                    inputs = take(experience.inputs, rows)
                allowed = None if masks is None else masks[rows]
                losses.append(self.step(inputs, targets[rows], allowed, weights, lr))
        return {"policy_loss": torch.stack(losses).mean().item()}

    def _gradient_step(
        self, inputs: Any, targets: Tensor, masks: Any, weights: Tensor | None, lr: float
    ) -> Tensor:
        """`weights` leave out a minibatch's padding, if it has any."""
        losses = -self.actor.log_likelihood(inputs, targets, masks, self.settings.min_std)
        loss = (losses if weights is None else losses * weights).mean()
        self.optimizer.minimize(loss, lr)
        return loss.detach()
