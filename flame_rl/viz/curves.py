"""Learning curves. Runs that differ only by seed are drawn as their mean and their range."""

import itertools
import logging
import math
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.errors import InputError
from flame_rl.naming.imports import require_extra
from flame_rl.spaces import Array
from flame_rl.storage.files import output_file
from flame_rl.storage.scores import Score, is_evaluation, is_number
from flame_rl.training.run_groups import RunGroup, StoredRun, read_groups, shown, words

AXES = {"steps": "env_steps", "time": "seconds", "iterations": "iteration"}
_POINTS, _COLUMNS, _MOST_LABELS = 500, 3, 10
_KINDS = (".png", ".svg")

log = logging.getLogger("flame")


@dataclass
class Curve:
    """One line of a plot: the runs that differ only by seed."""

    task: str
    label: str
    runs: list[Array]
    """For each seed, its x and y values [2, points]."""
    is_offline: bool = False
    changes: list[float] = field(default_factory=list)
    """The x values at which a curriculum changed the task."""

    def band(self) -> tuple[Array, Array]:
        """The x values that every run covers, and each run's y values there [runs, points]."""
        first, last = max(run[0, 0] for run in self.runs), min(run[0, -1] for run in self.runs)
        x = np.linspace(first, last, _POINTS * int(first <= last))
        return x, np.array([np.interp(x, *run) for run in self.runs])


def read_curves(
    folders: Sequence[Path], metric: str, axis: str, is_optional: bool = False
) -> list[Curve]:
    for folder in (x for x in folders if x.suffix.lower() in _KINDS and not x.is_dir()):
        quoted = shlex.quote(str(folder))
        raise InputError(f"{folder} is not a run folder. Name the picture as --out {quoted}.")
    groups, empty = read_groups(folders, metric)
    if empty and not is_optional:
        log.warning("Left out, as they have no value of %s: %s", metric, ", ".join(empty))

    return [curve for group in groups for curve in _curves_of(group, metric, AXES[axis])]


def _curves_of(group: RunGroup, metric: str, x_key: str) -> Iterator[Curve]:
    """Seeds have one curve only if their curricula changed the task alike, at the same steps."""
    alike = defaultdict(list)
    for run in group.runs:
        rows = [row for row in run.rows if is_number(row.get(metric))]
        measured = rows if is_evaluation(rows[0], metric) else run.rows
        stages = itertools.groupby(measured, lambda row: Score.of(row, metric).task)
        firsts = [(task, next(stage)) for task, stage in stages]
        changes = tuple((task, row["iteration"]) for task, row in firsts if task)
        points = np.array([(row.get(x_key), row[metric]) for row in rows], float).T
        alike[changes].append((run, points, [row.get(x_key, 0) for _, row in firsts[1:]]))
    for same in alike.values():
        runs, points, places = zip(*same, strict=True)
        label = _label(group, runs, is_part=len(alike) > 1)
        yield Curve(
            group.title, label, list(points), "gradient_steps" in runs[0].rows[0], places[0]
        )


def plot(folders: Sequence[Path], path: Path, metric: str, axis: str) -> None:
    require_extra("plot", "Plotting", "matplotlib")
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], list[Curve]] = defaultdict(list)
    for curve in read_curves(folders, metric, axis):
        panels[curve.task, metric].append(curve)
    terms = _reward_terms(folders) if metric == "return_mean" else []
    for term in terms:
        for curve in read_curves(folders, term, axis, is_optional=True):
            panels[curve.task, term].append(curve)
    rows, columns = math.ceil(len(panels) / _COLUMNS), min(len(panels), _COLUMNS)
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with output_file(path, *_KINDS) as draft, matplotlib.rc_context(style):
        figure = Figure(figsize=(1.5 + 4.5 * columns, 3.8 * rows), layout="constrained")
        for number, ((task, name), curves) in enumerate(panels.items(), 1):
            units = {"gradient steps" if x.is_offline else "env steps" for x in curves}
            xlabel = " or ".join(sorted(units)) if axis == "steps" else AXES[axis]
            labels = {"title": textwrap.fill(task, 50), "xlabel": xlabel, "ylabel": name}
            _draw(figure.add_subplot(rows, columns, number, **labels), curves)
        figure.savefig(draft, dpi=120)


def _reward_terms(folders: Sequence[Path]) -> list[str]:
    """The metrics of the terms of a BatchedEnv's reward, each of which gets a panel too."""
    runs = (run for group in read_groups(folders, "iteration")[0] for run in group.runs)
    return list({key: None for run in runs for key in run.rows[-1] if key.startswith("reward/")})


def _draw(axes: Any, curves: Sequence[Curve]) -> None:
    from matplotlib.ticker import EngFormatter

    lines = []
    for number, curve in enumerate(curves):
        colour, (x, ys) = f"C{number}", curve.band()
        dashes = ("-", "--", ":")[number // 10 % 3]  # There are ten colours.
        dot = "o" if len(x) and x[0] == x[-1] else ""
        lines += axes.plot(x, ys.mean(axis=0), dashes + dot, color=colour, linewidth=1.5)
        axes.fill_between(x, ys.min(axis=0), ys.max(axis=0), color=colour, alpha=0.2, linewidth=0)
        for place in curve.changes if len(curve.changes) <= _MOST_LABELS else ():
            axes.axvline(place, color=colour, linestyle=":", linewidth=0.6)
        for run in curve.runs:  # Those that have come further than the rest go on alone.
            axes.plot(*run[:, run[0] >= x.max(initial=0)], color=colour, linewidth=0.6)
    best = sorted(
        range(len(curves)), key=lambda i: -np.mean([run[1, -1] for run in curves[i].runs])
    )
    named = sorted(best[:_MOST_LABELS])
    title = f"{len(named)} that end highest, of {len(curves)}" if len(named) < len(curves) else None
    entries = [lines[i] for i in named], [curves[i].label for i in named]
    axes.legend(*entries, title=title, frameon=False, fontsize="small", title_fontsize="small")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _label(group: RunGroup, runs: Sequence[StoredRun], is_part: bool) -> str:
    apart = [f"{text:.45}" for text in words(group.settings_apart)]
    label = " ".join([shown(group.algorithm), *(apart if len(apart) <= 3 else [*apart[:3], "..."])])
    seeds = sorted({run.config.get("seed", 0) for run in runs})
    if is_part:
        return f"{label} (seed {', '.join(map(str, seeds))})"
    kind = "seeds" if len(seeds) == len(runs) else "runs"
    return f"{label} ({len(runs)} {kind})" if len(runs) > 1 else label
