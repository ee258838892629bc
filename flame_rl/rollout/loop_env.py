"""The env and the policy that a user's `collect_episode` is given.

A batched engine may answer the loop's `env.step`. A loop must step with the action that the policy
gave, so the engine takes that step for the whole group beforehand. A loop that does anything else
with its env gets the real one, brought to the same point by replay.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any, Self

import greenlet
import gymnasium
import numpy as np

from flame_rl.envs.engine import Engine
from flame_rl.envs.env_batch import REWARD_TERMS
from flame_rl.envs.gymnasium_engine import GymnasiumEngine, unpack_reset, unpack_step
from flame_rl.envs.spec import EnvSpec
from flame_rl.envs.subprocess_env import SubprocessEnv
from flame_rl.errors import ContractError, EnvFailure
from flame_rl.spaces import Array, Tree, trees


class EnvProxy:
    """What a loop gets as its `env`: the real one in all but `reset`, `step` and `close`."""

    __slots__ = ("_loop_env", "reset", "step")

    def __init__(self, env: "LoopEnv") -> None:
        self._loop_env, self.reset, self.step = env, env.reset, env.step

    def close(self, *_: object) -> None:
        """The env serves later episodes."""

    __exit__ = close

    def __enter__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop_env.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._loop_env.env, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._loop_env.env, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        env = self._loop_env.env
        return gymnasium.Env if type(env) is SubprocessEnv else type(env)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is that of the real env, whose steps are no part of the episode."""
        return copy.copy, (self._loop_env.env,)

    def __dir__(self) -> list[str]:
        return dir(self._loop_env.env)

    def __repr__(self) -> str:
        return repr(self._loop_env.env)

    def __str__(self) -> str:
        return str(self._loop_env.env)


class LoopEnv:
    """A slot's env for one episode. It checks results, and applies the step cap."""

    def __init__(self, engine: GymnasiumEngine, slot: int, seed: int) -> None:
        self._engine, self._slot, self._cap = engine, slot, engine.cap
        self._nested = engine.observations.is_nested
        self._seed: int | None = seed
        self._own_seed = seed
        self._steps = 0
        self._failed = False
        self._last: tuple[Any, ...] = (None, 0.0, False, False, {})
        engine.seeds[slot] = seed
        self._take_env()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The first reset has the episode's seed, even if the loop does not pass it."""
        env = self.env  # First, since a subclass may have to bring it up to date.
        seed, self._seed, self._steps = self._seed if seed is None else seed, None, 0
        extra = {} if options is None else {"options": options}
        try:
            observation, info = unpack_reset(env.reset(seed=seed, **extra))
        except Exception as error:
            raise self._locate(error) from error.__cause__
        observation = self._engine.observations.with_tuples(observation)
        self._last = observation, 0.0, False, False, info
        return observation, info

    def step(self, action: Any) -> Any:
        self._steps += 1
        try:
            if self._failed:
                raise EnvFailure
            last = self._last = unpack_step(self.env.step(action))
        except EnvFailure:  # The loop is made to end, and this step is dropped afterwards.
            self._engine._failures += not self._failed
            self._failed = True
            return self._last[0], 0.0, False, True, self._last[4]
        except Exception as error:
            raise self._locate(error) from error.__cause__
        if self._nested:
            last = self._last = (self._engine.observations.with_tuples(last[0]), *last[1:])
        return last if self._steps < self._cap else (*last[:3], True, last[4])

    def _take_env(self) -> None:
        self._engine.prepare(self._slot, self._own_seed)
        self.env = self._engine.envs[self._slot]

    def _locate(self, error: Exception) -> Exception:
        self._engine.elapsed[self._slot] = self._steps
        return self._engine.locate(error, self._slot)


class LoopPolicy:
    """`act` hands its observation to the collector, and waits for the whole group's actions."""

    def __init__(self, env: LoopEnv, takes_masks: bool) -> None:
        self.action_space = env._engine.action_space
        self.observation_space = env._engine.observation_space
        self._env, self._takes_masks = env, takes_masks
        self._collector = greenlet.getcurrent()
        self._info: Mapping[str, Any] | None = None

    def act(
        self,
        observation: Any,
        deterministic: bool = False,
        info: Mapping[str, Any] | None = None,
        *,
        reward: float = 0.0,
    ) -> Any:
        """As `Policy.act`. The reward, and the info if none is given, are the env's latest."""
        if deterministic:
            raise ContractError(
                "collect_episode called policy.act(deterministic=True), but its actions must be "
                "drawn from the policy. Leave that out, and use evaluate() for deterministic ones."
            )
        own_mask = info and "action_mask" in info and "action_mask" not in self._env._last[4]
        if own_mask and not self._takes_masks:
            raise ContractError(
                "policy.act was given an action mask, but the env's own info has none. "
                'Pass connectors=[ActionMask("info")] to use it.'
            )
        self._info = info
        return self._collector.switch(observation)

    def reset(self, seed: int | None = None) -> None:
        """Does nothing: each episode starts with a fresh policy."""


_Start = tuple[Any, dict[str, Any]]


class MirroredEnv(LoopEnv):
    """A LoopEnv that gives an EngineMirror's answers, until the loop needs the real env."""

    def __init__(self, engine: GymnasiumEngine, slot: int, seed: int, start: _Start) -> None:
        self._start = start
        self._taken: list[Any] = []
        """The actions that the engine has answered."""
        self._answer: tuple[Any, ...] | None = None
        self._was_reset = self._is_real = False
        self._awaits_action = False
        """Whether the engine's slot is where this env is, in an episode that has not ended."""
        super().__init__(engine, slot, seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        usual = options is None and seed in (None, self._own_seed)
        if self._is_real or self._was_reset or not usual:
            return super().reset(seed=seed, options=options)
        self._was_reset, self._awaits_action, self._seed = True, True, None
        self._last = self._start[0], 0.0, False, False, self._start[1]
        return self._start

    def step(self, action: Any) -> Any:
        answer, self._answer = self._answer, None
        if not answer or not (action is answer[0] or _is_same(action, answer[0])):
            return super().step(action)
        self._taken.append(answer[0])
        self._steps += 1
        last = self._last = answer[1:]
        self._awaits_action = not (last[2] or last[3])
        return last

    def _take_env(self) -> None:
        """Not until it is needed."""

    @functools.cached_property
    def env(self) -> Any:
        super()._take_env()
        env = self._engine.envs[self._slot]
        self._is_real, self._awaits_action, self._answer = True, False, None
        self._engine.handled.add(self._slot)
        if self._was_reset:
            env.reset(seed=self._own_seed)
            for action in self._taken:
                env.step(action)
        return env


class EngineMirror:
    """Steps a batched engine ahead of a group's loops, to answer their `env.step`."""

    def __init__(self, batched: Engine, engine: GymnasiumEngine) -> None:
        self._batched, self._engine, batched.cap = batched, engine, engine.cap
        batched.set_params(engine.params)

    @classmethod
    def open(cls, spec: EnvSpec, engine: GymnasiumEngine, kind: type[Engine]) -> Self | None:
        """None unless an engine of that kind can give just what these envs would."""
        if engine.calls or len(engine.handled) == len(engine.envs):
            return None
        batched = kind.mirror(spec, len(engine.envs))
        return cls(batched, engine) if batched else None

    def envs(self, slots: list[int], seeds: list[int]) -> list[LoopEnv]:
        observations, infos = self._batched.reset(np.array(slots), np.array(seeds))
        firsts = self._engine.observations.split(observations)
        starts = zip(firsts, _by_row(infos, len(seeds)), strict=True)
        return [
            # An earlier loop may have changed its env for good.
            LoopEnv(self._engine, slot, seed)
            if slot in self._engine.handled
            else MirroredEnv(self._engine, slot, seed, start)
            for slot, seed, start in zip(slots, seeds, starts, strict=True)
        ]

    def step(self, envs: list[Any], actions: Tree) -> None:
        rows = [
            row for row, env in enumerate(envs) if type(env) is MirroredEnv and env._awaits_action
        ]
        if not rows:
            return
        actions = trees.take(actions, np.array(rows))
        outcome = self._batched.step(np.array([envs[row]._slot for row in rows]), actions)
        infos = _by_row(outcome.infos, len(rows))
        if outcome.reward_terms:
            infos = [{REWARD_TERMS: terms} for terms in _by_row(outcome.reward_terms, len(rows))]
        answers = zip(
            self._engine.actions.split(actions),
            self._engine.observations.split(outcome.observations),
            # Gymnasium's MuJoCo tasks deal in NumPy's numbers, and other envs in Python's.
            outcome.rewards if self._batched.gives_infos else outcome.rewards.tolist(),
            outcome.terminated.tolist(),
            outcome.truncated.tolist(),
            infos,
            strict=True,
        )
        for row, answer in zip(rows, answers, strict=True):
            envs[row]._answer, envs[row]._awaits_action = answer, False
        for failed in outcome.failed:  # Its real env will fail too.
            envs[rows[failed]]._answer = None


def _by_row(columns: Mapping[str, Array], count: int) -> list[dict[str, Any]]:
    if not columns:
        return [{} for _ in range(count)]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_same(given: Any, expected: Any) -> bool:
    if type(given) is not type(expected):
        return False
    if type(given) is np.ndarray:
        is_alike = (given.shape, given.dtype) == (expected.shape, expected.dtype)
        return is_alike and given.tobytes() == expected.tobytes()
    if isinstance(given, dict | tuple):
        ours, theirs = (dict(trees.named_leaves(action, "")) for action in (given, expected))
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    return bool(given == expected)
