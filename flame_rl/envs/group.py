"""Hosts a group's envs, of one agent or of many: in this process, or each in a subprocess."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flame_rl.envs.indices import building
from flame_rl.envs.spec import EnvCall, EnvSpec, close_env
from flame_rl.envs.subprocess_env import SubprocessEnv
from flame_rl.envs.wrappers import call_method
from flame_rl.seeding import derive, isolated


class EnvGroup:
    """One live env for each slot, built from seeds of its own.

    Args:
        key: With a slot's number, it seeds the global generators while that env is built.
        make: Builds an env in place of `spec.make`.
        first_index: What `env_index` tells the first slot's env.
        inherited: A group whose live envs fill the first slots. It is left with none.
    """

    size_matters, is_seedable = False, True

    def __init__(
        self,
        spec: EnvSpec,
        size: int,
        key: Sequence[int],
        make: Callable[[], Any] | None = None,
        first_index: int = 0,
        inherited: "EnvGroup | None" = None,
    ) -> None:
        self.envs: list[Any] = []
        self.calls: Sequence[EnvCall] = ()
        """Every call made on the envs so far. A slot catches up before its next reset."""
        self.applied = np.zeros(size, np.int64)
        """How many of those each slot's env has had."""
        self.is_batched = make is not None
        self._in_subprocesses, self._has_asked = spec.needs_subprocess, False
        self._mask_keys = spec.mask_keys
        try:
            if inherited:
                self._inherit(inherited, spec)
            for slot in range(len(self.envs), size):
                if self._in_subprocesses:
                    self.envs.append(SubprocessEnv(spec, derive(*key, slot), first_index + slot))
                elif make:
                    self.envs.append(make())
                else:
                    with isolated(derive(*key, slot)), building(first_index + slot) as build:
                        self.envs.append(spec.make())
                    self._has_asked |= build.has_asked
        except BaseException:
            self.close()
            raise

    def _inherit(self, other: "EnvGroup", spec: EnvSpec) -> None:
        self.envs, other.envs = other.envs, []
        self.applied[: len(self.envs)], self._has_asked = other.applied, other._has_asked
        for env in self.envs if spec.mask_keys != other._mask_keys else ():
            if self._in_subprocesses:
                env._follow(spec)
            else:
                spec.expose_masks(env)

    @property
    def asks_for_index(self) -> bool:
        """Whether its envs called `env_index` as they were built."""
        return bool(self.envs[0]._has_asked if self._in_subprocesses else self._has_asked)

    def make_calls(self, slot: int, count: int | None = None) -> None:
        """Makes the calls that a slot's env has missed, or those among the first `count`."""
        for call in self.calls[self.applied[slot] : count]:
            try:
                self._call(slot, call)
            except Exception as error:
                error.add_note(
                    f"In {call[0]}, which run.call_envs asked for. If that call has been "
                    "checkpointed, a resume makes it again: have the method accept or ignore it."
                )
                raise
            self.applied[slot] += 1

    def _call(self, slot: int, call: EnvCall) -> None:
        if self._in_subprocesses:
            self.envs[slot].call_method(*call)
        else:
            call_method(self.envs[slot], *call)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        """`function(env)` for the first slot, in the process that holds that env."""
        return (
            self.envs[0]._insist("apply", function)
            if self._in_subprocesses
            else function(self.envs[0])
        )

    def take_failures(self) -> int:
        """How many envs have been rebuilt since this was last asked."""
        return sum(env.take_failures() for env in self.envs) if self._in_subprocesses else 0

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # One that raises does not keep the rest open.
            while self.envs:
                closing.callback(close_env, self.envs.pop())
