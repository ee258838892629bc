"""Behaviour cloning (Pomerleau, 1991): the policy under which the data's actions are likeliest."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from flame_rl.algorithms.api import (
    Dataset,
    FlatAdam,
    Minibatch,
    OfflineSettings,
    Task,
    has_image,
    setting,
    value_at,
)


class BC:
    """Trains an actor alone, on the negative log-likelihood of recorded actions."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(OfflineSettings):
        held_out: float = 0.1
        actor: Literal["ppo", "sac"] = setting("ppo", "Whose actor it trains, for init= to start.")
        lr: float | str = setting(
            1e-3, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        decay_lr: bool = setting(True, "Unless lr is a schedule, lower it linearly to 0.")
        min_std: float = setting(0.1, "The noise that continuous actions are taken to have.", 1e-4)

        @classmethod
        def defaults(cls, observation_space: Any, action_space: Any) -> dict[str, Any]:
            return {"lr": 3e-4, "hidden": (64,)} if has_image(observation_space) else {}

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_actor() if settings.actor == "ppo" else task.make_squashed_actor()
        self.optimizer = FlatAdam(self.actor.parameters(), max_norm=10.0)
        self.step = task.make_step(self._gradient_step)

    def update(self, data: Dataset, progress: float) -> dict[str, float]:
        lr = value_at(self.settings.lr, progress, decays=self.settings.decay_lr)
        metrics = data.metrics(("policy_loss",), [self.step(x, lr) for x in data.minibatches()])
        with torch.no_grad():
            if held_out := [self._losses(steps) for steps in data.held_out()]:
                metrics["held_out_loss"] = torch.cat(held_out).mean().item()
        return metrics

    def _gradient_step(self, steps: Minibatch, lr: float) -> tuple[Tensor]:
        self.optimizer.minimize(loss := self._losses(steps).mean(), lr)
        return (loss.detach(),)

    def _losses(self, steps: Minibatch) -> Tensor:
        inputs = steps.inputs(self.actor.memory)[0]
        return -self.actor.log_likelihood(inputs, steps.samples, steps.masks, self.settings.min_std)
