"""Connectors that change the rewards and the endings that the learner sees."""

import math
from collections.abc import Sequence

import numpy as np

from flame_rl.connectors.base import LearnerConnector
from flame_rl.data.batch import Batch
from flame_rl.data.episode import Episode
from flame_rl.errors import InputError
from flame_rl.spaces import Array


class ClipRewards(LearnerConnector):
    """Clips the rewards that are learned from."""

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not low <= high:
            raise InputError(f"ClipRewards needs low <= high, not {low} and {high}.")
        self._low, self._high = low, high

    def __call__(self, episodes: Sequence[Episode]) -> None:
        for rewards in _rewards(episodes):
            rewards.clip(self._low, self._high, out=rewards)


class ScaleRewards(LearnerConnector):
    """Multiplies the rewards that are learned from."""

    def __init__(self, factor: float) -> None:
        if not math.isfinite(factor):
            raise InputError(f"ScaleRewards needs a finite factor, not {factor}.")
        self._factor = factor

    def __call__(self, episodes: Sequence[Episode]) -> None:
        for rewards in _rewards(episodes):
            rewards *= self._factor


class EndAtLostLife(LearnerConnector):
    """Has learning take a fall in `info["lives"]` for a terminated episode. The game goes on."""

    def __call__(self, episodes: Sequence[Episode]) -> None:
        assert isinstance(episodes, Batch)
        if (lives := episodes.table["infos"].get("lives")) is None:
            raise InputError('EndAtLostLife reads info["lives"]. Put lives in info_keys.')
        rows = episodes.step_rows
        episodes.terminate_at(rows[np.flatnonzero(lives[rows + 1] < lives[rows])] + 1)


def _rewards(episodes: Sequence[Episode]) -> list[Array]:
    if isinstance(episodes, Batch):
        return [episodes.table["rewards"]]
    return [episode.rewards for episode in episodes]
