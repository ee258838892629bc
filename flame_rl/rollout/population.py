"""Plays a generation's candidates side by side, each slot with weights of its own.

Candidates are never sent. Both ends make them from the centre weights and the run's seed.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from flame_rl.connectors.steps import Rows
from flame_rl.envs import trees
from flame_rl.envs.engine import Engine
from flame_rl.envs.trees import Array
from flame_rl.rollout.decider import Decider
from flame_rl.rollout.heads import Weights
from flame_rl.rollout.lockstep import Lockstep
from flame_rl.rollout.orders import Order, Result
from flame_rl.seeding import Purpose, derive


def noise(seed: int, generation: int, directions: Iterable[int], size: int) -> Array:
    """Standard normal numbers [directions, size]."""
    key = derive(seed, Purpose.MUTATION), generation
    rngs = (np.random.default_rng([*key, direction, 1]) for direction in directions)
    return np.array([rng.standard_normal(size, np.float32) for rng in rngs])


def candidates(actor: Weights, order: Order) -> Weights:
    """Each weight with a first axis for the candidates: a step along each direction, then back."""
    centre = {name: value for name, value in actor.items() if name != "spread"}
    sizes = [value.size for value in centre.values()]
    steps = actor["spread"] * noise(order.seed, order.call, order.directions, sum(sizes))
    mirrored = np.stack([steps, -steps], axis=1).reshape(-1, sum(sizes))
    parts = np.split(mirrored, np.cumsum(sizes)[:-1], axis=1)
    return {
        name: value + part.reshape(-1, *value.shape)
        for (name, value), part in zip(centre.items(), parts, strict=True)
    }


class Population(Lockstep):
    """The order's episodes are shared out evenly, in order, among its candidates."""

    def __init__(self, engine: Engine, decider: Decider, order: Order, actor: Weights) -> None:
        super().__init__(engine, decider, order, None)
        self._candidates = candidates(actor, order)
        self._episodes_each = len(order.episodes) // (2 * len(order.directions))

    def play_episodes(self) -> Result:
        result = super().play_episodes()
        assert result.batch is not None
        steps = Rows(result.batch, result.batch.step_rows)
        return dataclasses.replace(result, moments=self._decider.preprocessor.moments(steps))

    def _start(self, rows: Array) -> None:
        super()._start(rows)
        if len(rows):
            playing = self._pieces // self._episodes_each
            self._decider.load_actor(trees.take(self._candidates, playing))
