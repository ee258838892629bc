"""Says once, from a run's metrics, why it is plainly not learning, and one thing to try."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

Row = dict[str, Any]
_FEWEST_ITERATIONS, _FEWEST_EPISODES, _FEWEST_STEPS = 20, 20, 10_000
_SHARE_OF_BUDGET, _ENOUGH_STEPS = 0.6, 500_000
"""A run is judged only after one of these. Before, a sparse reward may yet be found."""
_COLLAPSED, _STUCK, _NOTHING_EXPLAINED = 0.02, 0.9, 0.05

log = logging.getLogger("flame.hints")


class Hints:
    """Watches the rows of one agent's training.

    Args:
        is_trained: Whether it began from a policy, whose return need not rise.
        steps_to_limit: By which a known time limit has ended an episode; 0 if there is none.
    """

    def __init__(self, is_trained: bool, steps_to_limit: int) -> None:
        self._is_trained, self._has_spoken = is_trained, False
        self._next_look, self._fewest_steps = _FEWEST_ITERATIONS, max(_FEWEST_STEPS, steps_to_limit)

    def look(self, rows: Sequence[Row], progress: float) -> None:
        steps = rows[-1]["env_steps"]
        is_late = progress >= _SHARE_OF_BUDGET or steps >= _ENOUGH_STEPS
        is_due = is_late and steps >= self._fewest_steps and len(rows) >= self._next_look
        if self._has_spoken or not is_due:
            return
        self._next_look = len(rows) * 9 // 8  # So that all looks together cost a few of the last.
        hint = _about_episodes(rows, self._is_trained)
        if not hint and not self._is_trained:
            hint = _about_learning(rows)
        if hint:
            self._has_spoken = True
            log.warning("%s", hint)


def _about_episodes(rows: Sequence[Row], is_trained: bool) -> str:
    steps, episodes = rows[-1]["env_steps"], rows[-1]["episodes"]
    if not episodes:
        return (
            f"No episode has ended in {steps:,} steps, so there is no return, and no env has "
            "started afresh. In a new run, set max_episode_steps to a few hundred, or lower envs."
        )
    returns = _column(rows, "return_mean")
    is_early = len(returns) < _FEWEST_ITERATIONS or episodes < _FEWEST_EPISODES
    if is_early or not np.allclose(returns, returns[0], 1e-9, 0):
        return ""
    if returns[0] and (is_trained or np.ptp(_column(rows, "length_mean"))):
        return ""  # Every episode may reach the goal, which discounting makes it reach sooner.
    found = f"The reward has told no two of {episodes:,} episodes apart"
    if not returns[0]:
        found = f"No reward has been seen in {episodes:,} episodes"
    return (
        f"{found}: every return is {returns[0]:,.4g}, so there is nothing to learn from. Add a "
        "reward for progress towards the goal."
    )


def _about_learning(rows: Sequence[Row]) -> str:
    """Only where the return has never risen, on one task."""
    returns = _column(rows, "return_mean")
    if rows[-1].get("task_changes") or len(returns) < _FEWEST_ITERATIONS or _has_risen(returns):
        return ""
    start = f"The return has not risen in {rows[-1]['env_steps']:,} steps, and"
    at_bounds = _lately(rows, "actions_at_bounds")
    if at_bounds > _STUCK:
        return (
            f"{start} {at_bounds:.0%} of the actions are at their bounds. In a new run, lower lr, "
            "which may have driven them there."
        )
    # The entropy of continuous actions is differential, and healthy at 0 or below.
    name = "action_std" if rows[-1].keys() & {"action_std", "actions_at_bounds"} else "entropy"
    spreads, spread = _column(rows, name), _lately(rows, name)
    if len(spreads) and 0 <= spread < _COLLAPSED * spreads[0]:
        return (
            f"{start} the policy no longer explores: its {name} has collapsed from "
            f"{spreads[0]:.3g} to {spread:.2g}. In a new run, lower lr."
        )
    explained = _lately(rows, "explained_variance")
    if explained < _NOTHING_EXPLAINED:
        return (
            f"{start} the critic predicts nothing: its explained_variance is {explained:.2f}. "
            "Check that the observation has what the reward depends on."
        )
    return ""


def _has_risen(returns: np.ndarray[Any, Any]) -> bool:
    """Whether the last third is above the first tenth, or the first rows of a run that learns at
    once, by more than the last's own noise."""
    first = min(returns[: len(returns) // 10].mean(), returns[:3].mean())
    last = returns[-(len(returns) // 3) :]
    return bool(last.mean() - first > last.std())


def _lately(rows: Sequence[Row], name: str) -> float:
    """The median over the last third of the run, or NaN."""
    values = _column(rows[-(len(rows) // 3) :], name)
    return float(np.median(values)) if len(values) else np.nan


def _column(rows: Sequence[Row], name: str) -> np.ndarray[Any, Any]:
    return np.array([row[name] for row in rows if isinstance(row.get(name), int | float)], float)
