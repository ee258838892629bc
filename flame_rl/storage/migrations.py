"""Brings what earlier releases stored up to today's format. Past this, code sees only that.

A new default is a migration too: a run that has no value for the setting gets the one it ran with.
"""

import re
from typing import Any

import numpy as np

from flame_rl.envs.spec import is_atari
from flame_rl.spaces.images import BY_SHAPE

FORMAT = 4

BEFORE_THE_SETTING = {"renormalize_actor": False}
"""What an algorithm did, and any that extends it, in runs that have no value for these settings."""

_DEFAULTS_BEFORE_4: dict[str, dict[str, Any]] = {
    "flame_rl.algorithms.ppo": {"adapt_gamma": False, "many_joints": False},
    "flame_rl.algorithms.reinforce": {"adapt_gamma": False},
    "flame_rl.algorithms.sac": {"adapt_gamma": False},
    "flame_rl.algorithms.crossq": {"warm_up": 1000} | BEFORE_THE_SETTING,
    "flame_rl.algorithms.dqn": {"huber": 1.0},
}
_GUESSES_BEFORE_3 = {"images": BY_SHAPE, "masks": "action_mask"}
_OPTIONS_BEFORE_3 = {"overlap": False, "compile": False, "precision": "float32"}
_ALGORITHMS_BEFORE_3 = {
    "flame_rl.algorithms.dqn:R2D2": "r2d2",
    "flame_rl.algorithms.sac:RNNSAC": "rnnsac",
}
"""Classes that have become presets."""
_WITHOUT_REWARD_NORMALIZER = ("ppo", "reinforce", "bc", "es", "ars", "pgpe")
_NORMALIZER_STATE = re.compile(r"((?:connectors\.)?env_to_policy\.\d+\.)variance0")


def upgrade_algorithm(name: str) -> str:
    return _ALGORITHMS_BEFORE_3.get(name, name)


def upgrade_settings(
    settings: dict[str, Any], algorithm: str, env: str, format: int, eval_env: str | None
) -> None:
    """In place, for the settings of a `config.toml`."""
    if format < 4:
        settings.update(_settings_before_4([algorithm], eval_env is not None) | settings)
        module = "sac" if algorithm == "rnnsac" else algorithm
        settings.update(_DEFAULTS_BEFORE_4.get(f"flame_rl.algorithms.{module}", {}) | settings)
        if is_atari(env):
            settings["env_kwargs"] = _with_earlier_protocol(settings.get("env_kwargs", {}))
        if is_atari(eval_env):
            settings["eval_env_kwargs"] = _with_earlier_protocol(settings["eval_env_kwargs"])
    if format >= 3:
        return
    earlier = _GUESSES_BEFORE_3 | _OPTIONS_BEFORE_3
    if algorithm in ("ppo", "sac", "rnnsac"):
        earlier["share_encoder"] = False
    settings.update(earlier | settings)
    # A variant of a MuJoCo task took its own step, whose rewards have other last bits.
    is_variant = settings.get("env_kwargs") or {*settings.get("info_keys", ())} - {"action_mask"}
    if is_variant and not env.startswith("brax:"):
        settings["engine"] = "gymnasium"


def upgrade_content(content: dict[str, Any], format: int) -> None:
    """In place, for a policy file, a checkpoint or a dataset's shard."""
    standing = content.get("standing", {})
    if format < 2:
        for state in filter(None, standing.get("cursors", {}).values()):
            state["memory"] = np.zeros((len(state["open"]), 0), np.float32)
    if format < 3:
        _add_guesses(content)
    if format < 4:
        _keep_normalizing(content)
        if "blueprint" in content:
            # A policy file of then does not say what calls its run had made.
            content |= {"env_params": {}, "env_calls": standing.get("env_calls")}
        if "recent" in standing:
            standing["recent"] = [(*episode, 1) for episode in standing["recent"]]
        if standing.get("best"):
            standing["best"] |= {"task": "", "episodes": 0, "env_params": {}, "calls": 0}
        if ahead := standing.pop("ahead", None):
            plan = {"acting": ahead[0], "calls": ahead[1], "params": {}, "task_id": ""}
            standing["next_rollouts"] = plan


def upgrade_sweep(record: dict[str, Any]) -> None:
    """In place, for a `sweep.json`."""
    record.setdefault("data", {})
    if record["format"] < 4:
        has_eval_env = "eval_env" in record["given"] | record["vary"]
        names = record["vary"].get("algorithm") or [record["given"].get("algorithm")]
        earlier = {"settings": _settings_before_4(names, has_eval_env), "seeds": record["seeds"]}
        record |= {"minimize": False, "earlier": earlier}


def defaults_before_4(kind: type) -> dict[str, Any]:
    """For the runs that an earlier sweep has yet to start. A stored run has its own values."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):  # A subclass's own default has not changed.
        found = {name: value for name, value in found.items() if name not in vars(base)}
        found |= _DEFAULTS_BEFORE_4.get(base.__module__, {})
    return found


def _settings_before_4(algorithms: list[Any], has_eval_env: bool) -> dict[str, Any]:
    settings = {"keep_time_limits": True, "keep_normalizers": True, "action_range": []}
    settings["shards"] = 0
    if not all(name in _WITHOUT_REWARD_NORMALIZER for name in algorithms):
        settings["keep_reward_units"] = True
    return settings | ({"eval_env_kwargs": {}} if has_eval_env else {})


def _keep_normalizing(content: Any) -> None:
    """As every policy in it did: with an epsilon in each variance, and under any wrapper."""
    if isinstance(content, dict):
        if {"defaults", "connectors", "network"} <= content.keys():
            content["keeps_normalizers"] = True
        for key in [*content]:
            if isinstance(key, str) and (found := _NORMALIZER_STATE.fullmatch(key)):
                content[f"{found[1]}epsilon"] = np.array(1e-8)
        content = list(content.values())
    for part in content if isinstance(content, list | tuple) else ():
        _keep_normalizing(part)


def _with_earlier_protocol(kwargs: dict[str, Any] | str) -> dict[str, Any] | str:
    """An Atari game's arguments, which are stored as text if TOML cannot hold one of them."""
    if isinstance(kwargs, str):
        return kwargs.replace("{", "{'protocol': 'ale-py', ", 1)
    return {"protocol": "ale-py"} | kwargs


def _add_guesses(content: dict[str, Any]) -> None:
    """To every policy: the latest, the best, and those of many agents."""
    for key, part in content.items():
        if key == "blueprint":
            part.update(_GUESSES_BEFORE_3)
        elif isinstance(part, dict):
            _add_guesses(part)
