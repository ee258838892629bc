"""Returns and advantages, as pure functions over pieces of episodes laid end to end."""

import math
from typing import Any

import numpy as np

from flame_rl.envs.trees import Array


def advantages(
    rewards: Array,
    values: Array,
    final_values: Array,
    lengths: Array,
    terminated: Array,
    gamma: float,
    lam: float,
) -> Array:
    """Generalized advantage estimates [steps] (Schulman et al., 2016, equation 16), in O(steps).

    Args:
        rewards: [steps]
        values: [steps], of the observations acted on.
        final_values: [pieces], of each piece's final observation.
        lengths: [pieces], each at least 1.
        terminated: [pieces]. These have no future; truncated and cut pieces bootstrap.
    """
    shapes = rewards.shape, values.shape, final_values.shape, terminated.shape
    if shapes != ((lengths.sum(),),) * 2 + (lengths.shape,) * 2 or not lengths.all():
        raise ValueError(f"Shapes {shapes} do not fit pieces of {lengths} steps.")
    lasts = np.cumsum(lengths) - 1
    following = np.roll(values, -1).astype(np.float64)
    following[lasts] = np.where(terminated, 0.0, final_values)
    decays = np.full(len(rewards), gamma * lam)
    decays[lasts] = 0.0
    errors = rewards + gamma * following - values
    total = 0.0
    backwards = zip(errors[::-1].tolist(), decays[::-1].tolist(), strict=True)
    return np.array([total := error + decay * total for error, decay in backwards][::-1])


def standardize(values: Array) -> Array:
    """Zero mean and unit deviation. Values that do not vary become zeros."""
    centred = values - values.mean()
    deviation = centred.std()
    return centred / deviation if deviation > 1e-9 * abs(values).max() else np.zeros_like(values)


class ReturnScale:
    """The root mean square of all returns so far. A critic learns returns divided by it."""

    def __init__(self) -> None:
        self._count, self._mean_square = 0, 0.0

    @property
    def value(self) -> float:
        return math.sqrt(self._mean_square) or 1.0

    def update(self, returns: Array) -> None:
        self._count += len(returns)
        gap = float(np.square(returns).mean()) - self._mean_square
        self._mean_square += gap * len(returns) / self._count

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "mean_square": self._mean_square}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._mean_square = state["count"], state["mean_square"]
