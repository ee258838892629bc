"""Plays a few steps of a BatchedEnv, to find the mistakes that no single call shows."""

import contextlib
import pickle
import random
import sys
import warnings
from collections import UserDict
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from flame_rl.envs.batched import BatchedEnv
from flame_rl.envs.batched_engine import filler_actions
from flame_rl.envs.env_batch import EnvBatch, Transition, missed
from flame_rl.errors import ContractError
from flame_rl.spaces import Array, Tree, trees

SIZE = 7
"""Few envs have an axis of this length, so a transposed or broadcast array shows."""
_STEPS = 4
_OURS = ("_draws", "_failed_rows", "_rows_in_use", "_model_source", "_mj_watch")
_ALL, _SOME = np.ones(SIZE, bool), np.arange(SIZE) % 2 == 0


class _WatchedParams(UserDict[str, Any]):
    """Notes which parameters are read."""

    read: set[str]

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)


class BatchedTrial:
    """Raises ContractError for a `reset` that changes envs outside its mask.

    Args:
        act: Gives allowed actions for a batch of observations, and always the same ones.

    Attributes:
        flaws: What would keep a run from recovering exactly, each with its remedy.
        setup_params: The parameters that `setup` read, and no later call did.
        takes_empty_mask: As in EnvInfo.
    """

    def __init__(self, build: Callable[[], BatchedEnv], act: Callable[[Tree], Tree]) -> None:
        env, generators = build(), _global_generators()
        batch, read_in_setup = _watched(env)
        self._batch, params = batch, cast(_WatchedParams, env.params)
        self._act, self._name = act, batch.name
        elapsed = np.zeros(SIZE, np.int64)
        self._play(batch, _ALL, elapsed)
        before = _other_attributes(batch)
        self._check_mask()
        self._play(batch, _SOME, elapsed)
        self._play(batch, _SOME, elapsed, steps=_STEPS + 1)
        after = _other_attributes(batch)
        self.setup_params = tuple(sorted(read_in_setup - params.read))
        self.flaws = [missed(batch.env, name) for name in after if after[name] != before.get(name)]
        self.flaws += [
            f"{batch.name} draws from the global generator of {name}, so an episode does not "
            "follow from its seed. Draw with self.uniform or self.normal."
            for name, state in _global_generators().items()
            if state != generators.get(name, state)
        ]
        if not self.flaws and not self._continues_in(EnvBatch(build(), SIZE, 0), elapsed):
            self.flaws.append(
                f"A new {batch.name} that is given another's array attributes does not go on as "
                "that one does, so a checkpoint would miss some of its state. Look for state in "
                "other objects, in the class or the module, and for generators of your own."
            )
        self.takes_empty_mask = self._is_unchanged_by_empty_reset()

    def _is_unchanged_by_empty_reset(self) -> bool:
        def state() -> dict[str, bytes]:
            return {name: array.tobytes() for name, array in self._batch.arrays().items()}

        before = state()
        try:
            with warnings.catch_warnings(action="ignore"):
                self._batch.reset(~_ALL)
        except Exception:  # As for the maximum of no values.
            return False
        return state() == before

    def _play(self, batch: EnvBatch, mask: Array, elapsed: Array, steps: int = _STEPS) -> bytes:
        """Resets the envs in the mask and steps all, from the same draws each time.

        It counts the steps in `elapsed`, and returns all that they gave.
        """
        batch.draws.shared, seen = np.random.default_rng(1), list[Transition]()
        for _ in range(steps):
            if mask.any():
                elapsed[mask] = 0
                observations = batch.reset(mask.copy())
            seen.append(batch.step(self._act(observations)))
            elapsed += 1
            observations = seen[-1].observations
            mask = seen[-1].terminated | (elapsed >= (batch.limit or np.inf))
            mask |= False if seen[-1].failed is None else seen[-1].failed
        if mask.any():
            elapsed[mask] = 0
            batch.reset(mask)
        return b"".join(array.tobytes() for array in trees.leaves(tuple(x[:-1] for x in seen)))

    def _check_mask(self) -> None:
        def others() -> dict[str, Array]:
            self._batch.draws.shared = np.random.default_rng(2)
            found = dict(trees.named_leaves(self._batch.observe(), "observe()"))
            arrays = {f"self.{name}": x for name, x in self._batch.arrays().items()}
            return {k: x[~_SOME] for k, x in (arrays | found).items() if x.shape[:1] == (SIZE,)}

        before = others()
        self._batch.reset(_SOME.copy())
        for name, rows in others().items():
            if name in before and rows.tobytes() != before[name].tobytes():
                raise ContractError(
                    f"{self._name}.reset changed {name} in envs outside its mask, whose episodes "
                    "go on. Keep those rows, as with xp.where(mask[:, None], new, old)."
                )

    def _continues_in(self, fresh: EnvBatch, elapsed: Array) -> bool:
        fresh.load_state_dict(self._batch.state_dict())
        return self._play(fresh, _SOME, elapsed.copy()) == self._play(self._batch, _SOME, elapsed)


def _watched(env: Any) -> tuple[EnvBatch, set[str]]:
    """Sets it up with _WatchedParams, and gives the names that `setup` read."""
    env.params = _WatchedParams(env.params)
    env.params.read = set()
    batch = EnvBatch(env, SIZE, 0)
    read_in_setup, env.params.read = env.params.read, set()
    return batch, read_in_setup


def unchangeable_params(env: BatchedEnv) -> tuple[str, ...]:
    """As `BatchedTrial.setup_params`, for an env that trains as single copies."""
    batch, read_in_setup = _watched(env)
    batch.step(filler_actions(batch, batch.reset(_ALL.copy())))
    return tuple(sorted(read_in_setup - cast(_WatchedParams, env.params).read))


def _other_attributes(batch: EnvBatch) -> dict[str, bytes]:
    """The pickles of those that are no state. A simulator has none, and is judged by its steps."""
    found, arrays = {}, batch.arrays()
    for name, value in vars(batch.env).items():
        with contextlib.suppress(Exception):
            if name not in arrays and name not in _OURS:
                found[name] = pickle.dumps(value.data if name == "params" else value)
    return found


def _global_generators() -> dict[str, bytes]:
    states = {"random": random.getstate(), "np.random": np.random.get_state()}
    if "torch" in sys.modules:
        states["torch"] = sys.modules["torch"].get_rng_state().numpy()
    return {name: pickle.dumps(state) for name, state in states.items()}
