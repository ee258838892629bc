"""The env that a stored run names, for `flame eval` and `make_env`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from flame_rl import algorithms
from flame_rl.envs.spec import EnvSpec, is_atari, is_brax
from flame_rl.errors import InputError
from flame_rl.naming import calls
from flame_rl.naming.imports import check_stored
from flame_rl.storage import checkpoints, policies
from flame_rl.storage.files import CONFIG
from flame_rl.storage.run_folder import read_config
from flame_rl.training.config import is_unrecorded
from flame_rl.training.evaluation import PLAY_SETTINGS
from flame_rl.training.parsing import parse


def env_of(
    run: Path,
    given: str | None,
    replaced: Collection[str],
    allow_imports: bool,
    key: str,
    checkpoint: str | None = None,
) -> tuple[str, dict[str, Any]]:
    """The env, and the settings that say how it is run.

    Args:
        given: Another env, in place of the run's.
        replaced: The settings that the caller has values for.
        key: "env", or "eval_env" for that one if the run has it.
        checkpoint: The one as of which a curriculum's parameters are taken. None is the latest.
    """
    if given and not (run / CONFIG).exists():
        return given, {}
    if run.is_file():
        raise InputError("A policy file does not name its env. Give one with --env.")
    config = read_config(run)
    settings = {k: v for k, v in config["settings"].items() if k in {*PLAY_SETTINGS} - {*replaced}}
    wrappers = settings.get("wrappers", [])
    if not (isinstance(wrappers, list) and all(isinstance(x, str) for x in wrappers)):
        if config["algorithm"] in algorithms.ALGORITHMS:
            raise InputError(f"In {run / CONFIG}, wrappers must be a list of texts in quotes.")
        del settings["wrappers"]  # It is a setting of that algorithm's own.
    for name in map(calls.name_in, settings.get("wrappers", ())):
        if not name.isidentifier() or name == "RecordVideo":  # Gymnasium's others write no files.
            remedy = "Give its wrappers with --wrapper (wrappers=)"
            check_stored(name, f"The run in {run}", allow_imports, remedy)
    if given or (key != "env" and key in config):
        settings.pop("env_kwargs", None)
    env = given or config.get(key, config["env"])
    if not given:
        if is_unrecorded([env, settings.get("env_kwargs")]):
            raise InputError(f"The run's env, {env}, cannot be rebuilt. Give one with --env.")
        if ":" in env and not (is_brax(env) or is_atari(env)):
            check_stored(env, f"The run in {run}", allow_imports, "Give the env with --env")
    if "env_kwargs" not in replaced and (run / checkpoints.POLICY).exists():
        params = policies.read(checkpoints.choose(run, checkpoint))["env_params"]
        if params and (given or env != config["env"]):  # Another env gets those that it has.
            known = spec.build().params if (spec := EnvSpec(env)).is_batched else ()
            params = {name: value for name, value in params.items() if name in known}
        if params:
            settings["env_kwargs"] = parse("env_kwargs", settings.get("env_kwargs"), dict) | params
    return env, settings
