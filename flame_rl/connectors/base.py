"""The three kinds of connector."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from flame_rl.envs.spaces import Space
from flame_rl.envs.trees import Tree
from flame_rl.episodes.episode import Episode

if TYPE_CHECKING:
    from flame_rl.connectors.steps import Steps


class Connector(abc.ABC):
    """It is stored as its class and the arguments that built it, with its `state`."""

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
