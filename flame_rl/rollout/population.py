"""An evolution strategy's candidates, and the collector that plays them."""

from collections.abc import Iterable

import numpy as np

from flame_rl.envs.engine import Engine
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng, Weights
from flame_rl.rollout.collectors import EpisodeCollector
from flame_rl.rollout.request import RolloutRequest
from flame_rl.seeding import Purpose, derive
from flame_rl.spaces import Array, trees


def search_noise(seed: int, generation: int, directions: Iterable[int], size: int) -> Array:
    """Standard normal directions [directions, size]. Driver and executors each make their own."""
    key = derive(seed, Purpose.MUTATION), generation
    rngs = (np.random.default_rng([*key, direction, 1]) for direction in directions)
    return np.array([rng.standard_normal(size, np.float32) for rng in rngs])


def _candidates(actor: Weights, request: RolloutRequest) -> Weights:
    """Each weight with a first axis for the candidates: a step along each direction, then back."""
    centre = {name: value for name, value in actor.items() if name != "spread"}
    sizes = [value.size for value in centre.values()]
    steps = actor["spread"] * search_noise(
        request.seed, request.iteration, request.directions, sum(sizes)
    )
    mirrored = np.stack([steps, -steps], axis=1).reshape(-1, sum(sizes))
    parts = np.split(mirrored, np.cumsum(sizes)[:-1], axis=1)
    return {
        name: value + part.reshape(-1, *value.shape)
        for (name, value), part in zip(centre.items(), parts, strict=True)
    }


class PopulationCollector(EpisodeCollector):
    """Plays a generation's candidates side by side, each slot with weights of its own.

    The request's episodes are shared out evenly, in order, among its candidates.
    """

    def __init__(
        self, engine: Engine, policy: BatchedPolicy, request: RolloutRequest, rng: Rng
    ) -> None:
        super().__init__(engine, policy, request, None)
        self._candidates = _candidates(policy.actor_weights, request)
        self._episodes_each = len(request.episodes) // (2 * len(request.directions))

    def _start(self, rows: Array) -> None:
        super()._start(rows)
        playing = self._pieces // self._episodes_each
        self._policy.load_actor(trees.take(self._candidates, playing))
