"""The three kinds of connector, and the steps that an observation connector reads."""

import abc
from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np

from flame_rl.data.episode import Episode
from flame_rl.errors import ContractError
from flame_rl.spaces import Array, Space, Tree, trees


class Connector(abc.ABC):
    """One stage of preprocessing. It is stored as its class, its arguments and its `state`.

    A built-in one that acts also has `_on_tensors(step)`: its work on a `TensorStep`.
    """

    state: dict[str, Any]
    """Arrays and numbers that are saved with the policy and sent to executors with its weights."""
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        connector = super().__new__(cls)
        connector.state, connector._arguments = {}, (args, kwargs)
        return connector

    def __init__(self) -> None:  # noqa: B027
        """Takes no arguments, so that one given by mistake is an error."""

    def __repr__(self) -> str:
        args, kwargs = self._arguments
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return f"{type(self).__name__}({', '.join(shown)})"


class ObservationConnector(Connector):
    """Env to policy. The same call serves collection, learning and a loaded policy."""

    lookback = 0
    """How many steps back it reads."""

    def setup(self, observation_space: Space, action_space: Space) -> Space:
        """Called once, with the space of its input. Returns the space of its output."""
        return observation_space

    @abc.abstractmethod
    def __call__(self, steps: "Steps") -> Tree:
        """A batch of observations. It must not change `state`, or remember earlier calls."""

    def update(self, steps: "Steps") -> None:
        """Called in the trainer after each iteration, with its steps. This may change `state`."""


class ActionConnector(Connector):
    """Policy to env. It gets a batch shaped like the action space, with Boxes as floats."""

    def setup(self, action_space: Space) -> None:
        """Called once."""

    @abc.abstractmethod
    def __call__(self, actions: Tree) -> Tree:
        """A batch of actions, of the same shapes. It must not change `state`."""


class LearnerConnector(Connector):
    """Before learning. Returns in the metrics, and the callbacks' episodes, stay as collected."""

    @abc.abstractmethod
    def __call__(self, episodes: Sequence[Episode]) -> None:
        """Rewrites an iteration's episodes through their `set_*` calls. It may change `state`."""


class StepReader(Protocol):
    """Raw experience: a policy's recent history while it acts, or a table when it learns."""

    @property
    def elapsed(self) -> Array: ...

    def read(self, column: str, back: int) -> Tree:
        """A column `back` steps ago, or at the episode's start if that is later."""


class CopyingReader:
    """A StepReader whose reader cannot spoil the record by writing to what it reads."""

    def __init__(self, source: StepReader) -> None:
        self._source, self.elapsed = source, source.elapsed

    def read(self, column: str, back: int) -> Tree:
        return trees.copy(self._source.read(column, back))


class Steps:
    """An observation connector's view of some steps, and of those before them.

    Each method gives a row for each step, and none reads across an episode's start.
    """

    __slots__ = ("_before", "_reach", "_shift", "_source")

    def __init__(
        self, source: StepReader, before: Sequence[ObservationConnector], reach: int, shift: int = 0
    ) -> None:
        self._source, self._before, self._reach, self._shift = source, before, reach, shift

    def __len__(self) -> int:
        return len(self._source.elapsed)

    @property
    def elapsed(self) -> Array:
        """How many steps each episode has taken."""
        return np.asarray(np.maximum(self._source.elapsed - self._shift, 0))

    def observations(self, back: int = 0) -> Tree:
        """What the connectors before this one give. Before the start, the first observation."""
        shift = self._shifted(back, 0) if back else self._shift
        if not self._before:
            return self._source.read("observations", shift)
        last = self._before[-1]
        return last(Steps(self._source, self._before[:-1], last.lookback, shift))

    def infos(self, back: int = 0) -> dict[str, Array]:
        """The kept info keys that came with the observations."""
        return self._source.read("infos", self._shifted(back, 0))  # type: ignore[no-any-return]

    def actions(self, back: int = 1) -> Tree:
        """An earlier action, as the env got it. Before the start, zeros."""
        return self._earlier("actions", back)

    def rewards(self, back: int = 1) -> Array:
        """An earlier reward, as the env gave it. Before the start, 0."""
        return self._earlier("rewards", back)  # type: ignore[no-any-return]

    def _earlier(self, column: str, back: int) -> Tree:
        values = self._source.read(column, self._shifted(back, 1))
        return trees.where(self.elapsed >= back, values, trees.zeros_like(values, len(self)))

    def _shifted(self, back: int, least: int) -> int:
        if not least <= back <= self._reach:
            raise ContractError(
                f"A connector with lookback = {self._reach} read {back} step(s) back. Read at "
                f"least {least} back, and set its `lookback` to the furthest that it reads."
            )
        return self._shift + back
