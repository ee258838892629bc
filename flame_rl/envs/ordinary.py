"""The engine for any Gymnasium env: one env for each slot, stepped in turn."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.envs import factory as factories
from flame_rl.envs.boundary import Misfit, as_flag, as_reward, keep_infos
from flame_rl.envs.engine import Engine, EnvCall, EnvOptions, Outcome
from flame_rl.envs.factory import EnvFactory
from flame_rl.envs.hosted import EnvFailure, HostedEnv
from flame_rl.envs.space_seeds import SpaceSeeder
from flame_rl.envs.trees import Array, Tree, put, take
from flame_rl.errors import ContractError
from flame_rl.seeding import derive, isolated

_FLOATS = (float, np.float64, np.float32, int)
_FLAGS = (bool, np.bool_)


class OrdinaryEngine(Engine):
    kind = "gymnasium"

    def __init__(self, factory: EnvFactory, size: int, options: EnvOptions, seed: int) -> None:
        self.envs: list[Any] = []
        self.info_keys = options.info_keys
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self.calls: Sequence[EnvCall] = ()
        """Every call made on the envs so far. A slot catches up at its next reset."""
        self.applied = np.zeros(size, np.int64)
        self.handled: set[int] = set()
        """The slots whose env a user's loop has had in its hands."""
        self._hosted = bool(options.step_timeout or options.env_retries)
        try:
            for slot in range(size):
                if self._hosted:
                    self.envs.append(HostedEnv(factory, options, derive(seed, slot)))
                else:
                    with isolated(derive(seed, slot)):
                        self.envs.append(factory())
            first = self.envs[0]
            limit = getattr(getattr(first, "spec", None), "max_episode_steps", None) or 0
            super().__init__(factory.name, size, first.observation_space, first.action_space, limit)
            self._seeders = [SpaceSeeder(env) for env in self.envs]
        except BaseException:
            self.close()
            raise

    def catch_up(self, slot: int, count: int) -> None:
        """Makes the first `count` calls on a slot's env, less those that it has had."""
        for call in self.calls[self.applied[slot] : count]:
            if self._hosted:
                self.envs[slot].call_method(*call)
            else:
                factories.call_method(self.envs[slot], *call)
            self.applied[slot] += 1

    def prepare(self, slot: int, seed: int) -> None:
        """Does what must come before a slot's reset."""
        if self.calls:
            self.catch_up(slot, len(self.calls))
        self._seeders[slot].seed(seed)

    def keep(self, infos: Sequence[Any]) -> dict[str, Array]:
        """A column for each kept key of these infos."""
        return keep_infos(infos, self.info_keys, self._info_shapes)

    def take_failures(self) -> int:
        return sum(env.take_failures() for env in self.envs) if self._hosted else 0

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # One that raises does not keep the rest open.
            while self.envs:
                closing.callback(factories.close, self.envs.pop())

    def _reset(self, slots: Array, seeds: Sequence[int]) -> tuple[Tree, dict[str, Array]]:
        observations, infos = self.observations.zeros(len(slots)), []
        for row, (slot, seed) in enumerate(zip(slots.tolist(), seeds, strict=True)):
            self.prepare(slot, seed)
            try:
                observation, info = unpack_reset(self.envs[slot].reset(seed=seed))
            except Exception as error:
                raise self.locate(error, slot) from error.__cause__
            self.observations.write(observations, row, observation)
            infos.append(info)
        return observations, self.keep(infos)

    def _step(self, slots: Array, actions: Tree) -> Outcome:
        observations, write = self.observations.zeros(len(slots)), self.observations.write
        envs, results, failed = self.envs, [], []
        for row, (slot, action) in enumerate(
            zip(slots.tolist(), self.actions.split(actions), strict=True)
        ):
            try:
                result = unpack_step(envs[slot].step(action))
            except EnvFailure:
                failed.append(row)
                result = None, 0.0, False, False, {}
                put(observations, row, take(self.observations.placeholder, 0))
            except Exception as error:
                raise self.locate(error, slot) from error.__cause__
            else:
                write(observations, row, result[0])
            results.append(result)
        _, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return Outcome(
            observations,
            self.keep(infos),
            np.array(rewards, np.float64),
            np.array(terminated, bool),
            np.array(truncated, bool),
            failed,
        )

    def locate(self, error: Exception, slot: int) -> Exception:
        """An env's error, made to say where it happened."""
        if isinstance(error, Misfit):
            return self.blame(slot, error)
        if isinstance(error, ContractError):
            return ContractError(f"At {self.moment(slot)}, {error}")
        if isinstance(error, TypeError) and "reset() got an unexpected keyword" in str(error):
            return self.blame(slot, Misfit("it must be `reset(self, *, seed=None, options=None)`"))
        if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
            return self.blame(slot, _old_step(4))  # A wrapper met it first.
        error.add_note(f"In {self.name}, at {self.moment(slot)}.")
        return error


def unpack_reset(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise Misfit(f"reset returned {result!r:.60}, not (observation, info)")
    return result


def unpack_step(result: Any) -> tuple[Any, float, bool, bool, Any]:
    try:
        observation, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        raise _old_step(len(result) if isinstance(result, tuple | list) else 1) from None
    if type(reward) not in _FLOATS:
        reward = as_reward(reward)
    if type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
        terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
    if not isinstance(info, dict):
        raise Misfit(f"info is {info!r:.60}, not a dict")
    return observation, reward, terminated, truncated, info


def _old_step(count: int) -> Misfit:
    return Misfit(
        f"step returned {count} value(s), not the five (observation, reward, terminated, "
        "truncated, info)" + "; the old Gym's `done` is now two flags" * (count == 4)
    )
