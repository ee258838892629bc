"""The engine for any Gymnasium env: one env for each slot, stepped in turn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.envs.engine import Engine, StepResult
from flame_rl.envs.env_batch import REWARD_TERMS
from flame_rl.envs.games import has_agents
from flame_rl.envs.group import EnvGroup
from flame_rl.envs.spec import EnvSpec
from flame_rl.errors import ContractError, EnvFailure, InputError
from flame_rl.seeding import SpaceSeeder
from flame_rl.spaces import Array, Tree
from flame_rl.spaces.checks import InvalidValue, as_flag, as_reward
from flame_rl.spaces.infos import keep_infos
from flame_rl.spaces.trees import put, take

_FLOATS = (float, np.float64, np.float32, int)
_FLAGS = (bool, np.bool_)


class GymnasiumEngine(EnvGroup, Engine):
    """The engine for any Gymnasium env: a real env in each slot, stepped in turn."""

    kind = "gymnasium"

    def __init__(
        self, spec: EnvSpec, size: int, seed: int, inherited: EnvGroup | None = None
    ) -> None:
        EnvGroup.__init__(self, spec, size, [seed], inherited=inherited)
        self.info_keys = spec.info_keys
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self.handled: set[int] = set()
        """The slots whose env a user's loop has had in its hands."""
        self.params: dict[str, Any] = {}
        self.slot_params: list[dict[str, Any]] = [{}] * size
        """Those that each slot's env has been given."""
        try:
            if has_agents(first := self.envs[0]):
                raise InputError(f"{spec.name} has many agents. Give it to train or evaluate.")
            limit = getattr(getattr(first, "spec", None), "max_episode_steps", None) or 0
            applied = self.applied  # An inherited env has had calls.
            Engine.__init__(self, spec, size, first.observation_space, first.action_space, limit)
            self.applied = applied
            self._seeders = [SpaceSeeder(env) for env in self.envs]
        except BaseException:
            self.close()
            raise

    def set_params(self, params: dict[str, Any]) -> None:
        """Each env takes them at its next reset, so that an episode can be replayed."""
        self.params = params

    def update_env(self, slot: int) -> None:
        """Gives a slot's env the calls and the parameters that it lacks."""
        has_missed_calls = len(self.calls) > self.applied[slot]
        if has_missed_calls:
            self.make_calls(slot)
        if self.params and (has_missed_calls or self.slot_params[slot] != self.params):
            self._call(slot, ("set_env_params", [], self.params))
            self.slot_params[slot] = self.params

    def prepare(self, slot: int, seed: int) -> None:
        """Does what must come before a slot's reset."""
        self.update_env(slot)
        self._seeders[slot].seed(seed)

    def take_failures(self) -> int:
        """An env in a subprocess counts its own, which include those of its resets."""
        ours = Engine.take_failures(self)
        return EnvGroup.take_failures(self) if self._in_subprocesses else ours

    def keep(self, infos: Sequence[Any]) -> dict[str, Array]:
        """A column for each kept key of these infos."""
        return keep_infos(
            infos, self.info_keys, self._info_shapes, self.actions.tree, self._mask_keys
        )

    def _reset(self, slots: Array, seeds: Array) -> tuple[Tree, dict[str, Array]]:
        observations, infos = self.observations.zeros(len(slots)), []
        for row, (slot, seed) in enumerate(zip(slots.tolist(), seeds.tolist(), strict=True)):
            self.prepare(slot, seed)
            try:
                observation, info = unpack_reset(self.envs[slot].reset(seed=seed))
            except Exception as error:
                raise self.locate(error, slot) from error.__cause__
            self.observations.write(observations, row, observation)
            infos.append(info)
        self.reset_infos = infos
        return observations, self.keep(infos)

    def _step(self, slots: Array, actions: Tree) -> StepResult:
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
        columns = np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)
        return StepResult(
            observations, self.keep(infos), *columns, failed, infos, reward_terms_in(infos)
        )

    def locate(self, error: Exception, slot: int) -> Exception:
        """An env's error, made to say where it happened."""
        if isinstance(error, InvalidValue):
            return self.blame(slot, error)
        if isinstance(error, ContractError):
            return ContractError(f"At {self.moment(slot)}, {error}")
        if isinstance(error, TypeError) and "reset() got an unexpected keyword" in str(error):
            return self.blame(
                slot, InvalidValue("it must be `reset(self, *, seed=None, options=None)`")
            )
        if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
            return self.blame(slot, _old_step(4))  # A wrapper met it first.
        error.add_note(f"In {self.name}, at {self.moment(slot)}.")
        return error


def reward_terms_in(infos: Sequence[Any]) -> dict[str, Array]:
    """A column for each term that the single copies of a BatchedEnv have given."""
    given = [info[REWARD_TERMS] for info in infos if REWARD_TERMS in info]
    names = dict.fromkeys(name for terms in given for name in terms)
    return {name: np.array([terms.get(name, 0.0) for terms in given]) for name in names}


def unpack_reset(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InvalidValue(f"reset returned {result!r:.60}, not (observation, info)")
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
        raise InvalidValue(f"info is {info!r:.60}, not a dict")
    return observation, reward, terminated, truncated, info


def _old_step(count: int) -> InvalidValue:
    hint = "; the old Gym's `done` is now two flags" if count == 4 else ""
    return InvalidValue(
        f"step returned {count} value(s), not the five (observation, reward, terminated, "
        f"truncated, info){hint}"
    )
