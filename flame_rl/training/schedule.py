"""Cuts an iteration's collection into groups. The settings alone decide how."""

import dataclasses
import itertools
from collections.abc import Sequence

from flame_rl.algorithms.generation import PopulationSettings
from flame_rl.algorithms.settings import Settings
from flame_rl.rollout.orders import Lineup, Order, Probe
from flame_rl.seeding import Purpose
from flame_rl.training.collection import step_cap

_WITHOUT_END = 2**62


class Schedule:
    def __init__(self, settings: Settings, seed: int, probe: Probe, own_loop: bool) -> None:
        self.settings, self.seed, self._own_loop = settings, seed, own_loop
        self._horizon = 0 if own_loop or probe.agents else settings.horizon
        self._parts, self._episodes_each = settings.episodes_per_iteration, 1
        """What groups share out: episodes, or directions with the episodes of their candidates."""
        if isinstance(settings, PopulationSettings):
            self._parts = settings.population // 2
            self._episodes_each = 2 * settings.episodes_per_candidate
        most = _WITHOUT_END if self._horizon else self._parts
        self.envs = min(settings.envs, most * self._episodes_each)
        self.groups = min(self.envs, most, self.envs if settings.one_env else settings.groups)
        self.envs = self.groups if settings.one_env else self.envs
        self._cap = settings.max_episode_steps
        if not self._horizon:
            self._cap = step_cap(self._cap, probe)

    def orders(self, iteration: int, lineups: Sequence[Lineup] = ()) -> list[Order]:
        """For the iteration that follows `iteration` finished ones."""
        bounds = itertools.pairwise(itertools.accumulate(self._shares(self._parts), initial=0))
        return [
            self._order(iteration, group, slots, range(*next(bounds)), lineups)
            for group, slots in enumerate(self._shares(self.envs))
        ]

    def _order(
        self, iteration: int, group: int, slots: int, parts: range, lineups: Sequence[Lineup]
    ) -> Order:
        before = iteration * self._parts
        episodes = range(before + parts.start, before + parts.stop)
        order = Order(
            "train",
            self.seed,
            Purpose.TRAINING,
            group,
            iteration,
            slots,
            range(group, _WITHOUT_END, self.groups) if self._horizon else episodes,
            self._horizon,
            self._cap,
            self.settings.recovery_steps,
            own_loop=self._own_loop,
            lineups=lineups[parts.start : parts.stop],
        )
        if not isinstance(self.settings, PopulationSettings):
            return order
        # Mirrored candidates meet the same episodes, so that luck cancels between them.
        each = self.settings.episodes_per_candidate
        numbers = [n * each + k for n in episodes for _ in range(2) for k in range(each)]
        return dataclasses.replace(order, episodes=numbers, directions=parts, returns_only=True)

    def _shares(self, total: int) -> list[int]:
        return [
            total // self.groups + (group < total % self.groups) for group in range(self.groups)
        ]
