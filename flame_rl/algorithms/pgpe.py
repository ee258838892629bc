"""Policy gradients with parameter-based exploration (Sehnke et al., 2010), which learns a
deviation for each weight. The centre moves by ClipUp (Toklu et al., 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flame_rl.algorithms import losses
from flame_rl.algorithms.api import Generation, PopulationSettings, Task, setting

_LARGEST_CHANGE = 0.2
"""Of a standard deviation in one generation, as a share of itself."""


def clip_up(velocity: Tensor, ascent: Tensor, lr: float, momentum: float, limit: float) -> Tensor:
    """The next velocity [weights]: a step of length `lr` along the ascent, up to a top speed."""
    tiny = torch.finfo(ascent.dtype).tiny
    velocity = momentum * velocity + lr * (ascent / ascent.norm().clamp(min=tiny))
    return velocity / (velocity.norm() / limit).clamp(min=1.0)  # type: ignore[no-any-return]


class PGPE:
    """Learns both the mean policy and the standard deviation of each weight."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(PopulationSettings):
        max_speed: float = setting(0.06, "The longest move of the centre in a generation.", 1e-9)
        step: float = setting(0.5, "The length of a step, as a multiple of max_speed.")
        radius: float = setting(
            5.0, "Candidates' first distance, as a multiple of max_speed.", 1e-9
        )
        momentum: float = setting(0.8, "The share of its velocity that the centre keeps.", 0, 1)
        sigma_lr: float = setting(0.1, "The learning rate of the standard deviations.")

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_mean_policy(0.0)
        self.weights = self.actor.flat_weights()
        deviation = settings.radius * settings.max_speed / len(self.weights) ** 0.5
        self.actor.spread = torch.full_like(self.weights, deviation)
        self.velocity = torch.zeros_like(self.weights)

    def update(self, generation: Generation, progress: float) -> dict[str, float]:
        settings = self.settings
        ranks = losses.centred_ranks(generation.fitness)
        spread = self.actor.spread
        ascent = spread * generation.combine(ranks[:, 0] - ranks[:, 1], spread)
        speed = settings.max_speed
        self.velocity = clip_up(
            self.velocity, ascent, settings.step * speed, settings.momentum, speed
        )
        self.weights += self.velocity
        # The pairs' mean ranks sum to 0, so the -1 in the gradient's (noise ** 2 - 1) drops out.
        widening = generation.combine(ranks.mean(axis=1), spread, power=2) / len(ranks)
        spread *= 1 + (settings.sigma_lr * widening).clamp(-_LARGEST_CHANGE, _LARGEST_CHANGE)
        return generation.metrics() | {"sigma_mean": spread.mean().item()}
