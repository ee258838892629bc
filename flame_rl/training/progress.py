"""Shows how a run or a sweep is going."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from typing import Any, Self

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
        """After an iteration, with its metrics."""
        parts = ["return " + _number(row["return_mean"])]
        if "gradient_steps" in row:  # Offline, the only returns are those of evaluation.
            losses = {"loss": row.get("policy_loss"), "held out": row.get("held_out_loss")}
            parts = [f"{name} {_number(x)}" for name, x in losses.items() if x is not None]
        if row.get("success_rate") is not None:
            parts.append(f"success {row['success_rate']:.0%}")
        self._evaluated = row.get("eval_return_mean", self._evaluated)
        if self._evaluated is not None:
            parts.append("eval " + _number(self._evaluated))
        if failures := row.get("env_failures"):
            parts.append(f"env failures {failures:,}")
        self.show(f"iteration {row['iteration']}  ", row["env_steps"], parts, done)

    def show(self, heading: str, steps: int, parts: list[str], done: float) -> None:
        """`heading` is only for a plain line, which has no bar."""
        now, marks = time.monotonic(), self._marks
        while len(marks) > 1 and now - marks[1][0] > _RATE_OVER_SECONDS:
            marks.popleft()
        then, steps_then, done_then = marks[0]
        seconds, fraction = now - then, done - done_then
        marks.append((now, steps, done))
        parts = [f"{steps:,} steps", f"{(steps - steps_then) / seconds:,.0f} steps/s", *parts]
        self._line = heading + "  ".join(parts)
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
