"""What Stable-Baselines3's names mean there, as our settings.

Most are only another name, which `setting(alias=)` declares. A few say more than our setting does,
and so imply others. Those that we have no setting for are refused with a hint.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flame_rl.algorithms import schedules
from flame_rl.errors import InputError

FOR_STEPS = ("total_timesteps", "n_timesteps")
"""The budget of env steps, in Stable-Baselines3 and in its zoo."""

_INTENSITY = "Set intensity to batch_size * gradient_steps / (train_freq * n_envs)."
_NO_SDE = "There is no state-dependent exploration. Leave it out."
_NO_NOISE = "The policy explores by its own distribution. Leave it out."
_WIDTHS = "Set hidden to the width of each layer, as in hidden=64,64."
_HINTS = (
    (
        "ent_coef",
        "temperature",
        "The weight of entropy is learned. Its first value is temperature.",
    ),
    ("gradient_steps", "intensity", _INTENSITY),
    ("train_freq", "intensity", f"Each env takes `horizon` steps between updates. {_INTENSITY}"),
    ("training_intensity", "intensity", "Set intensity."),
    (
        "target_update_interval",
        "target_every",
        "Set target_every, which counts gradient steps, to target_update_interval * "
        "gradient_steps / (train_freq * n_envs).",
    ),
    ("target_update_interval", "tau", "The targets move by tau at every gradient step."),
    ("tau", "target_every", "The target is a whole copy, made every target_every gradient steps."),
    (
        "exploration_initial_eps",
        "explore_for",
        "Give epsilon a schedule: linear(INITIAL_EPS, FINAL_EPS, FRACTION).",
    ),
    ("normalize_advantage", "clip", "Advantages are always standardized."),
    ("clip_range_vf", "clip", "Leave it out. The critic learns normalized returns, unclipped."),
    ("use_sde", "hidden", _NO_SDE),
    ("use_sde_at_warmup", "hidden", _NO_SDE),
    ("sde_sample_freq", "hidden", _NO_SDE),
    ("action_noise", "temperature", _NO_NOISE),
    ("noise_std", "temperature", _NO_NOISE),
    ("optimize_memory_usage", "capacity", "Replay always stores each observation once."),
    ("n_steps", "population", "Set population and episodes_per_candidate."),
    ("n_steps", "horizon", "For the steps of each env in an iteration, set horizon."),
    ("n_delta", "top", "Set population to twice that. With no n_top, also set top to n_delta."),
    ("n_delta", "population", "Set population to twice that."),
    ("zero_policy", "population", "The policy's outputs always start at 0."),
    ("alive_bonus_offset", "survival_bonus", "Set survival_bonus, with the opposite sign."),
    ("learning_rate", "max_speed", "Set max_speed and step."),
    ("policy", "hidden", "The network follows from the spaces. Set hidden, or pass network=."),
    ("policy_kwargs", "hidden", "Set hidden (net_arch) and activation, or pass network=."),
    ("activation_fn", "activation", 'Set activation to "tanh", "relu" or "elu".'),
    ("use_lstm", "memory", "Set memory=lstm."),
    ("n_lstm_layers", "memory", "The memory has one layer. Leave it out."),
    ("normalize", "hidden", "Set normalize_observations. Rewards need no normalizer."),
    ("frame_stack", "connectors", "Pass the connector FrameStack, as in FrameStack(4)."),
    ("env_wrapper", "wrappers", "Set wrappers (--wrapper)."),
    ("tensorboard_log", "tensorboard", "Set tensorboard=true, which writes into the run folder."),
    ("eval_freq", "eval_every", "Set eval_every, which counts iterations, to eval_freq / horizon."),
    ("callback", "callbacks", "Pass callbacks, each a function of (run, metrics, episodes)."),
    ("replay_buffer_class", "her", "For HerReplayBuffer, set her=true."),
    ("replay_buffer_kwargs", "her", "Set her=true and her_goals. Goals are always future ones."),
    ("goal_selection_strategy", "her", "Goals are always future ones. Leave it out."),
    ("her", "horizon", "Hindsight needs replay, so use sac, crossq or dqn."),
    ("dataset", "data", "Set data, or for an algorithm with replay, demos."),
    ("verbose", "quiet", "Leave it out. In Python, quiet=True prints nothing."),
    ("hidden_size", "hidden", _WIDTHS),
    ("hidden_sizes", "hidden", _WIDTHS),
    ("hidden_dim", "hidden", _WIDTHS),
    ("max_steps", "steps", "Set steps for the whole run, or max_episode_steps for each episode."),
    ("max_episodes", "steps", "A run's budget is steps or iterations."),
    ("time_limit", "max_episode_steps", "For the steps of an episode, set max_episode_steps."),
    ("num_workers", "workers", "Give workers= (--workers)."),
    ("log_dir", "out", "Give the run's folder as out= (--out)."),
)
"""Other libraries' names that we have no setting for, each with a setting that its hint needs."""

_ZERO_IS_OFF = ("target_kl", "desired_kl", "max_grad_norm")
_ALWAYS_OFF = (
    *("clip_range_vf", "action_noise", "policy_kwargs", "tensorboard_log", "callback"),
    *("replay_buffer_class", "replay_buffer_kwargs"),
)
NONE_IS_OFF = (*_ZERO_IS_OFF, *_ALWAYS_OFF)
"""The names that other libraries turn off with None: our settings, and then those that we lack."""

FORM_HINTS = {
    "hidden": " Give one list of widths, which the actor and the critic both get. Where there is "
    "a setting critic_hidden, that gives the critics others."
}
"""Said of a value in a form that only other libraries take."""

_IMPLIED = {
    "learning_rate": ("decay_lr", "critic_lr_factor"),
    "net_arch": ("critic_hidden",),
    "batch_size": ("intensity",),
    "n_envs": ("intensity",),
}
_DQN_TRAIN_FREQ = 4
"""Stable-Baselines3's default. For its other algorithms with replay it is 1."""


def hint_for(name: str, known: Collection[str]) -> str | None:
    """What to use for a name that is not among the `known` ones, if it is another library's."""
    return next((hint for theirs, ours, hint in _HINTS if theirs == name and ours in known), None)


def our_value(name: str, value: Any) -> Any:
    """The number for a word that Stable-Baselines3 takes under a name that we share."""
    if name == "target_entropy" and str(value).strip().lower() == "auto":
        return -1.0
    if name in _ZERO_IS_OFF and _is_none(value):
        return 0.0
    return value


def asks_for_nothing(name: str, value: Any) -> bool:
    """Whether this only turns off a feature of another library, which we do not have."""
    return name in _ALWAYS_OFF and _is_none(value)


def _is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def implied_by(borrowed: Iterable[str]) -> set[str]:
    """The settings that these names decide beside their own. As flags, they win over a file's."""
    return {setting for name in borrowed for setting in _IMPLIED.get(name, ())}


def translate(
    kind: type, given: Mapping[str, Any], spelled: Mapping[str, str], presets: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings to put over those given, so that each borrowed name means what it does at home.

    What a name only implies gives way to a setting that is given.

    Args:
        kind: The algorithm's settings class.
        given: Parsed settings and arguments, under our names.
        spelled: For each of them that was given under another name, that name.
        presets: The defaults that this run has in place of those of `kind`.
    """
    values: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(kind)}
    values |= {**presets, **given}
    borrowed = set(spelled.values())
    _check(values, spelled)
    implied: dict[str, Any] = {}
    if "learning_rate" in borrowed:  # One constant rate, for every network.
        implied |= {"decay_lr": False, "critic_lr_factor": 1.0}
    if spelled.get("hidden") == "net_arch":
        implied["critic_hidden"] = values["hidden"]
    if "lstm_hidden_size" in borrowed:
        implied["memory"] = "lstm"
    if borrowed & {"batch_size", "n_envs"} and {"intensity", "warm_up"} <= values.keys():
        # There, one gradient step follows train_freq steps of every env, whatever its size.
        train_freq = _DQN_TRAIN_FREQ if "target_every" in values else 1
        n_envs = values["envs"] if "n_envs" in borrowed else 1
        implied["intensity"] = values["minibatch"] / (train_freq * n_envs)
    found = {name: x for name, x in implied.items() if name in values and name not in given}
    if "learning_rate" in borrowed and {"top", "population", "lr"} <= values.keys():
        # Their ARS divides by the returns' sample deviation, and ours by the population's.
        returns = 2 * values["top"]
        found["lr"] = _times(values["lr"], math.sqrt((returns - 1) / returns))
    is_ppo = {"epochs", "clip"} <= values.keys()
    if spelled.get("minibatch") == "batch_size" and is_ppo and not values.get("scale"):
        # There, the steps left over are a gradient step too. Here that many share them evenly.
        steps, size = values["envs"] * values["horizon"], values["minibatch"]
        count = math.ceil(steps / size)
        if count > max(1, round(steps / size)):
            found["minibatch"] = math.ceil(steps / count)
    return found


def _check(values: Mapping[str, Any], spelled: Mapping[str, str]) -> None:
    """Refuses the names that cannot mean here what they do at home."""
    if "steps" in spelled and "steps_per_iteration" in values and "held_out" in values:
        raise InputError(
            f"{spelled['steps']} counts env steps, and learning from data takes none. Give steps, "
            "which counts gradient steps."
        )
    if spelled.get("memory_size") == "lstm_hidden_size" and values["memory"] == "gru":
        raise InputError("lstm_hidden_size is an LSTM's width. For a GRU's, set memory_size.")
    target = values.get("target_entropy")
    if spelled and isinstance(target, float) and target < 0 and target != -1:
        renamed = ", ".join(f"{ours} for {theirs}" for ours, theirs in spelled.items())
        raise InputError(
            f"target_entropy={target:g} is unclear beside Stable-Baselines3's names: there it is "
            'the total, and here it is for each action value. Leave it out for their "auto". Or '
            f"give it for each value, and use our names: {renamed}."
        )


def _times(value: float | str, factor: float) -> float | str:
    """A number or a schedule, multiplied."""
    if not isinstance(value, str):
        return value * factor
    schedule = schedules.read(value)
    return str(schedule._replace(values=tuple(each * factor for each in schedule.values)))
