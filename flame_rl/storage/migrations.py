"""Brings what earlier releases stored up to today's format. Past this, code sees only that.

A new default is a migration too: a run that has no value for the setting gets the one it ran with.
"""

from typing import Any

import numpy as np

from flame_rl.spaces.images import BY_SHAPE

FORMAT = 4

_GUESSES_BEFORE_3 = {"images": BY_SHAPE, "masks": "action_mask"}
_OPTIONS_BEFORE_3 = {"overlap": False, "compile": False, "precision": "float32"}
_ALGORITHMS_BEFORE_3 = {
    "flame_rl.algorithms.dqn:R2D2": "r2d2",
    "flame_rl.algorithms.sac:RNNSAC": "rnnsac",
}
"""Classes that have become presets."""


def upgrade_algorithm(name: str) -> str:
    return _ALGORITHMS_BEFORE_3.get(name, name)


def upgrade_settings(
    settings: dict[str, Any], algorithm: str, env: str, format: int, has_eval_env: bool
) -> None:
    """In place, for the settings of a `config.toml`."""
    if format < 4:
        settings.update(_settings_before_4(has_eval_env) | settings)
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
        earlier = {"settings": _settings_before_4(has_eval_env), "seeds": record["seeds"]}
        record |= {"minimize": False, "earlier": earlier}


def _settings_before_4(has_eval_env: bool) -> dict[str, Any]:
    return {"keep_time_limits": True} | ({"eval_env_kwargs": {}} if has_eval_env else {})


def _add_guesses(content: dict[str, Any]) -> None:
    """To every policy: the latest, the best, and those of many agents."""
    for key, part in content.items():
        if key == "blueprint":
            part.update(_GUESSES_BEFORE_3)
        elif isinstance(part, dict):
            _add_guesses(part)
