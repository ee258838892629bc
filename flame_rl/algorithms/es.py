"""Evolution strategies (Salimans et al., 2017): mirrored sampling, centred ranks and Adam."""

from dataclasses import dataclass

from flame_rl.algorithms.generation import Generation, PopulationSettings, make_centre
from flame_rl.algorithms.settings import setting
from flame_rl.algorithms.task import Task
from flame_rl.networks.adam import FlatAdam


class ES:
    @dataclass(frozen=True, kw_only=True)
    class Settings(PopulationSettings):
        lr: float = setting(0.03, "Adam's learning rate.")
        sigma: float = setting(0.1, "The deviation of candidates' weights.", 1e-9)
        weight_decay: float = setting(0.005, "How hard weights are pulled to 0.")

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.actor = make_centre(task, settings.sigma)
        self.optimizer = FlatAdam(self.actor.parameters())

    def update(self, generation: Generation, progress: float) -> dict[str, float]:
        settings, ranks, weights = self.settings, generation.ranks(), self.optimizer.flat
        ascent = generation.combine(ranks[:, 0] - ranks[:, 1], weights) / ranks.size
        self.optimizer.step(settings.weight_decay * weights - ascent, settings.lr)
        return generation.metrics()
