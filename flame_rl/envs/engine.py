"""An engine steps a group of envs together. This is what all engines share."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flame_rl.envs.boundary import Boundary, Misfit, check_finite
from flame_rl.envs.spaces import Space
from flame_rl.envs.trees import Array, Tree
from flame_rl.errors import ContractError

EnvCall = tuple[str, list[Any], dict[str, Any]]
"""A method's name and its arguments."""


@dataclass(frozen=True)
class EnvOptions:
    """The training settings of these names, which say how envs are run."""

    engine: str = "auto"
    info_keys: tuple[str, ...] = ()
    step_timeout: float = 0.0
    env_retries: int = 0
    one_env: bool = False


class Outcome(NamedTuple):
    """One step of some slots, in new arrays. Nothing has been reset."""

    observations: Tree
    infos: dict[str, Array]
    rewards: Array
    terminated: Array
    truncated: Array
    failed: Sequence[int] = ()
    """Rows whose env failed and was rebuilt. Their values mean nothing, and they need a reset."""


class Engine(abc.ABC):
    """Steps only the slots that it is asked to, and checks what crosses the boundary."""

    kind: str
    size_matters = False
    """Whether a slot's bits may depend on how many slots there are."""

    def __init__(
        self, name: str, size: int, observation_space: Space, action_space: Space, limit: int
    ) -> None:
        self.name = name
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = Boundary(observation_space, "observation")
        self.actions = Boundary(action_space, "action")
        self.limit = limit
        """The env's own time limit, or 0 if none is known."""
        self.cap = 0
        """The step at which any episode is truncated, or 0."""
        self.upcoming: Callable[[int], list[int]] = lambda count: []
        """Gives the seeds that later resets will have, for an engine that can work ahead."""
        self.seeds = np.zeros(size, np.int64)
        self.elapsed = np.zeros(size, np.int64)

    def reset(self, slots: Array, seeds: Sequence[int]) -> tuple[Tree, dict[str, Array]]:
        """Starts an episode in each slot, and returns the observations and kept infos."""
        self.seeds[slots], self.elapsed[slots] = seeds, 0
        try:
            observations, infos = self._reset(slots, seeds)
            self.observations.check(observations)
        except Misfit as misfit:
            raise self.blame(slots[misfit.row], misfit) from None
        return observations, infos

    def step(self, slots: Array, actions: Tree) -> Outcome:
        elapsed = self.elapsed[slots] = self.elapsed[slots] + 1
        try:
            outcome = self._step(slots, actions)
            self.observations.check(outcome.observations)
            check_finite(outcome.rewards, "reward")
        except Misfit as misfit:
            raise self.blame(slots[misfit.row], misfit) from None
        if self.cap:
            outcome.truncated[elapsed >= self.cap] = True
        return outcome

    def out_of_time(self, slots: Array) -> Array:
        """Which slots have reached the env's own limit, for an engine that has no env to ask."""
        return self.elapsed[slots] >= (self.limit or np.inf)

    def moment(self, slot: int, ahead: int = 0) -> str:
        """Words for where a slot is. Steps count from 1."""
        step = self.elapsed[slot] + ahead
        when = f"step {step}" if step else "the reset"
        return f"{when} of the episode with seed {self.seeds[slot]}"

    def blame(self, slot: int, misfit: Misfit) -> ContractError:
        return ContractError(
            f"{self.name} broke the Gymnasium contract at {self.moment(slot)}: {misfit}. "
            "Mend the env, or correct it with a wrapper."
        )

    def take_failures(self) -> int:
        """How many envs have been rebuilt since this was last asked."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Frees whatever garbage collection would not."""

    @abc.abstractmethod
    def _reset(self, slots: Array, seeds: Sequence[int]) -> tuple[Tree, dict[str, Array]]: ...

    @abc.abstractmethod
    def _step(self, slots: Array, actions: Tree) -> Outcome: ...
