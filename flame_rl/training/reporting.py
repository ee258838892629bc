"""A run's counters, and the metrics that each iteration's rollouts add to them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.rollout.request import RECENT_EPISODES, RolloutResult
from flame_rl.spaces import Array
from flame_rl.spaces.checks import flattened
from flame_rl.training.values import as_json

_LONGEST_ARRAY = 16


@dataclass
class TrainState:
    """A run's counters and records between two iterations. A checkpoint holds all of it."""

    iteration: int = 0
    env_steps: int = 0
    episodes: int = 0
    env_failures: int = 0
    seconds: float = 0.0
    recent: list[tuple[float, int]] = field(default_factory=list)
    """The return and length of the episodes that the means are taken over."""
    successes: list[bool] = field(default_factory=list)
    """Whether each of those succeeded. It is empty until the env has told of one."""
    cursors: dict[int, Any] = field(default_factory=dict)
    """Each group's RolloutState, as of the checkpoint. While training, the source has them."""
    env_calls: list[Any] = field(default_factory=list)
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


def episode_metrics(state: TrainState, results: Sequence[RolloutResult]) -> dict[str, Any]:
    """Counts an iteration's steps and episodes into the state, and gives its first metrics."""
    counts, returns, lengths, latest = zip(*(result.stats for result in results), strict=True)
    steps, ended = sum(result.steps for result in results), sum(counts)
    state.env_steps += steps
    state.episodes += ended
    rate = _success_rate(state, results)
    state.recent = list(itertools.chain(state.recent, *latest))[-RECENT_EPISODES:]
    means: Any = [None, None]
    if ended > RECENT_EPISODES:
        means = sum(returns) / ended, sum(lengths) / ended
    elif state.recent:
        means = np.mean(state.recent, axis=0).tolist()
    counters = {name: getattr(state, name) for name in ("iteration", "env_steps", "episodes")}
    terms: dict[str, float] = defaultdict(float)
    for result in results:
        for name, total in result.reward_terms.items():
            terms[f"reward/{name}"] += float(total) / steps
    return counters | {"return_mean": means[0], "length_mean": means[1]} | rate | terms


def successes_of(results: Sequence[RolloutResult]) -> Array | None:
    """For each episode that ended in these. None if the env has told of none."""
    if all(result.successes is None for result in results):
        return None
    return np.concatenate(
        [np.zeros(len(x.cut), bool) if x.successes is None else x.successes for x in results]
    )


def _success_rate(state: TrainState, results: Sequence[RolloutResult]) -> dict[str, float]:
    """Over the episodes that `return_mean` covers."""
    if (flags := successes_of(results)) is None and not state.successes:
        return {}
    counted = ~np.concatenate([result.cut for result in results])
    new = (np.zeros_like(counted) if flags is None else flags)[counted].tolist()
    known = (state.successes or [False] * len(state.recent)) + new
    state.successes, window = known[-RECENT_EPISODES:], known[-max(len(new), RECENT_EPISODES) :]
    return {"success_rate": sum(window) / len(window)} if window else {}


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
    return row | {k: v for key in row for k, v in flattened(row[key], key) if _is_number(v)}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


class NumericMetrics(dict[str, Any]):
    """A row as callbacks get it. It lists only the numbers, since trackers take nothing else.

    Any other value, such as a `return_mean` of None, can still be read by its key.
    """

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in row.items() if _is_number(value)})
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
        parts = (part for result in results for part in result.batches.values())
        batches = [part.to_batch() for part in parts] if self._keys else []
        found: dict[str, list[Array]] = defaultdict(list)
        for batch in batches:
            self._seen = {*(self._seen or ()), *batch.table["infos"]}
        tables = [dict(self._numbers(batch.table["infos"])) for batch in batches]
        for key in dict.fromkeys(key for table in tables for key in table):
            for batch, table in zip(batches, tables, strict=True):
                column = table[key] if key in table else np.zeros(len(batch.elapsed))
                ended = batch.final_rows[batch.terminated | batch.truncated]
                found[f"info/{key}_mean"].append(column[batch.step_rows + 1])
                found[f"info/{key}_final"].append(column[ended])
        joined = {name: np.concatenate(parts) for name, parts in found.items()}
        known = {name: values[values == values] for name, values in joined.items()}  # Less NaNs.
        return {name: float(values.mean()) for name, values in known.items() if len(values)}

    def _numbers(self, infos: dict[str, Array]) -> Iterator[tuple[str, Array]]:
        """The columns of one number: a key's own, those nested in it, or a short array's."""
        for key in self._keys:
            nested = [(k, x) for k, x in infos.items() if k.startswith(f"{key}/")]
            yield from nested
            if (
                not nested
                and key in infos
                and (values := infos[key].reshape(len(infos[key]), -1)).size
            ):
                if values.shape[1] == 1:
                    yield key, values[:, 0]
                elif values.shape[1] <= _LONGEST_ARRAY:
                    yield from ((f"{key}/{i}", column) for i, column in enumerate(values.T))

    def unseen(self) -> list[str]:
        """A warning for each key that no step has had."""
        return [
            f"No info had the key {key!r}, which info_keys names. Check its spelling."
            for key in self._keys
            if self._seen is not None and not any(f"{x}/".startswith(f"{key}/") for x in self._seen)
        ]
