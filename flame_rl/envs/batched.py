"""The public `BatchedEnv`: many copies of an env, stepped together in array operations."""

import copy
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flame_rl.errors import InputError
from flame_rl.spaces import Array, Space, Tree
from flame_sdk.internal import suggest


class BatchedEnv:
    """Many copies of an env, written once over arrays that have a row for each copy.

    Subclass it, and give the class wherever an env goes. Write `reset`, `observe` and `step`, and
    usually `setup`. The array attributes are the envs' whole state, which checkpoints hold.

    Attributes:
        action_space: Of one env.
        observation_space: Of one env. If it is left out, it is read from `observe()`.
        max_episode_steps: Where episodes are truncated, or None.
        params: The task's parameters, with their defaults. `env_kwargs` set them, and
            `run.set_env_params` changes them.
        num_envs: How many copies there are. It is set before `setup`.
        xp: The array API namespace of the arrays: NumPy, or with `engine="device"`, torch's.
    """

    action_space: Space
    observation_space: Space
    max_episode_steps: int | None = None
    params: dict[str, Any] = {}  # noqa: RUF012
    num_envs: int
    xp: Any = np
    _draws: "Draws"
    _least_limit = 0
    _state_checksum = 0
    """A stored state fits only an env that has the same."""
    _rows_in_use: Array | None = None
    """A mask, unless it is all of them. A simulator may leave the others as they are."""
    _failed_rows: Array | None = None
    """A mask, if the step that is being taken has gone wrong in some. Their episodes are cut."""

    def __init__(self, **params: Any) -> None:
        self.params = self.params | checked_params(type(self).__name__, self.params, params)

    def setup(self) -> None:
        """Makes the arrays that hold the state. It is called once."""

    def reset(self, mask: Array) -> None:
        """Starts a new episode in each env where `mask` [num_envs] is true, and in no other."""
        raise NotImplementedError

    def observe(self) -> Tree:
        """An array with a row for each env, or a dict of those."""
        raise NotImplementedError

    def step(self, actions: Tree) -> tuple[Array | Mapping[str, Array], Array]:
        """Takes an action in each env, and returns the rewards and `terminated`, each [num_envs].

        The rewards may be a dict of terms, which are summed, and logged as `reward/NAME`.
        """
        raise NotImplementedError

    def render(self) -> Array | None:
        """For videos: a picture [height, width, 3] of the first env."""
        return None

    def zeros(self, *shape: int, dtype: Any = None) -> Array:
        """Zeros [num_envs, *shape]."""
        return self.xp.zeros((self.num_envs, *shape), dtype=dtype)  # type: ignore[no-any-return]

    def uniform(self, low: Any, high: Any, *shape: int) -> Array:
        """Random numbers [num_envs, *shape] from `low` to `high`, which broadcast to that."""
        return self._draws.uniform(low, high, shape)

    def normal(self, *shape: int) -> Array:
        """Standard normal numbers [num_envs, *shape]."""
        return self._draws.normal(shape)

    # A subclass that does more around the user's methods overrides these.

    def _run_setup(self) -> None:
        self.setup()

    def _run_reset(self, mask: Array) -> None:
        self.reset(mask)

    def _run_observe(self) -> Tree:
        return self.observe()

    def _run_checks(self) -> None:
        """Raises for a mistake that no result shows. It is called between rollouts."""

    def _run_close(self) -> None:
        pass


class Draws:
    """Where a BatchedEnv's random numbers come from.

    Fixed-length rollouts take all rows from one generator, which is quick. A whole episode has
    a generator of its own, so that it follows from its seed whatever is played beside it.

    Attributes:
        shared: The generator for all rows, or None if each has its own in `generators`.
        rows: Those that take a turn of their own generators. A reset spares the others'.
    """

    def __init__(self, size: int, shared: np.random.Generator) -> None:
        self.shared: np.random.Generator | None = shared
        self.generators = [shared] * size
        self.rows: Sequence[int] = range(size)

    def uniform(self, low: Any, high: Any, shape: tuple[int, ...]) -> Array:
        return low + np.subtract(high, low) * self._take("random", shape)  # type: ignore[no-any-return]

    def normal(self, shape: tuple[int, ...]) -> Array:
        return self._take("standard_normal", shape)

    def _take(self, distribution: str, shape: tuple[int, ...]) -> Array:
        size = (len(self.generators), *shape)
        if self.shared:
            return getattr(self.shared, distribution)(size)  # type: ignore[no-any-return]
        values = np.full(size, 0.5)
        for row in self.rows:
            values[row] = getattr(self.generators[row], distribution)(shape)
        return values


def checked_params(env: str, known: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the given values, each of which must suit one of an env's `known` parameters."""
    checked = {}
    for name, value in given.items():
        if name not in known:
            hint = suggest(name, known) if known else "Declare it in the class attribute params."
            raise InputError(f"{env} has no parameter {name!r}. {hint}")
        is_number = isinstance(value, numbers.Real) and not math.isnan(value)
        if isinstance(known[name], numbers.Real) and not is_number:
            raise InputError(
                f"{env}'s parameter {name} takes a value like {known[name]!r}, not {value!r:.60}."
            )
        is_array = isinstance(known[name], np.ndarray)
        checked[name] = np.array(value) if is_array else copy.deepcopy(value)
    return checked
