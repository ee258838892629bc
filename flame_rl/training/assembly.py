"""Builds the course that an algorithm and an env call for, new or from a checkpoint."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.agents.learners import LearnerPool
from flame_rl.agents.roster import Roster
from flame_rl.agents.team import Team
from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.generation import PopulationSettings
from flame_rl.algorithms.replayed import ReplaySettings
from flame_rl.algorithms.settings import Settings
from flame_rl.errors import InputError
from flame_rl.rollout.orders import Probe
from flame_rl.seeding import Purpose
from flame_rl.storage import checkpoints, policies
from flame_rl.training import playing
from flame_rl.training.collection import Collection
from flame_rl.training.courses import Course, Evolution, Solo
from flame_rl.training.learner import Recipe
from flame_rl.training.plan import Plan
from flame_rl.training.run_settings import RunSettings
from flame_rl.training.schedule import Schedule

_TRIAL_EPISODES, _TRIAL_STEPS = 4, 1000

log = logging.getLogger("flame")


def resolve_settings(
    kind: type[Algorithm], given: dict[str, Any], plan: Plan, probe: Probe, collection: Collection
) -> Settings:
    defaults = kind.Settings.defaults(probe.observation_space, probe.action_space)
    defaults |= {"eval_every": 10} if plan.eval_env else {}
    settings: Settings = kind.Settings(**defaults | given)
    evolving = isinstance(settings, PopulationSettings)
    if plan.collect and (evolving or probe.agents):
        raise InputError(
            f"{'Evolution strategies' if evolving else 'Many agents'} take no collect=, which "
            "plays one policy's episode. Put your loop's changes in an env wrapper."
        )
    if evolving and probe.agents:
        raise InputError("Evolution strategies take an env of one agent. Use ppo or dqn.")
    if isinstance(settings, ReplaySettings) and settings.warm_up >= (plan.steps or math.inf):
        log.warning("warm_up is as long as the run, so nothing will be learned. Lower it.")
    open_questions = {"episodes_per_iteration", "gamma"} & vars(settings).keys() - given.keys()
    if not (probe.agents and open_questions):
        return settings
    found = _defaults_for_games(settings, probe, collection)
    return dataclasses.replace(settings, **{k: found[k] for k in open_questions & found.keys()})


def _defaults_for_games(settings: Settings, probe: Probe, collection: Collection) -> dict[str, Any]:
    """From a few games at random."""
    cap = settings.max_episode_steps or _TRIAL_STEPS
    trial = list(
        playing.play_game(collection, "train", probe, None, _TRIAL_EPISODES, Purpose.PROBE, cap)
    )
    length, found = float(np.concatenate([result.lengths for result in trial]).mean()), {}
    if settings.horizon:  # Whole games, as many as take about the steps that fragments would.
        count = max(1, round(settings.horizon / length * settings.envs / settings.groups))
        found["episodes_per_iteration"] = count * settings.groups
    batches = [batch for result in trial for batch in result.batches.values()]
    gamma = getattr(settings, "gamma", None)
    if isinstance(gamma, float) and not any(batch.terminated.any() for batch in batches):
        # Values that reach far past every game's time limit rest on nothing but each other.
        return found | {"gamma": min(gamma, max(0.9, round(1 - 2.5 / length, 4)))}
    return found


def assemble(
    recipe: Recipe,
    extra: RunSettings,
    plan: Plan,
    collection: Collection,
    checkpoint: dict[str, Any] | None,
    folder: Path,
) -> Course:
    probe, init = recipe.probe, Path(plan.init).expanduser() if plan.init else None
    schedule = Schedule(recipe.settings, recipe.seed, probe, bool(plan.collect))
    if probe.agents:
        pool = None
        if extra.learners:
            collection.provide_torch(probe)
            pool = LearnerPool(collection.runner, extra.learners, extra.learner_gpu)
            collection.adopt(pool.service)
        team = Team(schedule, collection, Roster(recipe, probe.agents, pool), extra)
        if checkpoint:
            with _fitting(folder):
                team.restore(checkpoint, folder)
        else:
            team.found(init)
        if team.needs_torch():
            collection.provide_torch(probe)
        return team
    extra.check_one_agent()
    learner = recipe.build()
    if learner.blueprint.network.needs_torch:
        collection.provide_torch(probe)
    if checkpoint:
        if "policies" in checkpoint:
            raise InputError(f"{folder} is for an env of many agents. Use that env.")
        learner.check_fits(checkpoint["blueprint"], folder, bounds=True)
        with _fitting(folder):
            learner.restore(checkpoint)
    elif init:
        learner.start_from(policies.read_start(init), init)
    evolving = isinstance(recipe.settings, PopulationSettings)
    return (Evolution if evolving else Solo)(schedule, collection, learner)


@contextlib.contextmanager
def _fitting(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        raise checkpoints.misfit(folder, " ".join(f"{error!r:.200}".split())) from error
