"""An algorithm whose gradient step reads values that `update` changes, and keeps its loss."""

from dataclasses import dataclass

import torch

import flame_rl
from flame_rl.algorithms.api import FlatAdam
from flame_rl.nn.step import is_tracing


class Annealed:
    @dataclass(frozen=True, kw_only=True)
    class Settings(flame_rl.Settings):
        hidden: tuple[int, ...] = ()

    def __init__(self, settings, task):
        self.actor = task.make_actor()
        self.optimizer = FlatAdam(self.actor.parameters())
        self.step = task.make_step(self.learn)

    def learn(self, inputs, samples):
        loss = -(self.actor(inputs, samples, None)[0] * self.weights).mean()
        self.optimizer.minimize(loss, self.lr)
        self.loss, self.was_traced = loss.detach(), is_tracing()

    def update(self, experience, progress):
        self.lr = 0.1 * (1 - progress)
        for _ in range(2):
            self.weights = torch.rand(8)
            self.step(experience.inputs[:8], experience.samples[:8])
        return {"loss": self.loss.item(), "was_traced": int(self.was_traced)}
