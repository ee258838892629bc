"""The record of a score: which weights it is for, on which task, and over how many episodes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

OF_EPISODES = ("return_mean", "length_mean", "success_rate")
_OF_THE_ENV = ("eval_", "info/", "reward/")


class Score(NamedTuple):
    """One value of a metric, as a row of `metrics.jsonl` has it.

    Attributes:
        oldest: With `newest`, the range of the weights that played, each by its count of updates.
        task: Names what a curriculum had changed by then, and is empty if nothing. The rest of
            the task is in the run's `config.toml`.
        episodes: How many the row's means are over, or 0 if it does not say.
    """

    value: float | None
    oldest: int
    newest: int
    task: str
    episodes: int

    @classmethod
    def of(cls, row: Mapping[str, Any], metric: str) -> "Score":
        value, iteration = row[metric] if is_number(row.get(metric)) else None, row["iteration"]
        if is_evaluation(row, metric):
            task, episodes = row.get("eval_task_id", ""), row.get("eval_episodes", 0)
            return cls(value, iteration, iteration, task, episodes)
        # A loss, or a level that a callback reports, means the same under any curriculum.
        is_of_task = metric.endswith(OF_EPISODES) or metric.startswith(_OF_THE_ENV)
        task = row.get("task_id", "") if is_of_task else ""
        oldest = row.get("return_since", iteration - 1) if metric in OF_EPISODES else iteration - 1
        return cls(value, oldest, max(oldest, iteration - 1), task, row.get("return_episodes", 0))


def is_evaluation(row: Mapping[str, Any], metric: str) -> bool:
    """An offline run's only episodes are those of evaluation."""
    return metric.startswith("eval_") or ("gradient_steps" in row and metric in OF_EPISODES)


def last_score(rows: Sequence[Mapping[str, Any]], metric: str) -> Score | None:
    """That of where the rows end. An earlier value never stands in for a NaN, for another
    policy's evaluation, or for a later task."""
    row = next((row for row in reversed(rows) if metric in row), None)
    # Up to format 3, whose rows do not count their episodes, a run could end unevaluated.
    if row is None or (
        is_evaluation(row, metric) and row is not rows[-1] and "eval_episodes" in row
    ):
        return None
    score = Score.of(row, metric)
    is_current = score.task == Score.of(rows[-1], metric).task
    return score if is_current and score.value is not None else None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)
