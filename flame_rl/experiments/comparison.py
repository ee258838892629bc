"""`compare`: which of some groups of runs is better, and whether their seeds can tell."""

import csv
import io
import itertools
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from flame_rl.errors import InputError
from flame_rl.experiments import estimates
from flame_rl.rollout.request import RECENT_EPISODES
from flame_rl.training.parsing import parse
from flame_rl.training.run_groups import RunGroup, StoredRun, read_groups, shown

Folder = str | os.PathLike[str]
BETTER, UNCLEAR, TOO_FEW = "better", "no clear difference", "too few seeds to tell"
_MOVING_MEANS = ("return_mean", "success_rate")


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it for a table.

    Attributes:
        groups: A dict for each group of runs: by env, and then from the highest mean.
        notes: What was left out, and why.
    """

    metric: str
    groups: list[dict[str, Any]]
    notes: list[str]

    def to_json(self) -> str:
        return json.dumps(vars(self), default=str)

    def to_csv(self) -> str:
        writer = csv.DictWriter(text := io.StringIO(), self.groups[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _cell(x) for key, x in group.items()} for group in self.groups)
        return text.getvalue()

    def __str__(self) -> str:
        blocks = []
        for env, each in itertools.groupby(self.groups, lambda group: group["env"]):
            groups = list(each)
            rows = [["", "Seeds", "Mean", "IQM", f"Steps to {_number(groups[0]['threshold'])}"]]
            rows[0] += ["Seconds", "P(beats next)"]
            rows += map(_table_row, groups)
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            blocks.append(
                "\n".join(
                    [f"{shown(env)}: the last {shown(self.metric)}, with 95% intervals", *lines]
                )
            )
        return "\n\n".join([*blocks, *filter(None, ["\n".join(self.notes)])])


def compare(
    *folders: Folder | Iterable[Folder], metric: str = "return_mean", threshold: float | None = None
) -> Comparison:
    """Compares runs by the last value of a metric, in groups that differ only by seed.

    Args:
        folders: Run folders, or folders that hold them at any depth.
        metric: A key of `metrics.jsonl`, of which more is better.
        threshold: For the steps and seconds that runs take to reach it. The default is the env's
            registered `reward_threshold`, or else the median of the runs' scores.
    """
    paths = [
        x for given in folders for x in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
    if not paths:
        raise InputError('compare needs a folder of runs, as in compare("runs").')
    threshold = parse("threshold", threshold, float | None)
    groups, empty = read_groups(paths, metric)
    notes = _left_out(f"they have no value of {shown(metric)}", empty)
    rows = []
    for env in dict.fromkeys(group.env for group in groups):
        ours = _comparable([group for group in groups if group.env == env], notes)
        rows += _rank(ours, metric, threshold)
    if any(row["verdict"] == TOO_FEW for row in rows):
        notes.append(
            "To tell two groups apart takes at least 4 seeds of each, and 5 or more is usual."
        )
    return Comparison(metric, rows, notes)


def _comparable(groups: list[RunGroup], notes: list[str]) -> list[RunGroup]:
    """Finished runs, one for each seed. If there are none, all, cut to the shortest."""
    finished = {run.folder for group in groups for run in group.runs if run.has_finished()}
    every = [run for group in groups for run in group.runs]
    if finished:
        unfinished = (os.path.relpath(run.folder) for run in every if run.folder not in finished)
        notes += _left_out("they have not finished", list(unfinished))
    else:
        steps = max(
            min(x.last["env_steps"] for x in every), *(x.rows[0]["env_steps"] for x in every)
        )
        notes.append(
            f"No run on {shown(groups[0].env)} has finished, so these are as of {steps:,} steps."
        )
    kept, copies = [], []
    for group in groups:
        by_seed: dict[Any, StoredRun] = {}
        for run in (run for run in group.runs if run.folder in finished or not finished):
            if not finished:
                run = run._replace(rows=[row for row in run.rows if row["env_steps"] <= steps])
            if by_seed.setdefault(run.config.get("seed"), run) is not run:
                copies.append(os.path.relpath(run.folder))
        kept += [RunGroup(group.config, list(by_seed.values()))] * bool(by_seed)
    notes += _left_out("they repeat another run's settings and seed", copies)
    return kept


def _rank(groups: list[RunGroup], metric: str, threshold: float | None) -> list[dict[str, Any]]:
    scored = [(x, np.array([run.rows[-1][metric] for run in x.runs], float)) for x in groups]
    scored.sort(key=lambda pair: -pair[1].mean())
    if threshold is None:
        known = gymnasium.registry.get(groups[0].env) if metric.endswith("return_mean") else None
        threshold = known.reward_threshold if known else None
    if threshold is None:
        threshold = float(np.median(np.concatenate([scores for _, scores in scored])))
    rows = []
    for (group, scores), below in itertools.zip_longest(scored, scored[1:]):
        row: dict[str, Any] = {
            "env": group.env,
            "label": " ".join([shown(group.algorithm), *group.words_apart(groups)]),
        }
        row |= {
            "algorithm": group.algorithm,
            "settings": group.settings_apart(groups),
            "seeds": len(scores),
        }
        for name, statistic in (("mean", estimates.mean), ("iqm", estimates.interquartile_mean)):
            low, high = (
                estimates.bootstrap_interval(scores, statistic) if len(scores) > 1 else (None, None)
            )
            row |= {name: float(statistic(scores)), f"{name}_low": low, f"{name}_high": high}
        row |= _arrivals(group, metric, threshold) | _against(scores, below and below[1])
        rows.append(
            row | {"scores": scores.tolist(), "folders": [str(run.folder) for run in group.runs]}
        )
    return rows


def _arrivals(group: RunGroup, metric: str, threshold: float) -> dict[str, Any]:
    """Medians over the runs, in which one that never got there counts as the slowest."""
    firsts = []
    for run in group.runs:
        least = min(RECENT_EPISODES, run.rows[-1].get("episodes", 0)) * (metric in _MOVING_MEANS)
        rows = (x for x in run.rows if x[metric] >= threshold and x.get("episodes", 0) >= least)
        firsts.append(next(rows, {}))
    found: dict[str, Any] = {"threshold": threshold, "reached": sum(map(bool, firsts))}
    for name, key in (("steps", "env_steps"), ("seconds", "seconds")):
        median = float(np.median([row.get(key, math.inf) for row in firsts]))
        found[f"{name}_to_threshold"] = median if median < math.inf else None
    return found


def _against(scores: Any, below: Any) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(("probability_beats_next", "p_value", "verdict"))
    if below is not None:
        found["probability_beats_next"] = estimates.probability_of_improvement(scores, below)
        found["verdict"] = TOO_FEW
        if estimates.has_enough_seeds(len(scores), len(below)):
            p_value = found["p_value"] = estimates.p_value(scores, below)
            found["verdict"] = BETTER if p_value <= estimates.LEVEL else UNCLEAR
    return found


def _left_out(reason: str, names: list[str]) -> list[str]:
    listed = ", ".join(map(shown, names[:5])) + f" and {len(names) - 5} more" * (len(names) > 5)
    return [f"Left out, as {reason}: {listed}."] * bool(names)


def _table_row(group: dict[str, Any]) -> list[str]:
    cells = [group["label"], str(group["seeds"])]
    for name in ("mean", "iqm"):
        low, high = group[f"{name}_low"], group[f"{name}_high"]
        cells.append(
            _number(group[name]) + ("" if low is None else f" ({_number(low)} to {_number(high)})")
        )
    reached = f" ({group['reached']} of {group['seeds']})" * (group["reached"] < group["seeds"])
    cells += [
        _number(group["steps_to_threshold"]) + reached,
        _number(group["seconds_to_threshold"]),
    ]
    return [
        *cells,
        f"{group['probability_beats_next']:.2f}, {group['verdict']}" if group["verdict"] else "",
    ]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return (
        f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
    )
