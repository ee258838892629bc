"""Learning curves. Runs that differ only by seed are drawn as their mean and their range."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.errors import InputError
from flame_rl.imports import require_extra
from flame_rl.spaces import Array
from flame_rl.storage.files import CONFIG, output_file
from flame_rl.storage.run_folder import METRICS, read_config, read_metrics
from flame_rl.training.config import LIMITS, MAY_CHANGE
from flame_sdk.internal import suggest

AXES = {"steps": "env_steps", "time": "seconds", "iterations": "iteration"}
_NO_BEARING = {"seed", "format", "versions", "settings", *MAY_CHANGE} - {*LIMITS, "callbacks"}
_EVALUATION = {"eval_env", "eval_every", "eval_episodes"}
_POINTS, _COLUMNS = 500, 3
_KINDS = (".png", ".svg")

log = logging.getLogger("flame")


@dataclass
class Curve:
    """One line of a plot: the runs that differ only by seed."""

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
    ignored = _NO_BEARING - _EVALUATION if metric.startswith("eval_") else _NO_BEARING
    kinds: dict[str, tuple[dict[str, Any], list[Array], set[Any]]] = {}
    known: dict[str, None] = {}
    empty = []
    for folder in dict.fromkeys(run for given in folders for run in _runs_in(given)):
        whole, rows = read_config(folder), read_metrics(folder)
        config = {k: v for k, v in (whole | whole["settings"]).items() if k not in ignored}
        known |= {key: None for row in rows for key, value in row.items() if _is_number(value)}
        pairs = ((row.get(AXES[axis]), row.get(metric)) for row in rows)
        if not (points := [pair for pair in pairs if all(map(_is_number, pair))]):
            empty.append(folder.name)
            continue
        _, runs, seeds = kinds.setdefault(repr(sorted(config.items())), (config, [], set()))
        runs.append(np.array(points, float).T)
        seeds.add(whole.get("seed"))
    if not kinds:
        hint = suggest(metric, known)
        if metric.startswith("eval_") and "eval_return_mean" not in known:
            hint = "A run evaluates only with the setting eval_every."
        elif not known or metric == "return_mean":
            hint = "Wait until an episode has ended."
        raise InputError(f"No run has a value of {metric!r} to draw. {hint}")
    if empty:
        log.warning("Left out, as they have no value of %s: %s", metric, ", ".join(empty))
    configs = [config for config, _, _ in kinds.values()]
    return [
        Curve(config["env"].strip("<>"), _label(config, configs, len(runs), len(seeds)), runs)
        for config, runs, seeds in kinds.values()
    ]


def _runs_in(folder: Path) -> list[Path]:
    """A run, or the runs that a folder holds."""
    if folder.suffix.lower() in _KINDS and not folder.is_dir():
        raise InputError(f"{folder} is not a run folder. Name the picture as --out {folder}.")
    folder = folder.expanduser().resolve()
    inside = [] if (folder / CONFIG).exists() else sorted(folder.glob(f"*/{METRICS}"))
    return [path.parent for path in inside] or [folder]


def plot(folders: Sequence[Path], path: Path, metric: str, axis: str) -> None:
    require_extra("plot", "Plotting", "matplotlib")
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[str, list[Curve]] = defaultdict(list)
    for curve in read_curves(folders, metric, axis):
        panels[curve.env].append(curve)
    rows, columns = math.ceil(len(panels) / _COLUMNS), min(len(panels), _COLUMNS)
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with output_file(path, *_KINDS) as draft, matplotlib.rc_context(style):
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


def _label(config: dict[str, Any], configs: list[dict[str, Any]], runs: int, seeds: int) -> str:
    """The algorithm, and whatever sets it apart from others of that algorithm on its env."""
    alike = [c for c in configs if all(c[key] == config[key] for key in ("algorithm", "env"))]
    apart = [f"{k}={v!s:.30}" for k, v in config.items() if any(c.get(k) != v for c in alike)]
    words = [config["algorithm"].strip("<>"), *apart[:3], *["..."] * (len(apart) > 3)]
    return " ".join(words) + (
        f" ({runs} {'seeds' if seeds == runs else 'runs'})" if runs > 1 else ""
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
