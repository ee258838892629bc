"""Who beats whom, and ratings that sum it up."""

import math
from typing import Any

import numpy as np

from flame_rl.spaces import Array

_MEMORY = 200
"""The games of one pair that count. Earlier ones fade, since a trained policy changes."""


def share_kept(earlier: float, new: int, memory: int) -> float:
    """How much of the earlier games still counts, so that with the new they fit in the memory."""
    return min(1, max(0, memory - new) / max(earlier, 1))


class PayoffTable:
    """The wins and games of each pair of policies, in the order of `names`. A draw wins half."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._wins = self._games = np.zeros((0, 0))

    def register(self, names: list[str], parents: dict[str, str] | None = None) -> None:
        """Keeps just these. A new one starts with its parent's record, or with none."""
        if names == self.names:
            return
        places = {name: place for place, name in enumerate(self.names)}
        order = [places.get((parents or {}).get(name, name), -1) for name in names]
        self._wins, self._games = (
            np.pad(table, (0, 1))[np.ix_(order, order)] for table in (self._wins, self._games)
        )
        self.names = names

    def forget(self, name: str) -> None:
        place = self.names.index(name)
        for table in (self._wins, self._games):
            table[place] = table[:, place] = 0

    def record(self, name: str, other: str, wins: float, games: int) -> None:
        if name == other:
            return
        pair = self.names.index(name), self.names.index(other)
        kept = share_kept(self._games[pair], games, _MEMORY)
        self._games[pair] = self._games[pair[::-1]] = kept * self._games[pair] + games
        self._wins[pair] = kept * self._wins[pair] + wins
        self._wins[pair[::-1]] = self._games[pair] - self._wins[pair]

    def win_probs(self, name: str, others: list[str]) -> Array:
        """Of beating each, as if every pair had also drawn one game."""
        places = {name: place for place, name in enumerate(self.names)}
        pairs = places[name], [places[other] for other in others]
        return np.asarray((self._wins[pairs] + 0.5) / (self._games[pairs] + 1))

    def ratings(self) -> Array:
        """Bradley-Terry strengths on Elo's scale, by Newton's method. A weak prior centres them."""
        strengths, prior = np.zeros(len(self.names)), 0.1
        for _ in range(50):
            expected = 0.5 + 0.5 * np.tanh((strengths[:, None] - strengths) / 2)
            gradient = (self._wins - self._games * expected).sum(axis=1) - prior * strengths
            curvature = self._games * expected * (1 - expected)
            step = np.linalg.solve(np.diag(curvature.sum(axis=1) + prior) - curvature, gradient)
            strengths += step / max(1, abs(step).max())
            if abs(step).max() < 1e-4:
                break
        return 400 / math.log(10) * strengths

    def report(self) -> dict[str, Any]:
        rates = (self._wins / self._games.clip(min=1e-9)).round(3).astype(object)
        rates[self._games == 0] = None
        return {
            "policies": self.names,
            "ratings": self.ratings().round().tolist(),
            "win_rates": rates.tolist(),
            "games": self._games.round().astype(int).tolist(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names, "wins": self._wins, "games": self._games}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.names, self._wins, self._games = state["names"], state["wins"], state["games"]
