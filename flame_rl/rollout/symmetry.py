"""The mirror image of a group's steps, by the env's `mirror`, for a learner to take beside them.

A mirrored step keeps its reward and the log_prob of the real one (Mittal et al., 2024).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from flame_rl.data.batch import Batch, Table
from flame_rl.data.rollout import Rollout
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.wrappers import layers_of
from flame_rl.errors import ContractError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.spaces import ActionLayout, Tree, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, described


def find_mirror(env: Any) -> Callable[[Tree, Tree], Any] | None:
    """None also if a wrapper around the one that has it changes observations or actions."""
    for layer in layers_of(env):
        if "mirror" in dir(layer) and callable(layer.mirror):
            return layer.mirror  # type: ignore[no-any-return]
        has_own_space = any(vars(layer).get(f"_{x}_space") for x in ("observation", "action"))
        if has_own_space or isinstance(
            layer, gymnasium.ObservationWrapper | gymnasium.ActionWrapper
        ):
            return None
    return None


def has_mirror(env: Any) -> bool:
    return find_mirror(env) is not None


class Mirror:
    """Mirrors the steps that a policy has taken in an engine's envs.

    Args:
        checks: Also make sure that mirroring twice changes nothing.
    """

    def __init__(self, engine: Any, policy: BatchedPolicy, checks: bool) -> None:
        self._engine, self._preprocessor, self._checks = engine, policy.preprocessor, checks
        self._layout = ActionLayout(policy.spec.action_space)
        self._observations = SpaceChecker(policy.spec.observation_space, "observation")

    def __call__(self, steps: Batch | Rollout) -> Batch | Rollout:
        """Its episodes have the odd seeds after theirs, which no training episode has."""
        if isinstance(steps, Batch):
            batch = dataclasses.replace(
                steps, table=self._table(steps.table), seeds=steps.seeds + 1
            )
            batch._clear_finals()
            return batch
        table = self._table(steps.table)
        by_time = trees.tree_map(lambda x: x.reshape(*steps.shape, *x.shape[1:]), table)
        any_actions = trees.take(table["actions"], np.zeros(len(steps.pieces.seeds), int))
        finals = self._mirror(steps.finals["observations"], any_actions)[0]
        pieces = steps.pieces._replace(seeds=steps.pieces.seeds + 1)
        earlier = [self._table(step) for step in steps.earlier]
        return Rollout(by_time, pieces, steps.finals | {"observations": finals}, earlier)

    def _table(self, table: Table) -> Table:
        """Actions are mirrored as they were drawn, since clipping them first would lose that."""
        layout, preprocessor = self._layout, self._preprocessor
        drawn = preprocessor.unclipped(layout.decode(table["extras"]["sample"]))
        observations, actions = self._mirror(table["observations"], drawn)
        if self._checks:
            twice = self._mirror(observations, actions)
            check_inverse(self._engine.name, (table["observations"], drawn), twice)
        samples = preprocessor.samples_of(actions)
        actions = layout.cast(preprocessor.actions(layout.decode(samples)))
        mirrored: Table = trees.copy({"rewards": table["rewards"], "extras": table["extras"]})
        mirrored["extras"]["sample"] = samples
        return table | mirrored | {"observations": observations, "actions": actions}

    def _mirror(self, observations: Tree, actions: Tree) -> tuple[Tree, Tree]:
        call = functools.partial(_call_mirror, trees.copy(observations), trees.copy(actions))
        engine, rows = self._engine, len(trees.leaves(actions)[0])
        is_batched = isinstance(engine, BatchedEngine)
        given = call(engine.batch.env) if is_batched else engine.apply(call)
        try:
            if not (isinstance(given, tuple) and len(given) == 2):
                raise InvalidValue(f"it returned {described(given)}")
            if trees.tree_map(np.shape, given[1]) != trees.tree_map(np.shape, actions):
                raise InvalidValue(f"its actions are {described(given[1])}")
            mirrored = self._observations.cast(given[0], rows)
            self._observations.check(mirrored)
        except InvalidValue as invalid:
            raise ContractError(
                f"For the mirror of {engine.name}, {invalid}. Return (observations, actions), "
                f"shaped as it was given them. They have any number of rows, here {rows}."
            ) from None
        return mirrored, given[1]


def check_inverse(env: str, real: tuple[Tree, Tree], mirrored_twice: tuple[Tree, Tree]) -> None:
    """Each is of observations and actions."""
    for kind, first, again in zip(("observations", "actions"), real, mirrored_twice, strict=True):
        twice = dict(trees.named_leaves(again, kind))
        for name, values in trees.named_leaves(first, kind):
            slack = 1e-4 * abs(values.astype(float)).max()
            if not (is_same := np.isclose(twice[name], values, atol=slack)).all():
                column = np.argwhere(~is_same)[0, 1:].tolist()
                raise ContractError(
                    f"The mirror of {env} is not its own inverse: mirroring twice changes {name} "
                    f"at {column}. Fix its order and its signs there."
                )


def _call_mirror(observations: Tree, actions: Tree, env: Any) -> Any:
    mirror = find_mirror(env)
    assert mirror
    return mirror(observations, actions)
