"""Evolution strategies (Salimans et al., 2017): mirrored sampling, centred ranks and Adam."""

from dataclasses import dataclass

from flame_rl.algorithms import losses
from flame_rl.algorithms.api import (
    FlatAdam,
    Generation,
    PopulationSettings,
    Task,
    setting,
    value_at,
)


class ES:
    """Moves the mean policy by Adam, along the rank-weighted directions."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(PopulationSettings):
        lr: float | str = setting(
            0.03, "Adam's learning rate.", alias="learning_rate", scheduled=True
        )
        sigma: float = setting(0.1, "The standard deviation of candidates' weights.", 1e-9)
        weight_decay: float = setting(0.005, "How hard weights are pulled to 0.")

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = task.make_mean_policy(settings.sigma)
        self.optimizer = FlatAdam(self.actor.parameters())

    def update(self, generation: Generation, progress: float) -> dict[str, float]:
        settings = self.settings
        ranks = losses.centred_ranks(generation.fitness)
        weights = self.actor.flat_weights()
        ascent = generation.combine(ranks[:, 0] - ranks[:, 1], weights) / ranks.size
        self.optimizer.step(
            settings.weight_decay * weights - ascent, value_at(settings.lr, progress)
        )
        return generation.metrics()
