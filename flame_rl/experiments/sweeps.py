"""`sweep`: many runs, over seeds, a grid or a search, as calls on one Runner."""

import contextlib
import itertools
import logging
import os
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flame_rl.envs.spec import EnvLike, EnvSpec, requirements
from flame_rl.errors import InputError
from flame_rl.experiments import search
from flame_rl.experiments.comparison import compare
from flame_rl.experiments.plan import DEFAULT_SEEDS, SweepPlan
from flame_rl.experiments.pool import Trial, TrialPool, forget_scores, refuse_foreign_run
from flame_rl.experiments.trial import RECORD
from flame_rl.launch.assembly import load_algorithm
from flame_rl.naming.imports import require_extra
from flame_rl.storage.files import CONFIG, SWEEP, holding
from flame_rl.training.config import RunConfig
from flame_rl.training.executors import Executors
from flame_rl.training.interrupts import unwinding_on_sigterm
from flame_rl.training.progress import ProgressDisplay
from flame_rl.training.run_groups import shown
from flame_sdk import Runner

_TRAINER_NEEDS = ("filelock", "safetensors", "tomli-w", "torch")
_WINNER = "winner"
_OF_THE_TASK = ("env", "env_kwargs", "wrappers", "max_episode_steps")
_TRIALS_OWN = re.compile(rf"(seed|trial)-\d+|\d+-.*=.*|{_WINNER}")

log = logging.getLogger("flame")


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`.

    Attributes:
        trials: Every run. Those of a search's winner, on fresh seeds, come last.
        winner: The settings that won a search, or else None.
        score: The mean of the winner's scores on those fresh seeds, less any that failed.
            None if a curriculum has left them on different tasks.
    """

    folder: Path
    trials: list[Trial]
    winner: dict[str, Any] | None = None
    score: float | None = None


def sweep(
    algorithm: str | type,
    env: EnvLike,
    *,
    out: str | os.PathLike[str],
    vary: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    trials: int | None = None,
    objective: str = "return_mean",
    minimize: bool | None = None,
    runner: Runner | None = None,
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Sweep:
    """Trains many runs side by side, each on one executor. Calling it again continues it.

    Other keywords are those of `train`, and hold for every run.

    Args:
        out: The folder that holds the runs' folders.
        vary: A list of values for each setting, or for a key such as "env_kwargs.gravity". A
            search also takes the ranges "log(LOW, HIGH)", "uniform(...)" and "int(...)".
        seeds: How many for each point of a grid, or for a search's winner. The default is 5.
        trials: Search with this many, in place of running the whole grid.
        objective: The metric that a search maximizes, such as "success_rate".
        minimize: Whether less of it is better.
    """
    if "resume" in settings:
        raise InputError("A sweep always continues what its folder holds, so leave resume out.")
    if minimize is not None and hasattr(load_algorithm(algorithm).Settings, "minimize"):
        settings["minimize"], minimize = minimize, False  # It is the algorithm's own.
    given = RunConfig.of(settings | {"algorithm": algorithm, "env": env}).given()
    plan = SweepPlan.of(given, vary, seeds, trials, objective, minimize or False)
    folder, display = Path(out).expanduser().absolute(), ProgressDisplay(quiet)
    needs = _requirements(plan)
    where = {"runner": runner, "workers": workers, "backend": backend, "address": address}
    with unwinding_on_sigterm(), holding(folder), contextlib.ExitStack() as stack:
        if (folder / CONFIG).exists():
            raise InputError(f"{folder} holds a run. Give the sweep a folder of its own.")
        is_new = not (folder / SWEEP).exists()
        useful = plan.most_at_once if is_new or plan.seeds else 256
        pool = stack.enter_context(contextlib.closing(Executors(where, useful, needs)))
        pool.preload("flame_rl.algorithms.api")
        plan.parse_values()
        plan.seeds = plan.seeds or (DEFAULT_SEEDS if is_new else 0)
        if not is_new:
            plan.take_on(folder, lambda: forget_scores(folder, only_if_none=bool(plan.trials)))
        elif any(folder.glob(f"**/{RECORD}")):
            raise InputError(f"{folder} holds trials, but no {SWEEP}. Choose another folder.")
        else:
            for config in folder.glob(f"**/{CONFIG}"):
                if _TRIALS_OWN.fullmatch(config.relative_to(folder).parts[0]):
                    refuse_foreign_run(config.parent)
        for name in (name for name, is_wanted in plan.reports.items() if is_wanted):
            require_extra(name, f"{name}=true", name)
        plan.save(folder)
        try:
            result = _run(plan, folder, pool, display)
        except BaseException as error:
            if not any(folder.glob(f"**/{CONFIG}")) and not isinstance(error, KeyboardInterrupt):
                _erase(folder)
            elif isinstance(error, KeyboardInterrupt):
                log.warning("Stopped. The same command continues the sweep in %s.", folder)
            raise
    _conclude(result, plan, display)
    return result


def _requirements(plan: SweepPlan) -> list[str]:
    if plan.trials:
        require_extra("search", "A search", "optuna")
    envs = [*plan.axes.get("env", ()), plan.given.get("env")]
    for env in (env for env in envs if isinstance(env, str) and ":" not in env):
        EnvSpec(env)
    return [*_TRAINER_NEEDS, *{need: None for env in envs for need in requirements(env)}]


def _run(plan: SweepPlan, folder: Path, workers: Executors, display: ProgressDisplay) -> Sweep:
    seeds, count = range(plan.first_seed, plan.first_seed + (plan.seeds or 0)), plan.trials
    what = (
        f"{count} trials, and the winner on {len(seeds)} fresh seeds"
        if count
        else f"{plan.most_at_once} runs"
    )
    display.say(f"Sweeping {what}, on {workers.runner.workers or 'no'} executor(s).")
    budget = search.planned_runs(count) + len(seeds) if count else plan.most_at_once
    with TrialPool(plan, folder, workers, display, budget) as pool:
        if count:
            _warn_of_varied_task(plan)
            winner = search.find_winner(plan, pool, folder).settings
            runs = [pool.add(f"{_WINNER}/seed-{s + 1}", winner, s + 1) for s in seeds]
        else:
            points = _grid(plan, folder)
            runs = [pool.add(f"{name}seed-{s}", x, s) for s in seeds for name, x in points]
        pool.run(runs, 1.0, tries_again=True)
        pool.check_scored(runs)
    if not count:
        return Sweep(folder, pool.trials)
    scores = [run.score for run in runs if run.score is not None]
    tasks = {run._task for run in runs if run.score is not None}
    score = statistics.fmean(scores) if len(tasks) == 1 else None
    winner = plan.as_spelled(winner)
    plan.save(folder, winner={key: shown(value) for key, value in winner.items()}, score=score)
    return Sweep(folder, pool.trials, winner, score)


def _warn_of_varied_task(plan: SweepPlan) -> None:
    is_fixed = plan.objective.startswith("eval_") and "eval_env_kwargs" in plan.given
    varied = [key for key in plan.axes if key.partition(".")[0] in _OF_THE_TASK]
    if varied and plan.objective.endswith("return_mean") and not is_fixed:
        log.warning(
            "%s changes the task, so the search will choose the task that pays most. To choose by "
            "one task, give eval_env_kwargs, and search by eval_return_mean.",
            varied[0],
        )


def _grid(plan: SweepPlan, folder: Path) -> list[tuple[str, dict[str, Any]]]:
    """The folder and the values of each point. Once it has a folder, it is known by its number."""
    if not plan.axes:
        return [("", {})]
    points = [dict(zip(plan.axes, x, strict=True)) for x in itertools.product(*plan.axes.values())]
    begun = sorted(path.relative_to(folder).parts[0] for path in folder.glob("*-*/seed-*"))
    known, named = {name.partition("-")[0]: name for name in reversed(begun) if "=" in name}, []
    for index, point in enumerate(points, 1):
        number = f"{index:0{len(str(len(points)))}d}"
        words = re.sub(r"[^\w.,=+-]+", "_", _words(point, ","), flags=re.ASCII)
        named.append((known.get(number, f"{number}-{words[:100]}") + "/", point))
    return named


def _words(values: Mapping[str, Any], separator: str) -> str:
    return separator.join(f"{key}={shown(value)}" for key, value in values.items())


def _erase(folder: Path) -> None:
    """Removes a sweep in which nothing was trained, so that a corrected one can take its place."""
    for record in list(folder.glob(f"**/{RECORD}")):
        record.unlink()
        with contextlib.suppress(OSError):
            os.removedirs(record.parent)  # It stops at the sweep's own folder, which has its lock.
    (folder / SWEEP).unlink()


def _conclude(result: Sweep, plan: SweepPlan, display: ProgressDisplay) -> None:
    if failed := [trial for trial in result.trials if trial.error]:
        log.warning(
            "%d of %d runs failed. See %s.",
            len(failed),
            len(result.trials),
            failed[0].folder / RECORD,
        )
    runs = result.trials[len(plan.proposals) :]
    if result.winner:
        count = sum(trial.score is not None for trial in runs)
        seeds = f"{count} of {plan.seeds}" if count != plan.seeds else count
        display.say(f"The winner is {_words(result.winner, ' ')}.")
        if result.score is not None:
            display.say(
                f"On {seeds} fresh seed(s), its {plan.objective} averages {result.score:,.4g}."
            )
    try:
        folders = [run.folder for run in runs if (run.folder / CONFIG).exists()]
        display.say(str(compare(folders, metric=plan.objective, minimize=plan.minimize)))
    except InputError as error:
        log.warning("%s", error)
    display.say(f"The sweep is in {os.path.relpath(result.folder)}")
