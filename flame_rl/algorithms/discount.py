"""A discount factor that suits the length of an env's episodes."""

from typing import Any

from flame_rl.algorithms.experience import Experience
from flame_rl.nn.collectives import gather

_LOWEST_GAMMA = 0.95
_HORIZONS_IN_AN_EPISODE = 2.0


class TimeLimitDiscount:
    """Lowers `gamma` so that its horizon, 1 / (1 - gamma), is half of the longest episode so far.

    A value that looks far past a time limit is mostly the critic's own guess, whose errors drown
    the advantages. An env whose episodes only terminate has no such limit, and keeps `gamma`.
    """

    def __init__(self) -> None:
        self._longest, self._has_terminated, self._has_truncated = 0, False, False

    def __call__(self, experience: Experience, gamma: float) -> float:
        """The discount factor for this iteration, which is at most `gamma`."""
        steps = experience._steps
        longest = int((steps.starts + steps.lengths).max())
        own = longest, bool(steps.terminated.any()), bool(steps.truncated.any())
        for length, terminated, truncated in gather("its episodes' lengths", own):
            self._longest = max(self._longest, length)
            self._has_terminated |= terminated
            self._has_truncated |= truncated
        if self._has_terminated and not self._has_truncated:
            return gamma
        return min(gamma, max(_LOWEST_GAMMA, 1 - _HORIZONS_IN_AN_EPISODE / self._longest))

    def state_dict(self) -> dict[str, Any]:
        endings = {"has_terminated": self._has_terminated, "has_truncated": self._has_truncated}
        return endings | {"longest": self._longest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_terminated, self._has_truncated = state["has_terminated"], state["has_truncated"]
        self._longest = state["longest"]
