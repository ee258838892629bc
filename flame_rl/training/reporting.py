"""Turns an iteration's rollouts into metrics, and shows them while a run is in progress."""

import contextlib
import itertools
import math
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from flame_rl.rollout.request import RECENT_EPISODES, RolloutResult
from flame_rl.spaces import Array
from flame_rl.spaces.checks import flattened
from flame_rl.training.run import TrainState, as_json

_LONGEST_ARRAY = 16


def episode_metrics(state: TrainState, results: Sequence[RolloutResult]) -> dict[str, Any]:
    """Counts an iteration's steps and episodes into the state, and gives its first metrics."""
    counts, returns, lengths, latest = zip(*(result.stats for result in results), strict=True)
    state.env_steps += sum(result.steps for result in results)
    state.episodes += (ended := sum(counts))
    state.recent = list(itertools.chain(state.recent, *latest))[-RECENT_EPISODES:]
    means: Any = [None, None]
    if ended > RECENT_EPISODES:
        means = sum(returns) / ended, sum(lengths) / ended
    elif state.recent:
        means = np.mean(state.recent, axis=0).tolist()
    counters = {name: getattr(state, name) for name in ("iteration", "env_steps", "episodes")}
    return counters | {"return_mean": means[0], "length_mean": means[1]}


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
    if all(type(v) is int or (type(v) is float and math.isfinite(v)) for v in metrics.values()):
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
        batches = [batch for result in results for batch in result.batches.values()]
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


_SECONDS_BETWEEN_LINES = 2.0
_RATE_OVER_SECONDS = 10.0


class _Output:
    """Standard output, for a writer that must outlive a full disk, `| head` or a lost terminal."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except UnicodeError:
            self.write(text.encode("ascii", "backslashreplace").decode())
        except OSError:  # What stays in its buffer would fail again at exit.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        except (ValueError, AttributeError):  # Closed, or None.
            pass

    def flush(self) -> None:
        """Every write has done that."""

    def isatty(self) -> bool:
        return bool(self._stream) and not self._stream.closed and self._stream.isatty()


class ProgressDisplay:
    """Shows how a run is going: a live line on a terminal, and plain lines anywhere else."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._live: Any = None
        self._marks: deque[tuple[float, int, float]] = deque()
        self._line = self._shown = ""
        self._evaluated: float | None = None
        self._shown_at = -_SECONDS_BETWEEN_LINES

    def say(self, line: str) -> None:
        if not self._quiet:
            _Output().write(f"{line}\n")

    def begin(self, steps: int, done: float) -> None:
        self._marks.append((time.monotonic(), steps, done))
        output: Any = _Output()
        # A live line takes over sys.stdout, which only one run of a process can do.
        may_redraw = output.isatty() and threading.current_thread() is threading.main_thread()
        if self._quiet or not may_redraw or os.environ.get("TERM") == "dumb":
            return
        from rich import console, progress, table

        # What the program prints meanwhile passes through this console, and must stay as it is.
        plain = console.Console(
            file=output, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        text = progress.TextColumn(
            "{task.description}", markup=False, table_column=table.Column(no_wrap=True)
        )
        self._live = progress.Progress(
            progress.BarColumn(12),
            text,
            console=plain,
            transient=True,
            refresh_per_second=4,
            redirect_stderr=bool(sys.stderr) and sys.stderr.isatty(),
        )
        self._task = self._live.add_task("collecting", total=1.0, completed=done)
        self._live.start()

    def report(self, row: dict[str, Any], done: float) -> None:
        now, marks = time.monotonic(), self._marks
        while len(marks) > 1 and now - marks[1][0] > _RATE_OVER_SECONDS:
            marks.popleft()
        then, steps_then, done_then = marks[0]
        seconds, steps, fraction = now - then, row["env_steps"] - steps_then, done - done_then
        marks.append((now, row["env_steps"], done))
        parts = [f"{row['env_steps']:,} steps", f"{steps / seconds:,.0f} steps/s"]
        parts.append("return " + _number(row["return_mean"]))
        self._evaluated = row.get("eval_return_mean", self._evaluated)
        if self._evaluated is not None:
            parts.append("eval " + _number(self._evaluated))
        if failures := row.get("env_failures"):
            parts.append(f"env failures {failures:,}")
        self._line = f"iteration {row['iteration']}  " + "  ".join(parts)
        going = fraction > 0 and done < 1
        left = f"  {clock((1 - done) * seconds / fraction)} left" if going else ""
        if self._live:
            self._live.update(self._task, completed=done, description="  ".join(parts) + left)
        elif now - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._shown, self._shown_at = self._line, now
            self.say(self._line + left)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._live:
            self._live.stop()
        if self._line != self._shown and not kind:
            self.say(self._line)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
