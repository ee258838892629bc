"""The means over training episodes, and when they are too stale or too biased to be given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flame_rl.rollout.request import RECENT_EPISODES, RolloutResult
from flame_rl.spaces import Array, trees
from flame_rl.training.reporting import TrainState, successes_of


class TrainingReturns:
    """Counts each iteration's episodes into a TrainState.

    Attributes:
        unbiased_mean: The mean return of the latest episodes that began before all that are still
            running, or None. Those that happen to have ended are the short ones.
        is_doubtful: Whether most envs are in an episode longer than any that `return_mean` covers.
    """

    def __init__(self, state: TrainState, horizon: int) -> None:
        self._state, self._horizon = state, horizon
        self.unbiased_mean: float | None = None
        self.is_doubtful = False

    def add(self, results: Sequence[RolloutResult], task_id: str) -> dict[str, Any]:
        """Gives the iteration's first metrics."""
        state = self._state
        if task_id != state.task_id:
            state.task_id, state.task_changes = task_id, state.task_changes + 1
            state.task_starts = state.task_starts[1], state.iteration
            state.recent, state.successes, state.cohorts = [], [], {}
        ages = (np.zeros_like(x.lengths) if x.ages is None else x.ages for x in results)
        began = state.iteration - np.concatenate(list(ages))
        returns, lengths, cut = trees.concatenate([(x.returns, x.lengths, x.cut) for x in results])
        counted = ~(cut | np.isnan(returns))
        state.env_steps += sum(result.steps for result in results)
        state.episodes += int(counted.sum())
        running = _running_lengths(results)
        earlier, since = state.task_starts
        pure = counted & (began >= since)
        # Under a curriculum that moves faster than episodes end, none is of one task.
        is_drifting = (
            bool(task_id) and earlier > 1 and (since - earlier == 1 or (began < earlier).any())
        )
        counted = counted if is_drifting else pure
        self._add_cohorts(returns[pure], began[pure], running)
        new = np.stack([returns, lengths, began], axis=1)[counted]
        window = np.concatenate([np.reshape(state.recent, (-1, 3)), new])
        window = window[-max(len(new), RECENT_EPISODES) :]
        rate = self._success_rate(results, counted, len(window))
        state.recent = [(x, int(n), int(i)) for x, n, i in window[-RECENT_EPISODES:].tolist()]
        is_early = _most(running >= (state.iteration - since + 1) * self._horizon)
        longest = window[:, 1].max(initial=0)
        self.is_doubtful, is_outlasted = _most(running > longest), _most(running > 2 * longest)
        means: dict[str, Any] = dict.fromkeys(["return_mean", "length_mean", *rate])
        if len(window) and not (is_outlasted or (is_early and not is_drifting)):
            means["return_mean"], means["length_mean"] = window[:, :2].mean(axis=0).tolist()
            means |= rate | {"return_episodes": len(window)}
            means["return_since"] = int(window[:, 2].min()) - 1
        row = {name: getattr(state, name) for name in ("iteration", "env_steps", "episodes")}
        task = {"task_id": task_id, "task_changes": state.task_changes} if task_id else {}
        return row | means | task

    def _success_rate(
        self, results: Sequence[RolloutResult], counted: Array, episodes: int
    ) -> dict[str, float]:
        """Over that many of the latest episodes, once the env has told of any."""
        state, flags = self._state, successes_of(results)
        if not episodes or (flags is None and not state.successes):
            return {}
        new = (np.zeros_like(counted) if flags is None else flags)[counted].tolist()
        known = (state.successes or [False] * len(state.recent)) + new
        state.successes = known[-RECENT_EPISODES:]
        return {"success_rate": sum(known[-episodes:]) / episodes}

    def _add_cohorts(self, returns: Array, began: Array, running: Array) -> None:
        state, cohorts = self._state, self._state.cohorts
        for first in np.unique(began).tolist():
            count, total = cohorts.get(first, (0, 0.0))
            ours = returns[began == first]
            cohorts[first] = [count + len(ours), total + ours.sum().item()]
        oldest_running = state.iteration + 1 + -running.max(initial=0) // max(1, self._horizon)
        count, total, self.unbiased_mean = 0, 0.0, None
        for first in sorted((x for x in cohorts if x < oldest_running), reverse=True):
            if count >= RECENT_EPISODES:
                del cohorts[first]
            else:
                count, total = count + cohorts[first][0], total + cohorts[first][1]
        if count >= RECENT_EPISODES:
            self.unbiased_mean = total / count


def _running_lengths(results: Sequence[RolloutResult]) -> Array:
    """For each env of a rollout with a horizon, the steps of its unfinished episode, or 0."""
    states = [result.state for result in results if result.state and "open" in result.state]
    return np.concatenate([np.zeros(0, np.int64), *(x["elapsed"] * x["open"] for x in states)])


def _most(flags: Array) -> bool:
    return 2 * int(flags.sum()) > len(flags)
