"""An engine steps a group of envs together. This is what all engines share."""

import abc
import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from flame_rl.envs.spec import EnvCall, EnvSpec
from flame_rl.errors import ContractError
from flame_rl.spaces import Array, Space, Tree
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, check_finite


class StepResult(NamedTuple):
    """One step of some slots, in new arrays. Nothing has been reset."""

    observations: Tree
    infos: dict[str, Array]
    rewards: Array
    terminated: Array
    truncated: Array
    failed: Sequence[int] = ()
    """Rows whose env failed or blew up. Their values mean nothing, and they need a reset."""
    whole_infos: Sequence[Any] = ()
    """If the envs give any: each row's `info`, at least where its episode has ended."""
    reward_terms: Mapping[str, Array] = {}
    """From a BatchedEnv: what the rewards are the sum of."""


class Engine(abc.ABC):
    """Steps a group of envs, each in a slot, and checks what they return against their spaces.

    A subclass is built as `Engine(spec, size, seed)`, and has `_reset` and `_step`.
    """

    kind: str
    """Names it in a run's first line."""
    size_matters = False
    """Whether a slot's bits may depend on how many slots there are."""
    gives_infos = False
    """Whether a batched one also gives the keys of `info` that the spec names."""
    reset_infos: Sequence[Any] = ({},)
    """Of the latest reset, whole, if the envs give any."""
    is_seedable = True
    """Whether any slot can be reset at any time, and then follows from its seed alone."""

    def __init__(
        self,
        spec: EnvSpec,
        size: int,
        observation_space: Space,
        action_space: Space,
        limit: int = 0,
    ) -> None:
        self.name = spec.name
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = SpaceChecker(observation_space, "observation")
        self.actions = SpaceChecker(action_space, "action")
        self.limit = limit or (spec.registration and spec.registration.max_episode_steps) or 0
        """The env's own time limit, or 0 if none is known."""
        self._failures = 0
        self.cap = 0
        """The step at which any episode is truncated, or 0."""
        self.calls: Sequence[EnvCall] = ()
        """All that `run.call_envs` has asked for so far."""
        self.seeds = np.zeros(size, np.int64)
        self.elapsed = np.zeros(size, np.int64)
        self.applied = np.zeros(size, np.int64)
        """How many of those each slot has had."""

    @classmethod
    def reproduces(cls, spec: EnvSpec) -> bool:
        """For one that stands in for stock envs: whether it is meant for this one."""
        return True

    @classmethod
    def difference(cls, spec: EnvSpec) -> str:
        """How it was seen to differ from that env, or ""."""
        return ""

    @classmethod
    def mirror(cls, spec: EnvSpec, slots: int) -> Self | None:
        """One that gives a user's loop all that the env would, bit for bit, with its `info`."""
        return None

    def catch_up(self, count: int) -> None:  # noqa: B027
        """Makes the first `count` calls now, if one object holds all the envs."""

    def set_params(self, params: dict[str, Any]) -> None:  # noqa: B027
        """Changes a BatchedEnv's parameters."""

    def share_generator(self, rng: np.random.Generator | None) -> None:  # noqa: B027
        """Has a BatchedEnv draw for all slots from this, or with None, from each episode's seed."""

    def can_reset(self, slots: Array) -> Array:
        """Which of these slots can start an episode now. Any other must sit out the next step."""
        return np.ones(len(slots), bool)

    def reset(self, slots: Array, seeds: Array) -> tuple[Tree, dict[str, Array]]:
        """Starts an episode in each slot, and returns the observations and kept infos."""
        self.seeds[slots], self.elapsed[slots] = seeds, 0
        try:
            observations, infos = self._reset(slots, seeds)
            self.observations.check(observations)
        except InvalidValue as invalid:
            raise self.blame(slots[invalid.row], invalid) from None
        return observations, infos

    def step(self, slots: Array, actions: Tree) -> StepResult:
        rows = slots if len(slots) < len(self.elapsed) else slice(None)  # A slice is quicker.
        self.elapsed[rows] += 1
        try:
            outcome = self._step(slots, actions)
            self.observations.check(outcome.observations)
            if not np.isfinite(outcome.rewards).all():
                for name, term in outcome.reward_terms.items():
                    check_finite(term, f"the reward term {name!r}")
                check_finite(outcome.rewards, "reward")
        except InvalidValue as invalid:
            raise self.blame(slots[invalid.row], invalid) from None
        self._failures += len(outcome.failed)
        if self.cap:
            outcome.truncated[self.elapsed[rows] >= self.cap] = True
        return outcome

    def out_of_time(self, slots: Array) -> Array:
        """Which slots have reached the env's own limit, for an engine that has no env to ask."""
        return self.elapsed[slots] >= (self.limit or np.inf)

    def moment(self, slot: int, ahead: int = 0) -> str:
        """Words for where a slot is. Steps count from 1."""
        step = self.elapsed[slot] + ahead
        when = f"step {step}" if step else "the reset"
        return f"{when} of the episode with seed {self.seeds[slot]}"

    def blame(self, slot: int, invalid: InvalidValue) -> ContractError:
        return ContractError(
            f"{self.name} broke the Gymnasium contract at {self.moment(slot)}: {invalid}. "
            "Fix the env, or correct it with a wrapper."
        )

    def take_failures(self) -> int:
        """How many steps have failed since this was last asked."""
        failures, self._failures = self._failures, 0
        return failures

    def close(self) -> None:  # noqa: B027
        """Frees whatever garbage collection would not."""

    @abc.abstractmethod
    def _reset(self, slots: Array, seeds: Array) -> tuple[Tree, dict[str, Array]]: ...

    @abc.abstractmethod
    def _step(self, slots: Array, actions: Tree) -> StepResult: ...


@contextlib.contextmanager
def mujoco_untimed() -> Iterator[None]:
    """Switches off MuJoCo's profiler, which takes up to a fifth of a small model's step.

    The Python bindings install a clock, and have no call that takes it out. The C library documents
    a null `mjcb_time` as the way. This changes only `MjData.timer`, and leaves a user's own clock.
    """
    mujoco = sys.modules.get("mujoco")
    clock = _clock() if mujoco and mujoco.get_mjcb_time() is None else None
    if clock is None:
        yield
        return
    before, clock.value = clock.value, None
    try:
        yield
    finally:
        clock.value = clock.value or before


@functools.cache
def _clock() -> ctypes.c_void_p | None:
    try:
        library = ctypes.CDLL(sys.modules["mujoco._functions"].__file__)
        return ctypes.c_void_p.in_dll(library, "mjcb_time")
    except (KeyError, OSError, ValueError):  # Another build, which is only slower for it.
        return None
