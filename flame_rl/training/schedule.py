"""Cuts an iteration's collection into groups. The settings alone decide how."""

import itertools

from flame_rl.algorithms.settings import Settings
from flame_rl.rollout.orders import Order, Probe
from flame_rl.seeding import Purpose
from flame_rl.training.collection import step_cap

_WITHOUT_END = 2**62


class Schedule:
    def __init__(self, settings: Settings, seed: int, probe: Probe, own_loop: bool) -> None:
        self._settings, self._seed, self._own_loop = settings, seed, own_loop
        self._horizon = 0 if own_loop else settings.horizon
        self.envs = min(
            settings.envs, _WITHOUT_END if self._horizon else settings.episodes_per_iteration
        )
        self.groups = self.envs if settings.one_env else min(settings.groups, self.envs)
        self._cap = settings.max_episode_steps
        if not self._horizon:
            self._cap = step_cap(self._cap, probe)

    def orders(self, iteration: int) -> list[Order]:
        """For the iteration that follows `iteration` finished ones."""
        count = self._settings.episodes_per_iteration
        bounds = list(itertools.accumulate(self._shares(count), initial=iteration * count))
        return [
            Order(
                "train",
                self._seed,
                Purpose.TRAINING,
                group,
                iteration,
                slots,
                range(group, _WITHOUT_END, self.groups)
                if self._horizon
                else range(*bounds[group : group + 2]),
                self._horizon,
                self._cap,
                self._settings.recovery_steps,
                own_loop=self._own_loop,
            )
            for group, slots in enumerate(self._shares(self.envs))
        ]

    def _shares(self, total: int) -> list[int]:
        return [
            total // self.groups + (group < total % self.groups) for group in range(self.groups)
        ]
