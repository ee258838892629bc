"""A trained policy, for one episode at a time."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flame_rl.connectors import HideKeys, Pipelines
from flame_rl.envs.masks import MEMBERS, USUAL_KEY, as_mask
from flame_rl.errors import InputError
from flame_rl.policy.batched import BatchedPolicy, StepHistory
from flame_rl.policy.distributions import Weights
from flame_rl.policy.spec import PolicySpec
from flame_rl.spaces import ActionLayout, Array, Space, Tree, as_tree, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, as_reward
from flame_rl.spaces.infos import keep_infos


class Policy:
    """Takes raw observations and gives env actions. Made by `load_policy` and `Run.policy`."""

    def __init__(self, spec: PolicySpec, weights: Weights) -> None:
        self._spec, self._weights = spec, weights
        self._batched = BatchedPolicy(spec)
        self._batched.load(weights)
        seen = spec.observation_space
        for connector in spec.pipelines.env_to_policy[:1]:
            if isinstance(connector, HideKeys):  # What only the critic saw need not be given.
                seen = connector.setup(seen, spec.action_space)
        self._seen, self._observations = seen, SpaceChecker(seen, "observation")
        self._rng = np.random.default_rng()
        self.reset()

    @property
    def observation_space(self) -> Space:
        return self._spec.observation_space

    @property
    def action_space(self) -> Space:
        return self._spec.action_space

    @property
    def connectors(self) -> Pipelines:
        """To print, and to read each connector's `state`."""
        return self._batched.preprocessor.pipelines

    def reset(self, seed: int | None = None) -> None:
        """Starts a new episode: forgets frames and memory. `seed` seeds the sampling of actions."""
        self._history = self._batched.history(0)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(
        self,
        observation: Any,
        deterministic: bool = False,
        info: Mapping[str, Any] | None = None,
        *,
        reward: float = 0.0,
    ) -> Any:
        """The action for one observation.

        Args:
            deterministic: Take the deterministic action instead of sampling one.
            info: What came with the observation, where the env gives action masks there.
            reward: What came with the observation, where a connector shows it to the policy.
        """
        actions = self._act([observation], [info], [reward], deterministic, None)
        return self._batched.actions.split(actions)[0]

    def act_batch(
        self,
        observations: Any,
        deterministic: bool = False,
        info: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        rewards: Any = None,
        starts: Any = None,
    ) -> Any:
        """The actions for many observations, in one pass, as arrays with a row for each.

        For a policy that remembers, each row is an episode of its own, which the next call goes on.

        Args:
            observations: A list of them, or arrays with a row for each, as a vector env gives.
            info: Likewise, a list of infos, or one whose values have a row for each.
            starts: Which rows begin a new episode here.
        """
        return self._act(*self._rows(observations, info, rewards), deterministic, starts)

    def probs(
        self, observation: Any, info: Any = None, *, reward: Any = None, starts: Any = None
    ) -> Array:
        """The probability of each action, if it were drawn now. This takes no step.

        It takes one observation as `act` does, or a batch as `act_batch` does. Like a mask, the
        result has the choices of each discrete part of the action, end to end.
        """
        if not ActionLayout(self.action_space).choices:
            raise InputError(
                "Continuous actions have a density, and no probabilities. The episodes that "
                'flame_rl.collect gives have it in their extra "log_prob".'
            )
        is_one = not self._is_batch(observation)
        alone = [observation], [info], [0.0 if reward is None else reward]
        rows = alone if is_one else self._rows(observation, info, reward)
        with _explaining():
            history, observations, kept = self._prepare(*rows)
            history = copy.copy(history)
            history.elapsed = history.elapsed.copy()
            _restart(history, starts)
            probs = self._batched.probs(history, observations, kept)
        return probs[0] if is_one else probs

    def _act(
        self, rows: list[Any], infos: list[Any], rewards: Any, deterministic: bool, starts: Any
    ) -> Tree:
        with _explaining():
            history, observations, kept = self._prepare(rows, infos, rewards)
            _restart(history, starts)
            rng = None if deterministic else self._rng
            return self._batched.act(history, observations, kept, rng)["actions"]

    def _prepare(self, rows: list[Any], infos: list[Any], rewards: Any) -> tuple[Any, Tree, Any]:
        history, needed = self._history, self._batched.preprocessor.info_keys
        if len(history.elapsed) != len(rows):
            if history.elapsed.any() and (history.depth or history.memory.size):
                raise InvalidValue(
                    f"it remembers {len(history.elapsed)} episode(s), and was given {len(rows)}. "
                    "Call policy.reset() first"
                )
            history = self._history = self._batched.history(len(rows))
        observations = self._observations.zeros(len(rows))
        for row, observation in enumerate(rows):
            self._observations.write(observations, row, observation)
        self._observations.check(observations)
        methods = set(needed) & {*MEMBERS}
        if needed and any(info is None for info in infos):
            given = (
                f"{{{needed[0]!r}: what the env's {needed[0]} gives}}"
                if methods - {USUAL_KEY}
                else "info"
            )
            remedy = f"Call policy.act(obs, info={given})"
            raise InvalidValue(f"it needs info[{needed[0]!r}], its action mask. {remedy}")
        infos = [self._with_masks(info, methods) for info in infos]
        history.reward(np.array([as_reward(reward) for reward in rewards]))
        keys, actions = needed + self._spec.info_keys, self._batched.actions.tree
        return history, observations, keep_infos(infos, keys, {}, actions, needed)

    def _with_masks(self, info: Any, methods: set[str]) -> Any:
        """The usual key stands in for what an env's method gives."""
        for name in methods if info else ():
            if name in info:
                info = {**info, name: as_mask(name, info[name], self.action_space)}
            elif USUAL_KEY in info:
                info = {**info, name: info[USUAL_KEY]}
        return info

    def _is_batch(self, given: Any) -> bool:
        """Whether it has an axis more than one observation."""
        space = as_tree(self._seen)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if isinstance(space, dict | tuple) and isinstance(given, list):
                return isinstance(given[0], type(space))
            while isinstance(space, dict | tuple):
                key: Any = next(iter(space)) if isinstance(space, dict) else 0
                space, given = space[key], given[key]
            return np.ndim(given) > len(space.shape)
        return False

    def _rows(self, given: Any, info: Any, rewards: Any) -> tuple[list[Any], list[Any], Any]:
        try:
            if not self._is_batch(given):
                raise ValueError(f"there is no first axis, beside those of {self._seen}")
            if not isinstance(given, list) and self._observations.is_nested:
                columns = trees.tree_map(lambda _, x: np.asarray(x), as_tree(self._seen), given)
                (count,) = {len(column) for column in trees.leaves(columns)}
                given = [trees.take(columns, row) for row in range(count)]
            if info is None or isinstance(info, Mapping):
                kept = {*self._batched.preprocessor.info_keys, *self._spec.info_keys, USUAL_KEY}
                rows = range(len(given))
                info = [info and {k: info[k][row] for k in kept & {*info}} for row in rows]
            rewards = np.zeros(len(given)) if rewards is None else rewards
            if not 0 < len(given) == len(info) == len(rewards):
                raise ValueError("observations, infos and rewards must have the same rows")
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"The policy cannot read this as a batch: {error}.") from None
        return list(given), list(info), rewards

    def __repr__(self) -> str:
        return f"<Policy from {self.observation_space} to {self.action_space}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._spec, self._weights)


def _restart(history: StepHistory, starts: Any) -> None:
    if starts is not None:
        if np.shape(starts) != history.elapsed.shape:
            raise InvalidValue(f"starts needs a flag for each of the {len(history.elapsed)} rows")
        history.restart(np.flatnonzero(starts))


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except InvalidValue as invalid:
        raise InputError(f"The policy cannot act: {invalid}.") from None
