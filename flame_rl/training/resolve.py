"""From a run's config and what its env is like, to its settings. Nothing here has a side effect.

Of a setting's values, the last of these wins: its field's default, the algorithm's `defaults` for
the spaces, its presets, those for a BatchedEnv, the recipe for `scale`, what suits a game's length,
that of the run in `init`, and the one that was given.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from flame_rl import algorithms
from flame_rl.algorithms.generation import PopulationSettings
from flame_rl.algorithms.offline import OfflineSettings
from flame_rl.algorithms.replay import ReplaySettings
from flame_rl.algorithms.settings import Scale, Settings, preset
from flame_rl.connectors.pipelines import is_own
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import is_atari
from flame_rl.errors import InputError
from flame_rl.nn.step import torch_can_compile
from flame_rl.policy.spec import NetworkSpec
from flame_rl.spaces import ActionLayout, unbounded
from flame_rl.spaces.images import interpret
from flame_rl.storage.policies import read_start, spaces_of
from flame_rl.training.adaptation import adaptive_defaults
from flame_rl.training.attributes import from_state
from flame_rl.training.config import MOST_SHARDS, RunConfig, RunSettings

_STEPS, _GRADIENT_STEPS = 1_000_000, 20_000
_OF_THE_CRITICS = ("critic_hidden", "compress_values")


def with_defaults(config: RunConfig, kind: type[Settings]) -> RunConfig:
    """Those of the arguments of `train`."""
    usual = _GRADIENT_STEPS if issubclass(kind, OfflineSettings) else _STEPS
    steps = config.steps or (None if config.iterations else usual)
    device = config.device or ("auto" if config.settings.get("engine") == "device" else "cpu")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return dataclasses.replace(config, seed=config.seed or 0, steps=steps, device=device)


def with_init(
    config: RunConfig, kind: type[Settings], blueprint: dict[str, Any], theirs: dict[str, Any]
) -> RunConfig:
    """With the settings that the networks in `init` were built for.

    Args:
        theirs: The settings of its run, if `init` is more than a policy file.
    """
    own = {field.name for field in dataclasses.fields(kind)}
    kept = {name: blueprint[name] for name in {"images", "masks"} & blueprint.keys() - own}
    network, layers = NetworkSpec(**blueprint["network"]), dict[str, Any]()
    if network.kind == "cnn":
        layers["share_encoder"] = network.shares_encoder
        layers["standardize_pixels"] = network.standardizes_pixels
    if network.kind != "own":
        layers |= {"hidden": tuple(network.hidden), "activation": network.activation}
    if network.memory_size and "memory" not in config.settings:
        layers |= {"memory": network.memory, "memory_size": network.memory_size}
    connectors = blueprint["defaults"]["env_to_policy"]
    layers["normalize_observations"] = any("NormalizeObservations" in x for x in connectors)
    layers |= {name: theirs[name] for name in _OF_THE_CRITICS if name in theirs}
    if "renormalize_actor" in own and network.kind == "mlp":
        layers["renormalize_actor"] = _has_actor_statistics(config)
    if network.head == "greedy":
        choices = ActionLayout(spaces_of(blueprint).action_space).choices
        layers["dueling"] = network.outputs > choices
        kept |= {"explore_for": 0.0} if "explore_for" in own else {}
    if network.image_features and "image_features" not in own:
        kept["image_features"] = network.image_features
    if is_converted := blueprint.get("is_converted"):
        if config.connectors is None:
            lines = [x for x in blueprint["connectors"]["env_to_policy"] if x != "Flatten()"]
            config = dataclasses.replace(config, connectors=lines or None)
        layers |= _of_converted_critics(config) if issubclass(kind, ReplaySettings) else {}
        kept |= {} if "masks" in own else {"masks": "none"}
        if network.head == "greedy":  # Its outputs are values, in the env's own units.
            layers["compress_values"] = False
            kept["keep_reward_units"] = True
    bases = map(algorithms.name_of, algorithms.find_algorithm(config.algorithm).__mro__)
    if is_converted or any(name in algorithms.ALGORITHMS for name in bases):
        kept |= {name: value for name, value in layers.items() if name in own}
    return dataclasses.replace(config, settings=kept | config.settings).parsed(kind)


def _of_converted_critics(config: RunConfig) -> dict[str, Any]:
    """The settings under which a converted policy's critics mean what they did, if it has any."""
    if not (learner := read_start(Path(str(config.init)).expanduser()).get("learner")):
        return {}
    critics = from_state(None, learner["attributes"]["critics"], torch.device("cpu"))
    widths = [critics[f"bias{index}"].shape[-1] for index in range(len(critics) // 2 - 1)]
    found: dict[str, Any] = {"critic_hidden": tuple(widths)}
    return found if config.settings.get("adapt_gamma") else found | {"gamma": learner["gamma"]}


def _has_actor_statistics(config: RunConfig) -> bool:
    """Those of CrossQ's renormalized actor are in a checkpoint, and in no policy file."""
    learner = read_start(Path(str(config.init))).get("learner", {})
    if learner.get("attributes", {}).get("renorm_body"):
        return True
    if config.settings.get("renormalize_actor"):
        raise InputError(
            f"{config.init} has no checkpoint with the statistics of a renormalized actor, so its "
            "policy would be lost. Set renormalize_actor=false."
        )
    return False


def settings_with(config: RunConfig, kind: type[Settings], defaults: dict[str, Any]) -> Settings:
    """With no `defaults`, these are right for all that says how to build the env."""
    values = preset(kind, algorithms.name_of(config.algorithm)) | defaults | config.split(kind)[0]
    if is_atari(config.env):
        keys = values.get("info_keys", kind.info_keys)
        values["info_keys"] = tuple(dict.fromkeys((*keys, "lives")))
    return kind(**values)


def resolve(config: RunConfig, kind: type[Settings], env: EnvInfo) -> tuple[Settings, RunConfig]:
    """The algorithm's settings, and the config with what the recipe chose of the run's own."""
    spaces = interpret(env.observation_space, env.images), env.action_space
    defaults, options = dict(kind.defaults(*spaces)), config.run_settings(kind)
    if config.eval_env or options.eval_env_kwargs is not None:
        defaults["eval_every"] = 10
    if env.limit > kind.recovery_steps > 0:
        defaults["recovery_steps"] = env.limit
    if is_atari(config.env) and not preset(kind, algorithms.name_of(config.algorithm)):
        defaults |= preset(kind, "atari")
    if config.settings.get("her"):
        defaults |= preset(kind, "her")
    defaults |= adaptive_defaults(config, kind, env, spaces)
    if env.critic_keys and kind._has_critic:
        defaults["critic_keys"] = env.critic_keys
    if (env.is_batched or env.is_on_device) and not config.collect:
        given = frozenset(config.settings)
        suited = _method(kind, "for_batched_env")
        settings = settings_with(config, kind, defaults)
        defaults |= suited(settings, spaces[0], config.steps or _STEPS, given)
        if not hasattr(kind, "stagger_episodes"):
            staggering = {"stagger_episodes": env.staggers}
            config = dataclasses.replace(config, settings=staggering | config.settings)
    if env.is_on_device:
        defaults["groups"] = 1
    if options.shards and env.agents:
        raise InputError(
            "shards takes an env of one agent. Leave shards out. For games, raise groups and envs, "
            "or set scale=auto; with several policies, learners gives each an executor."
        )
    has_engine = not (env.takes_own_step or config.collect or env.agents)
    has_gpu = str(config.device).startswith("cuda")
    scale = Scale(options.scale, *spaces, has_engine, has_gpu, frozenset(config.settings))
    if options.scale:
        may_shard = _may_shard(config, options, env)
        scale = scale._replace(executors=options.shards or options.scale, may_shard=may_shard)
        defaults |= _method(kind, "scaled")(settings_with(config, kind, defaults), scale)
        chosen = {name: defaults.pop(name, False) for name in ("overlap", "compile")}
        chosen["shards"] = min(defaults.pop("shards", 0), MOST_SHARDS) if may_shard else 0
        chosen["overlap"] = chosen["overlap"] and not (options.shards or chosen["shards"])
        chosen["compile"] = chosen["compile"] and torch_can_compile()
        chosen = {name: value for name, value in chosen.items() if not hasattr(kind, name)}
        config = dataclasses.replace(config, settings=chosen | config.settings)
    elif options.shards:  # A group for each, and the same batch.
        settings = settings_with(config, kind, defaults)
        defaults |= Settings.scaled(settings, scale._replace(executors=options.shards))
    if env.game_length:
        defaults |= _game_defaults(settings_with(config, kind, defaults), env)
    return settings_with(config, kind, defaults), config


def foreign_envs(config: RunConfig, kind: type[Settings]) -> int:
    """How many there are to be. They are built only once, so this must do without their spaces."""
    settings, given = settings_with(config, kind, {}), frozenset(config.settings)
    suited = _method(kind, "for_batched_env")(settings, unbounded(1), config.steps or _STEPS, given)
    return settings_with(config, kind, suited).envs


def _method(kind: type[Settings], name: str) -> Any:
    """A field of the user's may have the same name."""
    return next(x for base in kind.__mro__ if callable(x := vars(base).get(name)))


def _game_defaults(settings: Settings, env: EnvInfo) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if settings.horizon:  # Whole games, as many as take about the steps that rollouts would.
        count = max(1, round(settings.horizon / env.game_length * settings.envs / settings.groups))
        found["episodes_per_iteration"] = count * settings.groups
    gamma = getattr(settings, "gamma", None)
    if isinstance(gamma, float) and not env.game_terminates:
        # Values that reach far past every game's time limit rest on nothing but each other.
        found["gamma"] = min(gamma, max(0.9, round(1 - 2.5 / env.game_length, 4)))
    return found


def check_combination(config: RunConfig, kind: type[Settings], name: str) -> None:
    """Refuses the arguments and settings that do not go with an algorithm of this name."""
    options, has_replay = config.run_settings(kind), issubclass(kind, ReplaySettings)
    if issubclass(kind, OfflineSettings):
        if options.demos or not options.data:
            raise InputError(
                f"{name} learns from recorded episodes. Give them as data= (--set data=FOLDER), "
                "from collect(env, policy, out=FOLDER)."
            )
        if config.collect or options.overlap:
            raise InputError(f"{name} collects nothing, so leave out collect= and overlap.")
        if config.stop_return is not None and config.settings.get("eval_every") == 0:
            raise InputError(
                f"{name} has returns only when it evaluates, so stop_return needs eval_every."
            )
    elif options.data or (options.demos and not has_replay):
        remedy = "Give the episodes as" if has_replay else "Use sac, crossq or dqn with"
        raise InputError(
            f"{name} learns from steps that it collects. {remedy} demos=, or clone them with bc "
            "and start from that run with init=."
        )
    for setting, needed in (("demo_share", "demos"), ("her_goals", "her")) if has_replay else ():
        is_changed = config.settings.get(setting, getattr(kind, setting)) != getattr(kind, setting)
        if is_changed and not config.settings.get(needed, getattr(kind, needed, None)):
            raise InputError(f"{setting} applies only with {needed}. Set that, or leave it out.")
    if options.symmetry and issubclass(kind, OfflineSettings | PopulationSettings):
        raise InputError(f"{name} learns from no steps that it collects, so leave symmetry out.")
    if config.settings.get("engine") == "device":
        _check_device_engine(config, options, kind, name)
    if options.shards:
        _check_shards(config, options, kind, name)
    if options.overlap and not kind.tolerates_lag:
        raise InputError(
            f"{name} must learn from the policy that acted, so overlap does not apply. Use ppo or "
            "an algorithm with replay, or in one of your own, set Settings.tolerates_lag."
        )
    if issubclass(kind, PopulationSettings):
        if options.precision != "float32":
            raise InputError(f"{name} makes no passes on the learner, so leave precision out.")
        if options.act_device != "cpu":
            raise InputError("Each candidate has weights of its own, so leave act_device out.")


def _may_shard(config: RunConfig, options: RunSettings, env: EnvInfo) -> bool:
    """Whether a recipe may choose shards."""
    if env.agents or options.overlap or str(config.device) != "cpu":
        return False
    if "shards" in config.settings:
        return options.shards > 0
    return _is_all_ours(config)


def _is_all_ours(config: RunConfig) -> bool:
    """Whether an update runs none of the user's code, which may count on seeing every step."""
    connectors = config.with_code().connectors or ()
    if not isinstance(connectors, list | tuple) or config.network:
        return False
    is_ours = algorithms.name_of(config.algorithm) in algorithms.ALGORITHMS
    return is_ours and not any(map(is_own, connectors))


def _check_shards(config: RunConfig, options: RunSettings, kind: type[Settings], name: str) -> None:
    if issubclass(kind, ReplaySettings | OfflineSettings):
        faster = "compile=true" if config.settings.get("engine") == "device" else "scale=auto"
        raise InputError(
            f"shards is for on-policy algorithms, and {name} draws from one store of steps. Leave "
            f"shards out. {faster} speeds it up, as do learner_threads and a GPU."
        )
    if issubclass(kind, PopulationSettings):
        raise InputError(
            f"{name} has no gradients for shards to share. Leave shards out. scale=auto spreads "
            "its population."
        )
    if options.overlap:
        raise InputError(
            "A shard's executor both collects and learns, so overlap has nothing to hide. Give "
            "shards or overlap, not both."
        )
    if config.settings.get("engine") != "device" and str(config.device) != "cpu":
        raise InputError(
            f"shards with envs on the host learn on CPUs. Leave out device={config.device}, or "
            'for a shard on each GPU, set engine="device".'
        )
    if str(config.device).startswith("cuda:"):
        raise InputError(f'shards are dealt to all GPUs. Give device="cuda", not {config.device}.')


def _check_device_engine(
    config: RunConfig, options: RunSettings, kind: type[Settings], name: str
) -> None:
    settings, start = settings_with(config, kind, {}), 'With engine="device"'
    if issubclass(kind, OfflineSettings | PopulationSettings) or not settings.horizon:
        raise InputError(
            f"{start}, every env takes a fixed horizon of steps, and this run of {name} does not "
            "collect so. Use ppo, sac or dqn with a horizon, or leave engine out."
        )
    if config.settings.get("groups", 0) not in (0, options.shards or 1):
        raise InputError(f"{start}, the envs of a device are one batch. Leave groups out.")
    if options.scale:
        shards = "" if issubclass(kind, ReplaySettings) else "shards for several GPUs or "
        raise InputError(
            f"{start}, scale has no executors to use. Leave scale out. Raise envs, or set "
            f"{shards}learner_threads for several cores."
        )
    refused = {"collect": config.collect, "act_device": options.act_device != "cpu"}
    refused |= {x: getattr(options, x) for x in ("overlap", "wrappers", "demos")}
    refused |= {
        x: getattr(settings, x, 0) for x in ("her", "step_timeout", "env_retries", "one_env")
    }
    for setting in (name for name, is_given in refused.items() if is_given):
        raise InputError(
            f'{setting} needs envs on the host. Leave out {setting}, or set engine="auto".'
        )
