"""Augmented random search (Mania et al., 2018), in its form V2-t."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flame_rl.algorithms.api import (
    Generation,
    InputError,
    PopulationSettings,
    Task,
    setting,
    value_at,
)


def shares_of_best(fitness: NDArray[Any], top: int) -> NDArray[Any]:
    """[directions]: for the `top` best of fitness [directions, 2], the gap between each pair over
    `top` times the standard deviation of those kept. It is 0 for the rest, or if all are equal."""
    kept, shares = np.argsort(-fitness.max(axis=1), kind="stable")[:top], np.zeros(len(fitness))
    if deviation := fitness[kept].std():
        shares[kept] = (fitness[kept, 0] - fitness[kept, 1]) / (top * deviation)
    return shares


class ARS:
    """Moves the mean policy along the best few directions."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(PopulationSettings):
        lr: float | str = setting(0.02, "The step size.", alias="learning_rate", scheduled=True)
        sigma: float = setting(
            0.03, "The standard deviation of candidates' weights.", 1e-9, alias="delta_std"
        )
        top: int = setting(
            4, "The best directions that are kept, of population / 2.", 1, alias="n_top"
        )

        def __post_init__(self) -> None:
            super().__post_init__()
            if 2 * self.top > self.population:
                raise InputError(
                    f"A population of {self.population} has {self.population // 2} directions, so "
                    f"top cannot be {self.top}. Lower top, or raise population."
                )

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_mean_policy(settings.sigma)
        self.weights = self.actor.flat_weights()

    def update(self, generation: Generation, progress: float) -> dict[str, float]:
        shares = shares_of_best(generation.fitness, self.settings.top)
        self.weights += value_at(self.settings.lr, progress) * generation.combine(
            shares, self.weights
        )
        return generation.metrics()
