"""Runs a BatchedEnv: calls its methods, checks what they return, and saves and loads its state."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from flame_rl.envs.batched import BatchedEnv, Draws, checked_params
from flame_rl.errors import ContractError, EnvFailure, InputError
from flame_rl.spaces import (
    ActionLayout,
    Array,
    Space,
    Tree,
    check_supported,
    from_tree,
    trees,
    unbounded,
)
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, described

REWARD_TERMS = "flame_reward_terms"
"""The key of `info` under which a SingleEnv gives its reward's terms."""


class Transition(NamedTuple):
    """What one step of every env led to, in new arrays."""

    observations: Tree
    rewards: Array
    terminated: Array
    reward_terms: dict[str, Array]
    failed: Array | None
    """A mask of any envs whose step went wrong. Their rewards are 0."""


class EnvBatch:
    """A BatchedEnv that has been set up with `size` envs."""

    def __init__(self, env: BatchedEnv, size: int, seed: int) -> None:
        self.env, self.size, self.name = env, size, type(env).__name__
        for method in ("reset", "observe", "step"):
            if getattr(type(env), method) is getattr(BatchedEnv, method):
                raise InputError(f"{self.name} has no method {method}. A BatchedEnv needs one.")
        self.draws = env._draws = Draws(size, np.random.default_rng(seed))
        env.num_envs, env.params = size, copy.deepcopy(env.params)
        env._run_setup()
        self._from_setup = dict(vars(env))
        self._first_values = {name: array.copy() for name, array in self.arrays().items()}
        self.action_space = self._declared("action_space")
        if getattr(env, "observation_space", None) is None:
            self.observation_space = self._observed_space()
        else:
            self.observation_space = self._declared("observation_space")
        self._checker = SpaceChecker(self.observation_space, "observation")
        self.layout = ActionLayout(self.action_space)
        self.numbers = PythonNumbers(env)

    @property
    def limit(self) -> int:
        return limit_of(self.env)

    def reset(self, mask: Array) -> Tree:
        """Returns every env's observation, of which only those in the mask are to be used."""
        self.draws.rows = () if self.draws.shared else np.flatnonzero(mask).tolist()
        self.env._run_reset(mask)
        observations = self.observe()
        self.draws.rows = range(self.size)
        return observations

    def observe(self) -> Tree:
        observations = self.env._run_observe()
        try:
            return self._checker.cast(observations, self.size)
        except InvalidValue as invalid:
            raise ContractError(
                f"{self.name}.observe returned what does not fit observation_space, which is that "
                f"of one env: {invalid}. Return a row for each of self.num_envs."
            ) from None

    def step(self, actions: Tree, rows_in_use: Array | None = None) -> Transition:
        self.env._rows_in_use = rows_in_use
        returned: Any = self.env.step(trees.copy(actions))
        failed, self.env._failed_rows, self.env._rows_in_use = self.env._failed_rows, None, None
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise ContractError(
                f"{self.name}.step returned {described(returned)}, and not the two values "
                "(rewards, terminated). Give observations in observe, and a time limit as "
                "max_episode_steps."
            )
        rewards, terminated = returned
        terms = {}
        if isinstance(rewards, Mapping):
            for name, term in rewards.items():
                terms[name] = self._column(term, f"the reward term {name!r}", np.float64)
            rewards = sum(terms.values(), np.zeros(self.size))
        else:
            rewards = self._column(rewards, "the rewards", np.float64)
        terminated = np.zeros(self.size, bool) if terminated is False else terminated
        terminated = self._column(terminated, "terminated", np.bool_)
        for column in () if failed is None else (rewards, terminated, *terms.values()):
            column[failed] = 0
        return Transition(self.observe(), rewards, terminated, terms, failed)

    def set_params(self, params: Mapping[str, Any]) -> None:
        self.env.params.update(checked_params(self.name, self.env.params, params))

    def arrays(self) -> dict[str, Any]:
        """The attributes that are state. Arithmetic turns an array of no axes into a scalar."""
        return {
            name: value
            for name, value in vars(self.env).items()
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
        }

    def state_dict(self) -> dict[str, dict[str, Array]]:
        """What has changed since `setup`, so that a large constant table does not travel."""
        self.env._run_checks()
        state: dict[str, dict[str, Array]] = {"written": {}, "rebound": {}}
        for name, array in self.arrays().items():
            if name not in self._first_values or array is not self._from_setup[name]:
                state["rebound"][name] = array.copy()
            elif array.tobytes() != self._first_values[name].tobytes():
                state["written"][name] = array.copy()
        return state

    def load_state_dict(self, state: Mapping[str, Mapping[str, Array]]) -> None:
        """Arrays from `setup` are written in place, since they may be views of a simulator's."""
        for values in (self._first_values, state.get("written", {})):
            for name, value in values.items():
                if self._from_setup[name].flags.writeable:
                    self._from_setup[name][...] = value
        attributes = vars(self.env)
        for name in self.arrays() | self._first_values:
            attributes.pop(name, None)
            if name in self._from_setup:
                attributes[name] = self._from_setup[name]
        attributes.update({name: array.copy() for name, array in state.get("rebound", {}).items()})

    def _declared(self, name: str) -> Space:
        space = getattr(self.env, name, None)
        if space is None:
            raise InputError(f"{self.name} has no {name}. Give that of one env, as an attribute.")
        check_supported(space, f"{self.name}.{name}")
        return space  # type: ignore[no-any-return]

    def _observed_space(self) -> Space:
        def space_of(leaf: Any) -> Space:
            if not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (self.size,):
                raise ContractError(
                    f"{self.name}.observe returned {described(leaf)}. Return an array with a row "
                    f"for each of the {self.size} envs, or a dict of those."
                )
            if leaf.dtype == np.uint8:
                return spaces.Box(0, 255, leaf.shape[1:], np.uint8)
            return unbounded(*leaf.shape[1:])

        self.env._run_reset(np.ones(self.size, bool))
        space = from_tree(trees.tree_map(space_of, self.env._run_observe()))
        self.load_state_dict({})
        return space

    def _column(self, values: Any, name: str, dtype: type) -> Array:
        is_array = isinstance(values, np.ndarray) and values.shape == (self.size,)
        if not (is_array and np.can_cast(values.dtype, dtype, "same_kind")):
            raise ContractError(
                f"For {name}, {self.name}.step returned {described(values)}. Return "
                f"{'booleans' if dtype is np.bool_ else 'numbers'} of shape ({self.size},), which "
                "is one for each of self.num_envs."
            )
        return values.astype(dtype)  # type: ignore[no-any-return]


class PythonNumbers:
    """Those among an env's attributes, which no checkpoint holds.

    Note them after `setup` or a call, which are made again wherever the env is rebuilt.
    """

    def __init__(self, env: BatchedEnv) -> None:
        self._env = env
        self.note()

    def note(self) -> None:
        self._noted = self._numbers()

    def flaws(self) -> list[str]:
        """One for each that has changed since, as it may do only late in a run."""
        return [missed(self._env, k) for k, x in self._numbers().items() if x != self._noted.get(k)]

    def _numbers(self) -> dict[str, str]:
        return {k: repr(x) for k, x in vars(self._env).items() if type(x) in (bool, int, float)}


def missed(env: BatchedEnv, attribute: str) -> str:
    kind = type(vars(env).get(attribute)).__name__
    return (
        f"A checkpoint would miss {type(env).__name__}'s attribute {attribute}, a {kind} that "
        "changes as it plays. Keep state in array attributes, as from self.zeros, and draw with "
        "self.uniform or self.normal."
    )


def limit_of(env: BatchedEnv) -> int:
    """The step at which episodes are truncated, or 0. A curriculum may change it."""
    limit = env.max_episode_steps or 0
    if not isinstance(limit, int | np.integer) or limit < 0:
        raise InputError(
            f"{type(env).__name__}.max_episode_steps is {limit!r}. Give a whole number, or None."
        )
    return limit and max(limit, env._least_limit)


class SingleEnv(gymnasium.Env[Any, Any]):
    """One copy of a BatchedEnv as a Gymnasium env, for wrappers, videos and `make_env`.

    The BatchedEnv's own methods and attributes can be read from it.
    """

    def __init__(self, env: BatchedEnv) -> None:
        self.batch = batch = EnvBatch(env, 1, np.random.randint(2**31))
        batch.draws.shared = None
        self.observation_space, self.action_space = batch.observation_space, batch.action_space
        self.spec = gymnasium.envs.registration.EnvSpec("Batched", max_episode_steps=batch.limit)
        self._observations = SpaceChecker(batch.observation_space, "observation")
        self._actions = SpaceChecker(batch.action_space, "action")
        self._elapsed = 0
        self.metadata = self.metadata | getattr(env, "metadata", {})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.batch.env._run_checks()
        self.batch.draws.generators, self._elapsed = [self.np_random], 0
        return self._observations.split(self.batch.reset(np.ones(1, bool)))[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = self._actions.zeros(1)
        self._actions.write(actions, 0, action)
        observations, rewards, terminated, terms, failed = self.batch.step(actions)
        if failed is not None:
            raise EnvFailure("The simulation blew up. Reset the env.")
        self._elapsed += 1
        truncated = 0 < self.batch.limit <= self._elapsed
        info = {REWARD_TERMS: {name: term.item() for name, term in terms.items()}} if terms else {}
        observation = self._observations.split(observations)[0]
        return observation, rewards.item(), terminated.item(), truncated, info

    def render(self) -> Any:
        return self.batch.env.render()

    def close(self) -> None:
        self.batch.env._run_close()

    def set_env_params(self, **params: Any) -> None:
        self.batch.set_params(params)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "batch":
            raise AttributeError(name)
        return getattr(self.batch.env, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *dir(self.batch.env)]
