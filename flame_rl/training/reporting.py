"""A run's counters, and the metrics that each iteration's rollouts add to them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.rollout.request import RolloutResult
from flame_rl.spaces import Array
from flame_rl.spaces.infos import flattened
from flame_rl.storage.scores import is_number
from flame_rl.training.values import as_json


@dataclass
class TrainState:
    """A run's counters and records between two iterations. A checkpoint holds all of it."""

    iteration: int = 0
    env_steps: int = 0
    episodes: int = 0
    env_failures: int = 0
    seconds: float = 0.0
    recent: list[tuple[float, int, int]] = field(default_factory=list)
    """The return, length and first iteration of the episodes that the means are taken over."""
    successes: list[bool] = field(default_factory=list)
    """Whether each of those succeeded. It is empty until the env has told of one."""
    cohorts: dict[int, list[float]] = field(default_factory=dict)
    """By the iteration in which they began: the count and the total return of ended episodes."""
    task_id: str = ""
    """That of the latest training episodes."""
    task_changes: int = 0
    task_starts: tuple[int, int] = (1, 1)
    """The iterations in which the task before that one began, and that one."""
    next_stop_check: int = 0
    """The env steps before which `stop_return` does not have the policy play again."""
    cursors: dict[int, Any] = field(default_factory=dict)
    """Each group's RolloutState, as of the checkpoint. While training, the source has them."""
    env_calls: list[Any] = field(default_factory=list)
    lent_calls: int = 0
    """How many of those there were when scarce training envs last played an evaluation."""
    env_params: dict[str, Any] = field(default_factory=dict)
    """A change replaces the dict, since rollouts that are in flight keep theirs."""
    state: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    stopped_under: list[Any] | None = None
    """The limits that held when a callback or `stop_return` ended the run."""
    unfinished: dict[str, Any] | None = None
    """Between an iteration's update and its callbacks: its metrics so far, and its batches."""
    next_rollouts: dict[str, Any] | None = None
    """With `overlap`, as of the checkpoint: the fields of the RolloutPlan that is in flight."""

    def progress(self, config: Any) -> float:
        """How much of a RunConfig's budget is spent, from 0 to 1."""
        spent = (self.env_steps, config.steps), (self.iteration, config.iterations)
        return float(min(1.0, max(done / budget for done, budget in spent if budget)))

    def is_finished(self, config: Any) -> bool:
        was_stopped = self.stopped_under == [config.steps, config.iterations, config.stop_return]
        return not self.unfinished and (was_stopped or self.progress(config) >= 1)

    def is_due_to_stop(self, config: Any, pause_at: float) -> bool:
        is_paused = not self.unfinished and self.progress(config) >= pause_at
        return is_paused or self.is_finished(config)


def reward_metrics(results: Sequence[RolloutResult]) -> dict[str, float]:
    steps, terms = sum(result.steps for result in results), defaultdict[str, float](float)
    for result in results:
        for name, total in result.reward_terms.items():
            terms[f"reward/{name}"] += float(total) / steps
    return terms


def successes_of(results: Sequence[RolloutResult]) -> Array | None:
    """For each episode that ended in these. None if the env has told of none."""
    if all(result.successes is None for result in results):
        return None
    return np.concatenate(
        [np.zeros(len(x.cut), bool) if x.successes is None else x.successes for x in results]
    )


def timing_metrics(results: Sequence[RolloutResult], seconds: float) -> dict[str, float]:
    """Splits collection's seconds into work, the slowest executor's lag, and the rest."""
    busy: dict[str, float] = defaultdict(float)
    for result in results:
        busy[result.executor] += result.seconds
    mean, longest = sum(busy.values()) / len(busy), max(busy.values())
    return {
        "collect_seconds": mean,
        "wait_seconds": longest - mean,
        "transfer_seconds": max(0.0, seconds - longest),
    }


def as_row(metrics: dict[str, Any]) -> dict[str, Any]:
    """Strict JSON values: arrays as lists, and None for what is not finite.

    The numbers in a nested dict also get keys of their own.
    """
    known = (value for value in metrics.values() if value is not None)
    if all(type(value) in (int, float) and math.isfinite(value) for value in known):
        return metrics
    row = dict(as_json(metrics, "Metrics", parse_constant=lambda _: None))
    return row | {k: v for key in row for k, v in flattened(row[key], key) if is_number(v)}


class NumericMetrics(dict[str, Any]):
    """A row as callbacks get it. It lists only the numbers, since trackers take nothing else.

    Any other value, such as a `return_mean` of None, can still be read by its key.
    """

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in row.items() if is_number(value)})
        self._others = {key: value for key, value in row.items() if key not in self}
        self._order = list(row)

    def __missing__(self, key: str) -> Any:
        return self._others[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self._others.get(key, default))

    def whole(self) -> dict[str, Any]:
        values = self._others | self
        return {key: values[key] for key in (*self._order, *values) if key in values}


class InfoMetrics:
    """Metrics from the numbers that an env puts in `info`, under the setting `info_keys`."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._seen: set[str] | None = None
        """None until steps have come back."""

    def measure(self, results: Sequence[RolloutResult]) -> dict[str, float]:
        """Each key's mean over the steps, and over the last steps of the episodes that ended."""
        totals: dict[str, Any] = defaultdict(float)
        for result in results if self._keys else ():
            for part in result.batches.values():
                self._seen = {*(self._seen or ()), *part.table["infos"]}
            if result.info_totals:  # On a device, no step keeps its info.
                self._seen = {*(self._seen or ()), *(x[len("info/") :] for x in result.info_totals)}
            for name, total in result.info_totals.items():
                totals[name] += total
        return {name: float(total / count) for name, (total, count) in totals.items() if count}

    def unseen(self) -> list[str]:
        """A warning for each key that no step has had."""
        return [
            f"No info had the key {key!r}, which info_keys names. Check its spelling."
            for key in self._keys
            if self._seen is not None and not any(f"{x}/".startswith(f"{key}/") for x in self._seen)
        ]
