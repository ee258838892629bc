"""The settings that every algorithm has."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from flame_rl.errors import InputError
from flame_rl.spaces import Space

_UNSET_AS_NONE = ("log_std_init", "critic_hidden")


def setting(
    default: Any,
    meaning: str,
    low: float = 0,
    high: float = math.inf,
    alias: str = "",
    *,
    scheduled: bool = False,
) -> Any:
    """A field of a Settings class.

    Args:
        meaning: What `--help` says of it.
        low: With `high`, the range that a number may have.
        alias: Another name that it may be given by.
        scheduled: It may also be a schedule, which is text. Read it with `value_at`.
    """
    details = {"meaning": meaning, "low": low, "high": high, "alias": alias, "scheduled": scheduled}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=details)
    return dataclasses.field(default=default, metadata=details)


@dataclass(frozen=True, kw_only=True)
class LearningOptions:
    """How any algorithm is run. Each changes the weights, so each is saved."""

    overlap: bool = setting(False, "Collect while learning, with the weights of one update before.")
    compile: bool = setting(False, "Compile the whole gradient step. It needs a C++ compiler.")
    precision: Literal["float32", "bf16"] = setting("float32", "Of the learner's passes.")
    keep_reward_units: bool = setting(False, "With replay or data, do not normalize the rewards.")
    action_range: Any = setting(
        None, "For each continuous value, the [low, high] that the policy's -1 and 1 stand for."
    )
    image_features: int = setting(
        0, "Features of each image, from the Nature CNN; 0 chooses by its size.", 0, 65_536
    )


class Scale(NamedTuple):
    """What a recipe is made for."""

    executors: int
    observation_space: Space
    action_space: Space
    has_engine: bool
    """Whether a batched engine steps the env, so that steps are known to be cheap."""
    has_gpu: bool
    given: frozenset[str]
    """The settings that the user gave. They win over the recipe, which should follow them."""
    may_shard: bool = False
    """Whether the recipe may choose `shards`: the run has one agent and learns on CPUs, and either
    has asked for shards or has none of the user's code in its update."""

    def at_least(self, count: int) -> int:
        """The least multiple of `executors` that is `count` or more."""
        return -(-count // self.executors) * self.executors


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that every algorithm has. Extend it as a frozen dataclass,
    to add settings or to change defaults."""

    tolerates_lag: ClassVar[bool] = False
    """Whether the algorithm learns rightly from an older policy's steps, as `overlap` needs."""
    _has_critic: ClassVar[bool] = True
    """Whether there is one apart from the actor, which can take `critic_keys`."""
    _presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Other defaults: for another name of the algorithm, for "atari", "her" and "many_joints"."""

    envs: int = setting(16, "Envs that are live at once.", 1, 65_536, alias="n_envs")
    groups: int = setting(4, "Groups that the envs form: the most executors that can work.", 1)
    horizon: int = setting(32, "Steps of each env an iteration; 0 collects whole episodes.")
    episodes_per_iteration: int = setting(16, "Whole episodes, with horizon=0 or collect=.", 1)
    max_episode_steps: int = setting(0, "The time limit, in place of the env's own; 0 keeps that.")
    hidden: tuple[int, ...] = setting(
        (64, 64), "Widths of the built-in network.", 1, 65_536, alias="net_arch"
    )
    activation: Literal["tanh", "relu", "elu"] = setting("tanh", "Of the built-in network.")
    normalize_observations: bool = setting(
        True, "Scale by the running mean and standard deviation."
    )
    critic_keys: tuple[str, ...] = setting((), "Observation keys that only the critic sees.")
    info_keys: tuple[str, ...] = setting(
        (), "Keys of info that episodes keep. Numbers become metrics."
    )
    env_kwargs: dict[str, Any] = setting({}, "Arguments for the env.")
    engine: Literal["auto", "gymnasium", "vector", "device"] = setting(
        "auto",
        "gymnasium rules out batched engines; vector takes a Gymnasium VectorEnv; device keeps "
        "envs and steps on the learner's device.",
    )
    learner_threads: int = setting(1, "Threads of the learner. They change the weights.", 1, 1024)
    step_timeout: float = setting(0.0, "Seconds that a step or reset may take; 0 is no limit.")
    env_retries: int = setting(0, "Failures in a row after which an env is still rebuilt.")
    one_env: bool = setting(False, "Hold each executor to one live env.")
    recovery_steps: int = setting(10_000, "Longest episode rebuilt by replay; 0 turns that off.")
    eval_every: int = setting(0, "Iterations between evaluations; 0 is never.")
    eval_episodes: int = setting(10, "Episodes in each evaluation.", 1, alias="n_eval_episodes")
    checkpoint_seconds: float = setting(60.0, "Seconds between checkpoints.")
    keep_checkpoints: int = setting(3, "How many of the latest checkpoints are kept.", 2)

    @classmethod
    def defaults(cls, observation_space: Space, action_space: Space) -> dict[str, Any]:
        """Defaults that depend on the env. It may raise to refuse one."""
        return {}

    def for_batched_env(
        self, observation_space: Space, steps: int, given: frozenset[str]
    ) -> dict[str, Any]:
        """Other defaults for a BatchedEnv, whose steps cost the less the more envs there are.

        Args:
            observation_space: That of one env.
            steps: The run's budget.
            given: The settings that the user gave. They win, so the others should follow them.
        """
        return {}

    def scaled(self, scale: Scale) -> dict[str, Any]:
        """The recipe for `scale=`: defaults for these settings, `shards`, `overlap` and `compile`.

        This one spreads an iteration over a group for each executor, and keeps its size.
        """
        envs = self.envs if "envs" in scale.given else scale.at_least(self.envs)
        horizon = self.horizon and max(round(self.horizon * self.envs / envs), min(self.horizon, 8))
        found = {"groups": min(scale.executors, envs), "envs": envs, "horizon": horizon}
        return found | {"episodes_per_iteration": scale.at_least(self.episodes_per_iteration)}


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Settings):
    """The settings of an algorithm that can train a recurrent policy."""

    memory: Literal["none", "gru", "lstm"] = setting("none", "gru or lstm makes it recurrent.")
    memory_size: int = setting(
        None, "With memory, 64: its width.", 0, 4096, alias="lstm_hidden_size"
    )

    def __post_init__(self) -> None:
        only_with(self, self.memory != "none", 'memory="lstm" or "gru"', memory_size=64)
        if self.memory != "none" and not self.memory_size:
            raise InputError("With a memory, memory_size must be 1 or more.")


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(MemorySettings):
    """The settings of an algorithm that can train a recurrent policy by gradients."""

    sequence: int = setting(None, "With memory, 16: steps that gradients flow back through.")

    def __post_init__(self) -> None:
        super().__post_init__()
        only_with(self, self.memory != "none", 'memory="lstm" or "gru"', sequence=16)
        if self.memory != "none" and not self.sequence:
            raise InputError("With a memory, sequence must be 1 or more.")


def only_with(settings: Settings, applies: bool, condition: str, **defaults: float) -> None:
    """Fills in settings that default to None: with these values if they apply, and else with 0."""
    for name, default in defaults.items():
        if (given := getattr(settings, name)) is None:
            object.__setattr__(settings, name, default * applies)
        elif given and not applies:
            raise InputError(
                f"{name} applies only with {condition}. Set that, or leave {name} out."
            )


def in_use(settings: Settings) -> dict[str, Any]:
    """What a run records. A 0 for a setting that does not apply would outlive its reason."""
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    has_memory, is_prioritized = values.get("memory") != "none", values.get("prioritized")
    applies = dict.fromkeys(("memory_size", "sequence", "burn_in"), has_memory)
    applies |= dict.fromkeys(("priority_exponent", "importance"), bool(is_prioritized))
    is_ours = isinstance(settings, MemorySettings)
    values = {k: v for k, v in values.items() if v is not None or k not in _UNSET_AS_NONE}
    return {k: v for k, v in values.items() if v or not is_ours or applies.get(k, True)}


def preset(kind: type[Settings], name: str) -> dict[str, Any]:
    """The defaults that a settings class and its bases have under a name."""
    each = (vars(base).get("_presets", {}).get(name, {}) for base in reversed(kind.__mro__))
    return {key: value for values in each for key, value in values.items()}
