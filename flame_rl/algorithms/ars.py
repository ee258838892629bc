"""Augmented random search (Mania et al., 2018), in its form V2-t."""

from dataclasses import dataclass

import numpy as np

from flame_rl.algorithms.generation import Generation, PopulationSettings, make_centre
from flame_rl.algorithms.settings import setting
from flame_rl.algorithms.task import Task
from flame_rl.envs.trees import Array
from flame_rl.errors import InputError
from flame_rl.networks.adam import flatten


def shares_of_best(fitness: Array, top: int) -> Array:
    """[directions]: for the `top` best of fitness [directions, 2], the gap between each pair over
    `top` times the deviation of those kept. It is 0 for the rest, and if all kept are equal."""
    kept, shares = np.argsort(-fitness.max(axis=1), kind="stable")[:top], np.zeros(len(fitness))
    if deviation := fitness[kept].std():
        shares[kept] = (fitness[kept, 0] - fitness[kept, 1]) / (top * deviation)
    return shares


class ARS:
    @dataclass(frozen=True, kw_only=True)
    class Settings(PopulationSettings):
        lr: float = setting(0.02, "The step size.")
        sigma: float = setting(0.03, "The deviation of candidates' weights.", 1e-9)
        top: int = setting(4, "The best directions that are kept, of population / 2.", 1)

        def __post_init__(self) -> None:
            super().__post_init__()
            if 2 * self.top > self.population:
                raise InputError(
                    f"A population of {self.population} has {self.population // 2} directions, so "
                    f"top cannot be {self.top}. Lower top, or raise population."
                )

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = make_centre(task, settings.sigma)
        self.weights = flatten(list(self.actor.parameters()))

    def update(self, generation: Generation, progress: float) -> dict[str, float]:
        shares = shares_of_best(generation.fitness, self.settings.top)
        self.weights += self.settings.lr * generation.combine(shares, self.weights)
        return generation.metrics()
