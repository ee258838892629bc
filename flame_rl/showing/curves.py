"""Learning curves. Runs that differ only by seed are drawn as their mean and their range."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl import extras
from flame_rl.envs.trees import Array
from flame_rl.errors import InputError
from flame_rl.showing.outputs import output_file
from flame_rl.training.folder import read_config, read_metrics
from flame_runner.errors import suggest

AXES = {"steps": "env_steps", "time": "seconds", "iterations": "iteration"}
_NO_BEARING = (
    *("seed", "format", "versions", "settings", "checkpoint_every", "checkpoint_seconds"),
    *("keep_checkpoints", "learners", "learner_gpu", "tensorboard"),
)
_POINTS, _COLUMNS = 500, 3


@dataclass
class Curve:
    env: str
    label: str
    runs: list[Array]
    """For each seed, its x and y values [2, points]."""

    def band(self) -> tuple[Array, Array]:
        """The x values that every run covers, and each run's y values there [runs, points]."""
        first, last = max(run[0, 0] for run in self.runs), min(run[0, -1] for run in self.runs)
        x = np.linspace(first, last, _POINTS * int(first <= last))
        return x, np.array([np.interp(x, *run) for run in self.runs])


def read_curves(folders: Sequence[Path], metric: str, axis: str) -> list[Curve]:
    kinds: dict[str, tuple[dict[str, Any], list[Array]]] = {}
    known: dict[str, None] = {}
    for folder in dict.fromkeys(folder.expanduser().resolve() for folder in folders):
        config, rows = read_config(folder), read_metrics(folder)
        config = {k: v for k, v in (config | config["settings"]).items() if k not in _NO_BEARING}
        known |= {key: None for row in rows for key, value in row.items() if _is_number(value)}
        pairs = ((row.get(AXES[axis]), row.get(metric)) for row in rows)
        if points := [pair for pair in pairs if all(map(_is_number, pair))]:
            runs = kinds.setdefault(repr(sorted(config.items())), (config, []))[1]
            runs.append(np.array(points, float).T)
    if not kinds:
        wait = not known or metric == "return_mean"
        hint = "Wait until an episode has ended." if wait else suggest(metric, known)
        raise InputError(f"No run has a value of {metric!r} to draw. {hint}")
    configs = [config for config, _ in kinds.values()]
    return [Curve(c["env"].strip("<>"), _label(c, configs, len(r)), r) for c, r in kinds.values()]


def plot(folders: Sequence[Path], path: Path, metric: str, axis: str) -> None:
    extras.require("plot", "Plotting", "matplotlib")
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[str, list[Curve]] = defaultdict(list)
    for curve in read_curves(folders, metric, axis):
        panels[curve.env].append(curve)
    rows, columns = math.ceil(len(panels) / _COLUMNS), min(len(panels), _COLUMNS)
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with output_file(path, ".png", ".svg") as draft, matplotlib.rc_context(style):
        figure = Figure(figsize=(1.5 + 4.5 * columns, 3.8 * rows), layout="constrained")
        for number, (env, curves) in enumerate(panels.items(), 1):
            labels = {"title": env, "xlabel": AXES[axis].replace("_", " "), "ylabel": metric}
            _draw(figure.add_subplot(rows, columns, number, **labels), curves)
        figure.savefig(draft, dpi=120)


def _draw(axes: Any, curves: Sequence[Curve]) -> None:
    from matplotlib.ticker import EngFormatter

    lines = []
    for number, curve in enumerate(curves):
        colour, (x, ys) = f"C{number}", curve.band()
        dashes = ("-", "--", ":")[number // 10 % 3]  # There are ten colours.
        dot = "o" if len(x) and x[0] == x[-1] else ""
        lines += axes.plot(x, ys.mean(axis=0), dashes + dot, color=colour, linewidth=1.5)
        axes.fill_between(x, ys.min(axis=0), ys.max(axis=0), color=colour, alpha=0.2, linewidth=0)
        for run in curve.runs:  # Those that have come further than the rest go on alone.
            axes.plot(*run[:, run[0] >= x.max(initial=0)], color=colour, linewidth=0.6)
    axes.legend(lines, [curve.label for curve in curves], frameon=False, fontsize="small")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _label(config: dict[str, Any], configs: list[dict[str, Any]], seeds: int) -> str:
    """The algorithm, and whatever sets it apart from others of that algorithm on its env."""
    alike = [c for c in configs if all(c[key] == config[key] for key in ("algorithm", "env"))]
    apart = [f"{k}={v!s:.30}" for k, v in config.items() if any(c.get(k) != v for c in alike)]
    words = [config["algorithm"].strip("<>"), *apart[:3], *["..."] * (len(apart) > 3)]
    return " ".join(words) + (f" ({seeds} seeds)" if seeds > 1 else "")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
