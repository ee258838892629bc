"""`compare`: which of some groups of runs is better, and whether their seeds can tell."""

import csv
import io
import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from flame_rl.errors import InputError
from flame_rl.experiments import estimates
from flame_rl.rollout.request import RECENT_EPISODES
from flame_rl.storage.scores import Score, is_number, last_score
from flame_rl.training.parsing import parse
from flame_rl.training.run_groups import RunGroup, StoredRun, read_groups, set_apart, shown, words

Folder = str | os.PathLike[str]
BETTER, UNCLEAR, TOO_FEW = "better", "no clear difference", "too few seeds to tell"
_MOVING_MEANS = ("return_mean", "success_rate")


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it for a table.

    Attributes:
        groups: A dict for each group of runs: by task, and then from the best mean.
        notes: What was left out, and why.
    """

    metric: str
    groups: list[dict[str, Any]]
    notes: list[str]

    def to_json(self) -> str:
        return json.dumps(vars(self), default=str)

    def to_csv(self) -> str:
        if not self.groups:
            return ""
        writer = csv.DictWriter(text := io.StringIO(), self.groups[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _cell(x) for key, x in group.items()} for group in self.groups)
        return text.getvalue()

    def __str__(self) -> str:
        blocks = []
        for task, each in itertools.groupby(self.groups, lambda group: group["task"]):
            groups = list(each)
            rows = [["", "Seeds", "Mean", "IQM", f"Steps to {_number(groups[0]['threshold'])}"]]
            rows[0] += ["Seconds", "P(beats next)"]
            rows += map(_table_row, groups)
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            blocks.append(
                "\n".join([f"{task}: the last {shown(self.metric)}, with 95% intervals", *lines])
            )
        return "\n\n".join([*blocks, *filter(None, ["\n".join(self.notes)])])


def compare(
    *folders: Folder | Iterable[Folder],
    metric: str = "return_mean",
    threshold: float | None = None,
    minimize: bool = False,
) -> Comparison:
    """Compares runs by the last value of a metric, in groups that differ only by seed.

    Only groups on the same task are ranked against each other.

    Args:
        folders: Run folders, or folders that hold them at any depth.
        metric: A key of `metrics.jsonl`.
        minimize: Whether less of it is better.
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
    by_task, left_out = defaultdict(list), defaultdict[str, list[str]](list)
    for group in groups:
        by_task[group.title].append(group)
    groups = [x for same in by_task.values() for x in _comparable(same, metric, notes, left_out)]
    notes += [note for reason, names in left_out.items() for note in _left_out(reason, names)]
    if early := [
        run
        for x in groups
        for run in x.runs
        if metric.startswith("eval_") and metric not in run.rows[-1]
    ]:
        notes.append(
            f"{len(early)} run(s) of an earlier release are scored by a policy from before their "
            "last. `flame eval` scores the last."
        )
    set_apart(groups)
    by_task.clear()
    for group in groups:
        by_task[group.title].append(group)
    sign = -1 if parse("minimize", minimize, bool) else 1
    rows = [row for same in by_task.values() for row in _rank(same, metric, threshold, sign)]
    if len(by_task) > len({group.env for group in groups}):
        notes.append(
            "Scores on different tasks are not ranked against each other. For one task, train "
            "with eval_env_kwargs, and compare eval_return_mean."
        )
    if any(row["verdict"] == TOO_FEW for row in rows):
        notes.append(
            "To tell two groups apart takes at least 4 seeds of each, and 5 or more is usual."
        )
    return Comparison(metric, rows, notes)


def _comparable(
    groups: list[RunGroup], metric: str, notes: list[str], left_out: dict[str, list[str]]
) -> list[RunGroup]:
    """Finished runs, one for each seed. If there are none, all, cut to the shortest.

    Runs whose curricula end at different tasks are put in different groups.
    """
    every = [run for group in groups for run in group.runs]
    finished, steps = {run.folder for run in every if run.has_finished()}, 0
    if not finished:
        firsts = (_with_value(run, metric)[0]["env_steps"] for run in every)
        steps = max(min(run.rows[-1]["env_steps"] for run in every), *firsts)
        notes.append(
            f"No run on {groups[0].title} has finished, so these are as of {steps:,} steps."
        )
    kept = []
    for group in groups:
        by_task: dict[str, dict[Any, StoredRun]] = defaultdict(dict)
        for run in group.runs:
            if not finished:
                run = run._replace(
                    rows=[x for x in _with_value(run, metric) if x["env_steps"] <= steps]
                )
            reason = ""
            if finished and run.folder not in finished:
                reason = "they have not finished"
            elif not (score := last_score(run.rows, metric)):
                reason = f"their last policy has no value of {shown(metric)}"
            elif by_task[score.task].setdefault(run.config.get("seed"), run) is not run:
                reason = "they repeat another run's settings and seed"
            if reason:
                left_out[reason].append(os.path.relpath(run.folder))
        for task, by_seed in by_task.items():
            curriculum = {"curriculum": task} if task else {}
            kept.append(RunGroup(group.config, group.task | curriculum, list(by_seed.values())))
    return kept


def _with_value(run: StoredRun, metric: str) -> list[dict[str, Any]]:
    return [row for row in run.rows if is_number(row.get(metric))]


def _rank(
    groups: list[RunGroup], metric: str, threshold: float | None, sign: int
) -> list[dict[str, Any]]:
    """Those of one task. `sign` is -1 where less is better."""
    scored = [
        (x, np.array([_with_value(run, metric)[-1][metric] for run in x.runs], float))
        for x in groups
    ]
    scored.sort(key=lambda pair: -sign * pair[1].mean())
    if threshold is None:
        known = gymnasium.registry.get(groups[0].env) if metric.endswith("return_mean") else None
        threshold = known.reward_threshold if known else None
    if threshold is None:
        threshold = float(np.median(np.concatenate([scores for _, scores in scored])))
    rows = []
    for (group, scores), below in itertools.zip_longest(scored, scored[1:]):
        row: dict[str, Any] = {
            "env": group.env,
            "task": group.title,
            "label": " ".join([shown(group.algorithm), *words(group.settings_apart)]),
            "algorithm": group.algorithm,
            "settings": group.settings_apart,
            "seeds": len(scores),
        }
        for name, share in (("mean", 0.0), ("iqm", 0.25)):
            row[name], row[f"{name}_low"], row[f"{name}_high"] = estimates.trimmed_mean(
                scores, share
            )
        row |= _arrivals(group, metric, threshold, sign)
        row |= _against(sign * scores, sign * below[1] if below else None)
        folders = [str(run.folder) for run in group.runs]
        rows.append(row | {"scores": scores.tolist(), "folders": folders})
    return rows


def _arrivals(group: RunGroup, metric: str, threshold: float, sign: int) -> dict[str, Any]:
    """Medians over the runs, in which one that never got there counts as the slowest."""
    firsts = []
    for run in group.runs:
        least = (
            min(RECENT_EPISODES, run.rows[-1].get("episodes", 0)) if metric in _MOVING_MEANS else 0
        )
        rows = (
            row
            for row in _with_value(run, metric)
            if sign * row[metric] >= sign * threshold and row.get("episodes", 0) >= least
            if Score.of(row, metric).task == group.task.get("curriculum", "")
        )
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
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return [f"Left out, as {reason}: {', '.join(map(shown, names[:5]))}{more}."] if names else []


def _table_row(group: dict[str, Any]) -> list[str]:
    cells = [group["label"], str(group["seeds"])]
    for name in ("mean", "iqm"):
        low, high = group[f"{name}_low"], group[f"{name}_high"]
        cells.append(
            _number(group[name]) + ("" if low is None else f" ({_number(low)} to {_number(high)})")
        )
    reached = (
        f" ({group['reached']} of {group['seeds']})" if group["reached"] < group["seeds"] else ""
    )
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
