"""Hindsight experience replay (Andrychowicz et al., 2017), with the "future" strategy.

Once an episode has ended, each of its steps gets a few goals that it went on to achieve. The env
gives the rewards and the endings for those, once, and each step keeps its n-step return for each.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from flame_rl.data.batch import Batch
from flame_rl.data.replay import ReplaySample, ReplayStorage, check_room
from flame_rl.data.rollout import TableReader
from flame_rl.errors import ContractError
from flame_rl.spaces import Array, Tree, trees

GoalScorer = Callable[[Tree, Tree, dict[str, Array]], tuple[Array, Array | None]]
"""From rows of achieved goals, desired goals and infos: the rewards, and which would terminate, if
the env can tell."""

_LONGEST_WAIT = 1000
"""Steps after which those of an episode that goes on are relabelled too."""
_FEWEST_DIFFERING = 5
_COLUMNS = {"goals": np.int64, "returns": np.float64, "spans": np.int16, "terminal": bool}


class Hindsight:
    """`count` other goals for each step in a ring, with returns of up to `n` rewards."""

    def __init__(
        self, ring: ReplayStorage, count: int, n: int, gamma: float, score: GoalScorer
    ) -> None:
        self._ring, self._count, self._n, self._gamma, self._score = ring, count, n, gamma, score
        row = {name: np.zeros((1, count), dtype) for name, dtype in _COLUMNS.items()}
        check_room(ring.capacity, (ring.table, row))
        self._table = trees.zeros_like(row, ring.rows)
        """A step that has yet to be relabelled has spans of 0."""
        self._reward_check = RewardCheck()
        self._best_rewards = {"ending": -np.inf, "other": -np.inf}

    def add(self, batch: Batch, rows: Array, seeds: Array, rng: np.random.Generator) -> None:
        """After the ring has taken a batch into these rows, whose episodes have these seeds."""
        self._table["spans"][rows] = 0
        is_late = batch.starts % _LONGEST_WAIT + batch.lengths >= _LONGEST_WAIT
        due = batch.seeds[batch.terminated | batch.truncated | is_late]
        finals = rows[(self._ring.table["following"][rows] == rows) & np.isin(seeds, due)]
        if len(finals):
            self.relabel(finals, _LONGEST_WAIT + int(batch.lengths.max()), rng)

    def relabel(self, finals: Array, reach: int, rng: np.random.Generator) -> None:
        """The steps that have no goals yet, within `reach` before these final observations."""
        table = self._ring.table
        past = self._ring.walk_back(finals, min(reach, table["elapsed"][finals].max()))[::-1].T
        is_new = (past[:, :-1] != past[:, 1:]) & (self._table["spans"][past[:, :-1], 0] == 0)
        if not is_new.any():
            return
        episodes, at = (x[:, None, None] for x in np.nonzero(is_new))
        last, ahead = past.shape[1] - 1, at + 1 + np.arange(self._n)
        # Each of these is [steps, goals, n], or broadcasts to that.
        goals = past[episodes, rng.integers(at + 1, last + 1, (len(at), self._count, 1))]
        reached = past[episodes, np.minimum(ahead, last)]
        rewards, ends = self._outcomes(reached, goals)
        is_real = (ahead <= last) & (ends.cumsum(axis=2) - ends == 0)
        rows = past[episodes, at].reshape(-1)
        self._table["goals"][rows] = goals[:, :, 0]
        self._table["returns"][rows] = (rewards * is_real) @ self._gamma ** np.arange(self._n)
        self._table["spans"][rows] = is_real.sum(axis=2)
        self._table["terminal"][rows] = (ends & is_real).any(axis=2)

    def apply(self, sample: ReplaySample, rng: np.random.Generator) -> ReplaySample:
        """Each step of the sample has its own goal or one of the others, all equally likely."""
        rows = sample.window[0]
        choices = rng.integers(-1, self._count, len(rows))
        new = trees.take(self._table, (rows, choices))
        chosen = (choices >= 0) & (new["spans"] > 0)
        discounts = self._gamma ** new["spans"].astype(np.int64) * ~new["terminal"]
        return dataclasses.replace(
            sample,
            goals=np.where(chosen, new["goals"], -1),
            spans=np.where(chosen, new["spans"], sample.spans),
            returns=np.where(chosen, new["returns"], sample.returns),
            discounts=np.where(chosen, discounts, sample.discounts),
        )

    def state_dict(self) -> dict[str, Any]:
        best = np.array([*self._best_rewards.values()])
        return {**trees.take(self._table, slice(len(self._ring))), "best_rewards": best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trees.put(self._table, slice(len(self._ring)), {name: state[name] for name in _COLUMNS})
        self._best_rewards.update(
            zip(self._best_rewards, state.get("best_rewards", ()), strict=False)
        )

    def _outcomes(self, reached: Array, goals: Array) -> tuple[Array, Array]:
        """The reward for coming to each row with each goal, and whether the episode then ends."""
        table, size = self._ring.table, self._ring.rows
        seen, keys = table["observations"], reached * size + goals
        pairs, places = np.unique(keys, return_inverse=True)
        own, own_places = np.unique(reached, return_inverse=True)
        rows = np.concatenate([own, pairs // size])
        others = trees.take(seen["achieved_goal"], pairs % size)
        # A step is paid for the goal that it acted on, which the env may then have replaced.
        acted_on = trees.take(seen["desired_goal"], table["preceding"][own])
        desired = trees.concatenate([acted_on, others])
        desired = trees.tree_map(lambda x, y: x.astype(y.dtype), desired, seen["desired_goal"])
        rewards, ends = self._score(
            trees.take(seen["achieved_goal"], rows), desired, trees.take(table["infos"], rows)
        )
        self._compare(own, rewards[: len(own)])
        if ends is None:
            ends = self._inferred_ends(rewards, table["terminal"][own])
        # An ending that the goal does not explain, such as a fall, holds for any goal.
        is_fatal = (table["terminal"][own] & ~ends[: len(own)])[own_places.reshape(reached.shape)]
        places = len(own) + places.reshape(keys.shape)
        return rewards[places], ends[places] | is_fatal

    def _compare(self, rows: Array, computed: Array) -> None:
        table = self._ring.table
        before, goals = table["preceding"][rows], table["observations"]["desired_goal"]
        both = trees.take(goals, before), trees.take(goals, rows)
        self._reward_check(table["rewards"][before], computed, *both)

    def _inferred_ends(self, rewards: Array, terminal: Array) -> Array:
        """For an env with no compute_terminated. The first `rewards` are of these real steps.

        If steps that end an episode have paid more than any other, reaching the goal ends one.
        """
        real, best = rewards[: len(terminal)], self._best_rewards
        best["ending"] = float(real[terminal].max(initial=best["ending"]))
        best["other"] = float(real[~terminal].max(initial=best["other"]))
        return (rewards > best["other"]) & (-np.inf < best["other"] < best["ending"])


class RewardCheck:
    """Refuses a compute_reward that is not the env's reward, but for the odd rounding."""

    def __init__(self) -> None:
        self._telling = self._differing = 0

    def __call__(self, given: Array, computed: Array, goals: Tree, next_goals: Tree) -> None:
        """Takes some steps' rewards, and their desired goals before and after."""
        # Where the goal has moved, the env may have paid for either.
        pairs = zip(trees.leaves(goals), trees.leaves(next_goals), strict=True)
        stays = np.all([(x == y).reshape(len(x), -1).all(axis=1) for x, y in pairs], axis=0)
        differs = stays & ~np.isclose(given, computed, 1e-3, 1e-4 * abs(computed).max())
        # A sparse reward tells something only at its few other values.
        self._telling += int((differs | (given != np.median(given))).sum())
        self._differing += int(differs.sum())
        if differs.any() and self._differing >= max(_FEWEST_DIFFERING, self._telling / 4):
            at = differs.argmax()
            raise ContractError(
                f"A step's reward was {given[at]:g}, and compute_reward gives {computed[at]:g} for "
                "it, so her would teach another task. Give a wrapper that changes rewards or goals "
                "a compute_reward of its own, and put any key of info that it reads in info_keys."
            )


class AchievedGoalReader:
    """Steps as if each were after the goal that it had achieved, for a normalizer to learn from.

    Hindsight shows the policy such goals, which may be far from any that the env sets.
    """

    def __init__(self, source: TableReader) -> None:
        self._source, self.elapsed = source, source.elapsed

    def read(self, column: str, back: int) -> Tree:
        values = self._source.read(column, back)
        if column != "observations":
            return values
        return values | {"desired_goal": values["achieved_goal"]}
