"""A search: Optuna proposes trials in waves, and successive halving drops the weak ones.

Every decision waits for all the scores that it rests on, so none depends on executors or timing.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flame_rl.experiments.plan import Range, SweepPlan
from flame_rl.experiments.pool import Trial, TrialPool
from flame_rl.seeding import derive

RUNGS = (1 / 9, 1 / 3, 1.0)
"""Shares of the budget. At each but the last, the best third of the trials go on."""
_WAVES, _LEAST_WAVE = 3, 4


def planned_runs(trials: int) -> float:
    """The work of a search, in whole runs."""
    shares = (end - start for start, end in itertools.pairwise((0, *RUNGS)))
    return sum(math.ceil(trials / 3**number) * share for number, share in enumerate(shares))


def find_winner(plan: SweepPlan, pool: TrialPool, folder: Path) -> Trial:
    count, trials = plan.trials or 0, list[Trial]()
    waves = max(1, min(_WAVES, count // _LEAST_WAVE))
    for end in (count * (wave + 1) // waves for wave in range(waves)):
        if len(plan.proposals) < end:
            plan.proposals += _propose(plan, [trial.score for trial in trials], end - len(trials))
            plan.save(folder)
        for number in range(start := len(trials), end):
            name = f"trial-{number + 1:0{len(str(count))}d}"
            trials.append(pool.add(name, _values(plan, plan.proposals[number]), plan.first_seed))
        pool.run(trials[start:], RUNGS[0], tries_again=False)
        if not plan.objective.endswith("success_rate") and not any(x.error for x in trials):
            pool.check_scored(trials)  # A mistyped objective is met early.
    for rung in RUNGS[1:]:
        pool.check_scored(trials)
        trials = _ranked(trials)[: math.ceil(len(trials) / 3)]
        pool.run(trials, rung, tries_again=False)
    pool.check_scored(trials)
    return _ranked(trials)[0]


def _ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Of two with one score, the earlier comes first."""
    scored = (trial for trial in trials if trial.score is not None)
    return sorted(scored, key=lambda trial: (-(trial.score or 0), trial.folder.name))


def _values(plan: SweepPlan, proposal: dict[str, Any]) -> dict[str, Any]:
    return {
        k: proposal[k] if isinstance(x, Range) else x[proposal[k]] for k, x in plan.axes.items()
    }


def _propose(plan: SweepPlan, scores: list[float | None], count: int) -> list[dict[str, Any]]:
    """From a new study, so that a search that was stopped needs nothing but its scores."""
    import optuna

    spaces = {key: _distribution(plan, key) for key in plan.axes}
    seed, verbosity = derive(plan.first_seed, len(scores)) % 2**32, optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=seed)
        sampler = sampler if scores else optuna.samplers.RandomSampler(seed)  # type: ignore[assignment]
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for params, score in zip(plan.proposals, scores, strict=True):
            value = -math.inf if score is None else score
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=spaces, value=value)
            )
        return [_rounded(plan, study.ask(spaces).params) for _ in range(count)]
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
