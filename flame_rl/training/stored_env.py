"""The task that a stored run names, for `flame eval` and `make_env`."""

import functools
import logging
from pathlib import Path
from typing import Any

from flame_rl import algorithms
from flame_rl.envs.spec import is_atari, is_brax, kwargs_for
from flame_rl.envs.wrappers import after_calls, parse_wrappers
from flame_rl.errors import InputError
from flame_rl.naming import calls
from flame_rl.naming.imports import check_stored
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.files import CONFIG
from flame_rl.storage.run_folder import read_config
from flame_rl.training.config import is_unrecorded
from flame_rl.training.evaluation import PLAY_SETTINGS
from flame_rl.training.parsing import parse

log = logging.getLogger("flame")


def task_of(
    run: Path,
    given: dict[str, Any],
    allow_imports: bool,
    is_evaluation: bool,
    checkpoint: str | None = None,
) -> tuple[str, dict[str, Any]]:
    """The env, and the settings that say how it is run, with the run's curriculum.

    Args:
        given: Keywords that win over the run's. `env_kwargs` are added to the run's, and
            `eval_env_kwargs` replace those and the curriculum.
        is_evaluation: Whether the run's `eval_env` and `eval_env_kwargs` apply.
        checkpoint: The one as of which the curriculum is taken. None is the latest.
    """
    given = dict(given)
    env, added = given.pop("env", None), parse("env_kwargs", given.pop("env_kwargs", None), dict)
    if not env and run.is_file():
        raise InputError("A policy file does not name its env. Give one with --env.")
    config: dict[str, Any] = {"env": None, "settings": {}}
    if not env or (run / CONFIG).exists():
        config = read_config(run)
    stored, exact = config["settings"], given.pop("eval_env_kwargs", None)
    settings = {k: v for k, v in stored.items() if k in PLAY_SETTINGS and k not in given}
    if settings.get("envs") != 1:  # Only a run of one env says that no more can be had.
        settings.pop("envs", None)
    _check_wrappers(settings, config, run, allow_imports)
    if not env:
        env = config.get("eval_env", config["env"]) if is_evaluation else config["env"]
        _check_env(env, run, allow_imports)
    evaluated = config.get("eval_env", env)
    if is_evaluation and exact is None and (evaluated == env or is_unrecorded(evaluated)):
        exact = stored.get("eval_env_kwargs")
    settings |= given
    kwargs = stored.get("env_kwargs") if exact is None else exact
    if isinstance(kwargs, str) and is_unrecorded(kwargs):
        raise InputError(
            f"The run's env had arguments that it did not store: {kwargs}. Give them all, or none, "
            "as in --set 'eval_env_kwargs={}', and any function that builds it with --env."
        )
    kwargs = parse("env_kwargs", kwargs, dict)
    params, made = _curriculum(run, checkpoint, config) if exact is None else ({}, [])
    if exact is None:
        kwargs = kwargs_for(env, kwargs | params, config["env"])
    if made and added:
        log.warning(
            "The run's calls to call_envs are made after env_kwargs, and may undo them. To leave "
            "them out, give all of the env's arguments to flame eval as eval_env_kwargs."
        )
    if made:  # Each call sees the parameters of its time, and the latest then hold.
        latest = {name: value for name, value in (params | added).items() if name in params}
        made = [*made, ("set_env_params", [], latest)] if latest else made
        wrappers = parse_wrappers(settings.get("wrappers"))
        settings["wrappers"] = [*wrappers, functools.partial(after_calls, made)]
    return env, settings | {"env_kwargs": kwargs | added}


def _check_wrappers(
    settings: dict[str, Any], config: dict[str, Any], run: Path, allow_imports: bool
) -> None:
    wrappers = settings.get("wrappers", [])
    if not (isinstance(wrappers, list) and all(isinstance(x, str) for x in wrappers)):
        if config["algorithm"] in algorithms.ALGORITHMS:
            raise InputError(f"In {run / CONFIG}, wrappers must be a list of texts in quotes.")
        del settings["wrappers"]  # It is a setting of that algorithm's own.
    for name in map(calls.name_in, settings.get("wrappers", ())):
        if not name.isidentifier() or name == "RecordVideo":  # Gymnasium's others write no files.
            remedy = "Give its wrappers with --wrapper (wrappers=)"
            check_stored(name, f"The run in {run}", allow_imports, remedy)


def _check_env(env: str, run: Path, allow_imports: bool) -> None:
    if is_unrecorded(env):
        raise InputError(f"The run's env, {env}, cannot be rebuilt. Give one with --env.")
    if ":" in env and not (is_brax(env) or is_atari(env)):
        check_stored(env, f"The run in {run}", allow_imports, "Give the env with --env")


def _curriculum(run: Path, checkpoint: str | None, config: dict[str, Any]) -> tuple[Any, Any]:
    """The parameters that had been set, and the calls that had been made."""
    if not (run.is_file() or (run / checkpoints.POLICY).exists()):
        return {}, []
    stored = policies.read(checkpoints.choose(run, checkpoint))
    if stored["env_calls"] is None and "callbacks" in config:
        stored = checkpoints.latest(run) or stored
    return stored["env_params"], stored["env_calls"] or []
