"""The engine for a BatchedEnv: a whole group is one instance of it."""

import contextlib
import functools
from typing import Any, Self

import numpy as np

from flame_rl.envs import masks
from flame_rl.envs.batched import BatchedEnv
from flame_rl.envs.comparison import first_difference
from flame_rl.envs.engine import Engine, StepResult
from flame_rl.envs.env_batch import EnvBatch
from flame_rl.envs.spec import EnvSpec
from flame_rl.envs.wrappers import call_method
from flame_rl.errors import ContractError
from flame_rl.seeding import derive, isolated
from flame_rl.spaces import Array, Tree, as_tree, trees
from flame_rl.spaces.checks import InvalidValue
from flame_rl.spaces.mask_parts import join_mask


class BatchedEngine(Engine):
    """A BatchedEnv steps every row, so those that are not in use play on with filler actions.

    It recovers from its state, and needs no replay.
    """

    kind = "one BatchedEnv for each group"
    size_matters = True
    shares_generator = True
    """Whether a rollout of a fixed horizon draws for all envs at once, so that none can replay."""

    def __init__(self, spec: EnvSpec, size: int, seed: int) -> None:
        with isolated(seed):
            self.batch = batch = EnvBatch(self._build(spec), size, seed)
        super().__init__(spec, size, batch.observation_space, batch.action_space, batch.limit)
        self._seed, batch.draws.shared = seed, None
        self._observations: Tree = None
        self._filler: Tree = None
        self._is_over = np.ones(size, bool)
        self._start: dict[str, Any] = {}
        """The state from which a request that brings none begins."""

    @classmethod
    def mirror(cls, spec: EnvSpec, slots: int) -> Self | None:
        """None unless an episode follows from its seed, as that of a single env does."""
        return None if _differs_from_single_env(cls, spec) else cls(spec, slots, 0)

    @classmethod
    def batched_env(cls, spec: EnvSpec) -> BatchedEnv:
        """A new one, which has yet to be set up."""
        return spec.build()  # type: ignore[no-any-return]

    def share_generator(self, rng: np.random.Generator | None) -> None:
        self.batch.draws.shared = rng if self.shares_generator else None

    def catch_up(self, count: int) -> None:
        draws, shared = self.batch.draws, self.batch.draws.shared
        for number in range(self.applied[0], count):
            draws.shared = np.random.default_rng(derive(self._seed, number))
            method, args, kwargs = self.calls[number]
            if method == "set_env_params":
                self.set_params(kwargs)
            else:
                call_method(self.batch.env, method, args, kwargs)
                self.batch.numbers.note()
            self.applied += 1
        draws.shared = shared

    def set_params(self, params: dict[str, Any]) -> None:
        self.batch.set_params(params)

    def state_dict(self) -> dict[str, Any]:
        counters = {"seeds": self.seeds, "elapsed": self.elapsed, "is_over": self._is_over}
        state = {"arrays": self.batch.state_dict(), "checksum": self.batch.env._state_checksum}
        return state | {"calls": int(self.applied[0]), **trees.copy(counters)}

    def fits(self, state: dict[str, Any]) -> bool:
        """Not if it is of a model that has since been edited."""
        return bool(state.get("checksum", 0) == self.batch.env._state_checksum)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """None is the state of envs that have had every call, and have never been stepped."""
        if state is None:
            self.batch.load_state_dict(self._start)
            self.catch_up(len(self.calls))
            self._start, self._is_over[:] = self.batch.state_dict(), True
            return
        self.catch_up(state["calls"])  # For what they do to attributes that are no arrays.
        self.batch.load_state_dict(state["arrays"])
        self.seeds[:], self.elapsed[:] = state["seeds"], state["elapsed"]
        self._is_over[:] = state["is_over"]

    def blame(self, slot: int, invalid: InvalidValue) -> ContractError:
        method = "observe" if str(invalid).startswith("observation") else "step"
        return ContractError(
            f"In what {self.batch.name}.{method} returned for env {slot}, at {self.moment(slot)}, "
            f"{invalid}. Return finite numbers that fit the spaces."
        )

    def _build(self, spec: EnvSpec) -> BatchedEnv:
        return self.batched_env(spec)

    def _reset(self, slots: Array, seeds: Array) -> tuple[Tree, dict[str, Array]]:
        self._is_over[slots] = True
        return trees.take(self._restart(), slots), {}

    def _step(self, slots: Array, actions: Tree) -> StepResult:
        in_use = None
        if len(slots) < self.batch.size:
            if self._is_over.any():
                self._restart()
            in_use = np.zeros(self.batch.size, bool)
            in_use[slots] = True
            self.elapsed[~in_use] += 1
            given, actions = actions, self._filler_actions()
            trees.put(actions, slots, given)
        observations, rewards, terminated, terms, has_failed = self.batch.step(actions, in_use)
        truncated, self._observations = self.elapsed >= (self.batch.limit or np.inf), observations
        self._is_over, failed = terminated | truncated, []
        if has_failed is not None:
            self._is_over |= has_failed
            failed = np.flatnonzero(has_failed[slots]).tolist()
        columns = observations, rewards, terminated, truncated, terms
        if in_use is not None:
            observations, rewards, terminated, truncated, terms = trees.take(columns, slots)
        return StepResult(observations, {}, rewards, terminated, truncated, failed, (), terms)

    def _filler_actions(self) -> Tree:
        """With no mask in the observation, they are always the same."""
        if self._filler is None or (self.batch.layout.choices and type(self._observations) is dict):
            self._filler = filler_actions(self.batch, self._observations)
        return trees.copy(self._filler)

    def _restart(self) -> Tree:
        """Resets every env whose episode is over, in use or not: none may step past its end."""
        mask, self._is_over = self._is_over, np.zeros(self.batch.size, bool)
        self.elapsed[mask] = 0
        if not self.batch.draws.shared:
            for row in np.flatnonzero(mask).tolist():
                self.batch.draws.generators[row] = np.random.default_rng(self.seeds[row])
        self._observations = self.batch.reset(mask)
        return self._observations


def filler_actions(batch: EnvBatch, observations: Tree) -> Tree:
    """For each env, the first choices that any mask allows, and the values nearest to 0."""
    allowed = np.zeros((batch.size, batch.layout.choices), bool)
    if isinstance(observations, dict):
        first = trees.take(observations, 0)
        if mask := masks.first_usable(batch.observation_space, batch.action_space, first, {}):
            actions = as_tree(batch.action_space)
            with contextlib.suppress(InvalidValue):  # A policy that reads it names the fault.
                allowed = join_mask(actions, observations[mask.key], mask.key, batch.size)
    return masks.first_allowed(batch.action_space, batch.layout, allowed)


@functools.lru_cache(maxsize=4)
def _differs_from_single_env(kind: type[BatchedEngine], spec: EnvSpec) -> bool:
    return bool(first_difference(spec, lambda: kind(spec, 1, 1)))
