"""A search: Optuna proposes trials in waves, and successive halving drops the weak ones.

Every decision waits for all the scores that it rests on, so none depends on executors or timing.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flame_rl.errors import InputError
from flame_rl.experiments.plan import Range, SweepPlan
from flame_rl.experiments.pool import Trial, TrialPool
from flame_rl.seeding import derive

RUNGS = (1 / 9, 1 / 3, 1.0)
"""Shares of the budget. At each but the last, the best third of the trials go on."""
_WAVES, _LEAST_WAVE, _DRAWS_FOR_A_POINT = 3, 4, 20


def planned_runs(trials: int) -> float:
    """The work of a search, in whole runs."""
    shares = (end - start for start, end in itertools.pairwise((0, *RUNGS)))
    return sum(math.ceil(trials / 3**number) * share for number, share in enumerate(shares))


def find_winner(plan: SweepPlan, pool: TrialPool, folder: Path) -> Trial:
    count, trials = plan.trials or 0, list[Trial]()
    waves = max(1, min(_WAVES, count // _LEAST_WAVE))
    for end in (count * (wave + 1) // waves for wave in range(waves)):
        if len(plan.proposals) < end:
            plan.proposals += _propose(plan, trials, end - len(plan.proposals))
            plan.save(folder)
        start = len(trials)
        for number, proposal in enumerate(plan.proposals[start:end], start + 1):
            name = f"trial-{number:0{len(str(count))}d}"
            trials.append(pool.add(name, _values(plan, proposal), plan.first_seed))
        pool.run(trials[start:], RUNGS[0], tries_again=False)
        if not plan.objective.endswith("success_rate") and not any(x.error for x in trials):
            pool.check_scored(trials, may_come_later=True)  # A mistyped objective is met early.
    finalists: list[Trial] = []
    while not finalists:  # If all that go to the end break down, the next best take their place.
        last = _run_to_the_end(plan, pool, trials)
        finalists, ended = _ranked(plan, last), {trial.folder for trial in last}
        trials = [trial for trial in trials if not (trial.folder in ended or trial.error)]
        if not trials:
            pool.check_scored(last)
    if len({trial._task for trial in finalists}) > 1 and not plan.earlier:
        raise InputError(
            "The curriculum has left the last trials on different tasks, so their scores cannot be "
            "compared. Search by eval_return_mean with eval_env_kwargs, or by a metric of your "
            "own, such as the level reached."
        )
    return finalists[0]


def _run_to_the_end(plan: SweepPlan, pool: TrialPool, trials: list[Trial]) -> list[Trial]:
    """Gives those that passed the last cut, or the last ones if all have failed before it."""
    pool.run(trials, RUNGS[0], tries_again=False)
    for rung in RUNGS[1:]:
        trials = _survivors(plan, trials) or trials
        pool.run(trials, rung, tries_again=False)
    return trials


def _survivors(plan: SweepPlan, trials: Sequence[Trial]) -> list[Trial]:
    """A trial is dropped only if a third of those on its task have earned a better score."""
    if plan.earlier:  # It must make the cuts that it has made.
        return _ranked(plan, trials)[: math.ceil(len(trials) / 3)]
    by_task, dropped = defaultdict(list), {trial.folder for trial in trials if trial.error}
    for trial in _ranked(plan, [trial for trial in trials if trial._is_earned]):
        by_task[trial._task].append(trial)
    for rivals in by_task.values():
        kept = math.ceil(len(rivals) / 3)
        dropped |= {x.folder for x in rivals[kept:] if x.score != rivals[kept - 1].score}
    return [trial for trial in trials if trial.folder not in dropped]


def _ranked(plan: SweepPlan, trials: Sequence[Trial]) -> list[Trial]:
    """Those that have a score, the best first. Of two with one score, the earlier comes first."""
    scored, sign = (x for x in trials if x.score is not None), 1 if plan.minimize else -1
    return sorted(scored, key=lambda trial: (sign * (trial.score or 0), trial.folder.name))


def _values(plan: SweepPlan, proposal: dict[str, Any]) -> dict[str, Any]:
    return {
        k: proposal[k] if isinstance(x, Range) else x[proposal[k]] for k, x in plan.axes.items()
    }


def _propose(plan: SweepPlan, trials: Sequence[Trial], count: int) -> list[dict[str, Any]]:
    """Up to `count` new points, from a new study: a search that was stopped has only its scores."""
    import optuna

    spaces = {key: _distribution(plan, key) for key in plan.axes}
    seed, verbosity = derive(plan.first_seed, len(trials)) % 2**32, optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        at_random = optuna.samplers.RandomSampler(seed)
        study, sign = optuna.create_study(direction="maximize"), -1 if plan.minimize else 1
        for params, trial in zip(plan.proposals, trials, strict=False):
            if trial.error or (trial._is_earned and trial._task == trials[0]._task):
                value = -math.inf if trial.score is None else sign * trial.score
                known = optuna.trial.create_trial(params=params, distributions=spaces, value=value)
                study.add_trial(known)
        guided = optuna.samplers.TPESampler(n_startup_trials=1, seed=seed)
        points = {repr(sorted(x.items())): x for x in plan.proposals}
        before = len(points)
        for draw in range(_DRAWS_FOR_A_POINT * (before + count)):
            # TPE keeps to the points that it likes, even once they have all been tried.
            study.sampler = guided if draw < 3 * count else at_random
            point = _rounded(plan, study.ask(spaces).params)
            points.setdefault(repr(sorted(point.items())), point)
            if len(points) == before + count:
                break
        return list(points.values())[before:]
    finally:
        optuna.logging.set_verbosity(verbosity)


def _rounded(plan: SweepPlan, params: dict[str, Any]) -> dict[str, Any]:
    """To four digits of a range's width or of the value, so that the winner can be typed."""
    for key, axis in plan.axes.items():
        if isinstance(axis, Range) and isinstance(value := params[key], float):
            size = value if axis.kind == "log" else axis.high - axis.low
            params[key] = min(
                max(round(value, 3 - math.floor(math.log10(size))), axis.low), axis.high
            )
    return params


def _distribution(plan: SweepPlan, key: str) -> Any:
    from optuna import distributions

    if not isinstance(axis := plan.axes[key], Range):
        return distributions.CategoricalDistribution(range(len(axis)))
    if plan.is_whole(key):
        return distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.kind == "log")
    return distributions.FloatDistribution(axis.low, axis.high, log=axis.kind == "log")
