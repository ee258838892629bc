"""What a run is to do: the arguments of `train`, checked, and as `config.toml` records them."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from flame_rl import algorithms
from flame_rl.algorithms.settings import LearningOptions, Settings, preset, setting
from flame_rl.connectors import text
from flame_rl.connectors.base import Connector
from flame_rl.envs.spec import is_atari
from flame_rl.envs.wrappers import parse_wrappers
from flame_rl.errors import InputError
from flame_rl.naming import calls, imports
from flame_rl.naming.imports import find_function, require_extra
from flame_rl.spaces.images import RULES
from flame_rl.storage.data_spec import DataSpec
from flame_rl.storage.tracking import TRACKERS
from flame_rl.training import borrowed_names
from flame_rl.training.parsing import parse, parse_settings, spellings, without_aliases
from flame_rl.training.values import is_same_record, plain, to_record, with_plain_scalars

LIMITS = ("steps", "iterations", "stop_return")
CODE = ("algorithm", "env", "eval_env", "collect", "network", "connectors", "callbacks")
DATA = ("data", "demos")
FLAGS_ONLY = ("out", "resume", "runner", "workers", "backend", "address", "quiet")
"""The arguments of `train` that say where and how it runs, and are no part of its config."""
MAY_CHANGE = (
    *(*LIMITS, "checkpoint_every", "device", "callbacks", "eval_env"),
    *("checkpoint_seconds", "keep_checkpoints", "eval_every", "eval_episodes"),
    *("step_timeout", "env_retries", "recovery_steps", "learners", "learner_gpu", "tensorboard"),
    *("act_device", "act_gpu", "eval_env_kwargs", *TRACKERS),
)
"""What may differ when a run is resumed."""
MOST_SHARDS = 64
_NAMELESS = {"<lambda>", "<partial>"}


@dataclass
class RunConfig:
    """A run's arguments and settings. None means not given, and code may be its import path."""

    algorithm: Any = None
    env: Any = None
    seed: int | None = None
    steps: int | None = None
    iterations: int | None = None
    stop_return: float | None = None
    checkpoint_every: int | None = None
    device: Any = None
    init: Any = None
    eval_env: Any = None
    collect: Any = None
    network: Any = None
    connectors: Any = None
    callbacks: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    untranslated: dict[str, Any] = field(default_factory=dict, compare=False)
    """For each setting that a borrowed name has changed: the value as given, or None."""

    def __post_init__(self) -> None:
        for name, kind, low, high in (
            ("seed", int, 0, 2**63 - 1),
            ("steps", int, 1, None),
            ("iterations", int, 1, None),
            ("checkpoint_every", int, 1, None),
            ("stop_return", float, None, None),
        ):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, parse(name, value, kind, low, high))
        for name in ("algorithm", "env", "eval_env", "init", "device", "network", "collect"):
            setattr(self, name, with_plain_scalars(getattr(self, name)))
        for name in ("connectors", "callbacks"):
            if isinstance(value := getattr(self, name), Sequence | np.ndarray):
                setattr(
                    self, name, with_plain_scalars(value if isinstance(value, str) else [*value])
                )
        if isinstance(self.connectors, str) and calls.split(self.connectors) != [self.connectors]:
            self.connectors = calls.split(self.connectors)
        if not isinstance(self.init, str | os.PathLike | None):
            raise InputError(
                f"init must be the path of a run or a policy, not {self.init!r:.60}. train also "
                "takes a Policy, as from_sb3 gives, and save_policy writes one to a file."
            )
        if self.algorithm is not None:
            algorithms.name_of(self.algorithm)
        if callable(self.callbacks) or isinstance(self.callbacks, str):
            self.callbacks = [self.callbacks]
        if not isinstance(self.callbacks, list | tuple | None):
            raise InputError(f"callbacks must be a list of functions, not {self.callbacks!r:.60}.")

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "RunConfig":
        """Keywords that are not arguments of `train` are settings."""
        own = {key: value for key, value in keywords.items() if key in ARGUMENTS}
        return cls(**own, settings={k: v for k, v in keywords.items() if k not in own})

    def given(self) -> dict[str, Any]:
        """The inverse of `of`."""
        return {k: v for k in ARGUMENTS if (v := getattr(self, k)) is not None} | self.settings

    def parsed(self, kind: type[Settings]) -> "RunConfig":
        """As `renamed`, and with all that its borrowed names mean in their own library."""
        config = self.renamed(kind)
        if not (spelled := spellings(kind, self.given())):
            return config
        presets = preset(kind, algorithms.name_of(self.algorithm)) if self.algorithm else {}
        if not presets and is_atari(self.env):
            presets = preset(kind, "atari")
        changes = borrowed_names.translate(kind, config.given(), spelled, presets)
        untranslated = {name: config.settings.get(name) for name in changes}
        return dataclasses.replace(
            config, settings=config.settings | changes, untranslated=untranslated
        )

    def renamed(self, kind: type[Settings]) -> "RunConfig":
        """With each setting under its own name, as a value of its own type."""
        config = RunConfig.of(without_aliases(kind, self.given()))
        own, rest = config.split(kind)
        others = [*ARGUMENTS, *FLAGS_ONLY, *_names(RunSettings)]
        data = {k: _data_spec(k, x) for k in DATA if (x := rest.pop(k, None)) is not None}
        own, rest = parse_settings(kind, own, others), parse_settings(RunSettings, rest)
        for name, value in rest.items():
            if isinstance(value, str) and value.lstrip().startswith("{"):
                raise InputError(
                    f'Cannot read {name}. Quote the text in a table: {{"key": "value"}}.'
                )
        rest |= {"wrappers": parse_wrappers(rest["wrappers"])} if "wrappers" in rest else {}
        rest |= {"scale": parse_scale(rest["scale"])} if "scale" in rest else {}
        kwargs = rest.pop("eval_env_kwargs", None)  # They go on to the user's code as they are.
        kept = data if kwargs is None else data | {"eval_env_kwargs": kwargs}
        return dataclasses.replace(config, settings=own | plain(rest) | kept)

    def run_settings(self, kind: type[Settings]) -> "RunSettings":
        return RunSettings(**parse_settings(RunSettings, self.split(kind)[1]))

    def split(self, kind: type[Settings]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings that are the algorithm's, and those that are RunSettings."""
        ours = _names(RunSettings) - _names(kind)
        rest = {name: value for name, value in self.settings.items() if name in ours}
        return {name: value for name, value in self.settings.items() if name not in ours}, rest

    def with_code(self) -> "RunConfig":
        """With the functions that import paths name, each checked for its arguments."""
        connectors = self.connectors
        if isinstance(connectors, str):
            is_path = "(" not in connectors and ":" in connectors
            connectors = imports.find(connectors) if is_path else [connectors]
        if isinstance(connectors, list | tuple):
            connectors = [text.from_text(c) if isinstance(c, str) else c for c in connectors]
        return dataclasses.replace(
            self,
            collect=find_function("collect", self.collect, "env", "policy", "seed"),
            network=find_function("network", self.network, "observation_space", "output_space"),
            connectors=connectors,
            callbacks=[
                find_function("A callback", callback, "run", "metrics", "episodes")
                for callback in self.callbacks or ()
            ],
        )

    def record(self) -> dict[str, Any]:
        """As TOML can hold it. What has no such form is named in angle brackets."""
        record: dict[str, Any] = {}
        for name in ARGUMENTS:
            if (value := getattr(self, name)) is None or value == []:
                continue
            if name == "algorithm":
                value = algorithms.name_of(value)
            elif name in CODE:
                value = _code_text(value)
            elif name in ("device", "init"):
                value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
            record[name] = value
        return record | {"settings": {k: _setting_text(k, v) for k, v in self.settings.items()}}

    def resumed_from(self, record: dict[str, Any], folder: object) -> "RunConfig":
        """The recorded config with this one's code and limits. Refuses what may not change."""
        if self.settings.get("scale") == "auto" and "scale" in record["settings"]:
            kept = self.settings | {"scale": record["settings"]["scale"]}  # What it first chose.
            self = dataclasses.replace(self, settings=kept)
        if self.device == "auto" and record.get("device") == "cpu":
            self = dataclasses.replace(self, device="cpu")  # A GPU would give other weights.
        self = self._as_first_translated(record["settings"])
        self = self._with_stored_protocol(record)
        ours = self.record()
        stored = {name: record.get(name) for name in ARGUMENTS} | record["settings"]
        if self.steps or self.iterations:
            stored |= {"steps": None, "iterations": None}
        has_eval_env = self.eval_env or self.settings.get("eval_env_kwargs") is not None
        if has_eval_env and not stored["eval_env"] and not stored.get("eval_every"):
            stored.pop("eval_every", None)  # Or the new eval_env would never be used.
        changes = [
            f"{name} was {stored.get(name)!r} and is now {value!r}"
            for name, value in (ours | ours.pop("settings")).items()
            if name not in (*MAY_CHANGE, "settings") and _differs(name, stored.get(name), value)
            # Data may move. The learner compares the episodes themselves.
            if not (isinstance(self.settings.get(name), DataSpec) and name in stored)
        ]
        if changes:
            remedy = ""
            if any("fingerprint" in change for change in changes):
                remedy = (
                    " If nothing that matters has changed, put the new fingerprint in config.toml."
                )
            raise InputError(
                f"The run in {folder} has other settings: {'; '.join(changes)}. Resume without the "
                f"change, or start a new run from its policy with init= (--init).{remedy}"
            )
        given = self.given()
        for name, value in stored.items():
            if name not in given and is_unrecorded(value):
                raise InputError(
                    f"The run in {folder} has {name} = {value}, which "
                    f"{'it did not store' if name in DATA else 'cannot be imported'}. Pass it "
                    f"again, as in resume(folder, {name}=...), or run its script with resume=True."
                )
        return RunConfig.of(stored | given)

    def _with_stored_protocol(self, record: dict[str, Any]) -> "RunConfig":
        """A migration puts an Atari run's protocol in its env's arguments. Its script has none."""
        settings = dict(self.settings)
        for name, env in (("env_kwargs", "env"), ("eval_env_kwargs", "eval_env")):
            stored, given = record["settings"].get(name), settings.get(name)
            is_game = is_atari(getattr(self, env) or record.get(env, record.get("env")))
            if is_game and given is not None and isinstance(stored, dict) and "protocol" in stored:
                settings[name] = {"protocol": stored["protocol"]} | parse(name, given, dict)
        return dataclasses.replace(self, settings=settings)

    def _as_first_translated(self, stored: dict[str, Any]) -> "RunConfig":
        """A stored run keeps what its borrowed names came to when it began."""
        settings = dict(self.settings)
        for name, as_given in self.untranslated.items():
            if as_given is None or as_given == stored.get(name):
                del settings[name]
        if "log_std_init" not in stored and settings.get("log_std_init", ()) == stored.get(
            "log_std"
        ):
            del settings["log_std_init"]  # It was only another name for that.
        return dataclasses.replace(self, settings=settings, untranslated={})


ARGUMENTS = tuple(f.name for f in dataclasses.fields(RunConfig) if f.default is None)


def _data_spec(name: str, given: Any) -> DataSpec:
    """Text is a path, unless it is a list of them as `--set` would give one."""
    is_list = isinstance(given, str) and given.startswith("[") and given.endswith("]")
    return DataSpec.of(name, parse(name, given, tuple[str, ...]) if is_list else given)


def _code_text(code: Any) -> Any:
    if isinstance(code, Connector):
        return text.to_text(code)
    if isinstance(code, list | tuple):
        return [_code_text(item) for item in code]
    return code if isinstance(code, str) else imports.path_of(code)


def _setting_text(name: str, value: Any) -> Any:
    if name == "mapping" and callable(value):
        return imports.path_of(value)
    if name == "wrappers" and isinstance(value, list) and any(map(callable, value)):
        return [x if isinstance(x, str) else f"<{imports.path_of(x).strip('<>')}>" for x in value]
    return to_record(value)


def is_unrecorded(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and not imports.is_importable(item) for item in items)


def _differs(name: str, stored: Any, given: Any) -> bool:
    if isinstance(stored, str) and isinstance(given, str):
        if name == "init":
            return Path(stored).expanduser().resolve() != Path(given).expanduser().resolve()
        if name in CODE and name != "connectors":
            return not _may_be_same_code(stored, given)
    if name not in ARGUMENTS:
        return not is_same_record(stored, given)
    if stored is not None and (is_unrecorded(stored) or (name in CODE and is_unrecorded(given))):
        return False
    return bool(stored != given)


def _may_be_same_code(*paths: str) -> bool:
    """Code may move between a script and a module, and an id may gain its module. Names stay."""
    if _NAMELESS.intersection(paths):
        return True
    if all(":" in path for path in paths):
        return len(set(paths)) == 1
    names = {path.strip("<>").rpartition(":")[2] for path in paths}
    if not all(map(imports.is_importable, paths)):
        names = {name.rpartition(".")[2] for name in names}
    return len(names) == 1


@dataclass(frozen=True, kw_only=True)
class RunSettings(LearningOptions):
    """The settings of a run that are no algorithm's. An algorithm's own of the same name wins."""

    scale: Any = setting(None, "Use the recipe for this many executors, or auto for all cores.")
    shards: int = setting(
        0,
        "Replicas of an on-policy learner, each with its own envs; 0 is one learner.",
        0,
        MOST_SHARDS,
    )
    data: Any = setting(None, "For bc and iql: a folder of episodes, or minari:ID, or a list.")
    demos: Any = setting(None, "For algorithms with replay: episodes to mix in, given as data is.")
    tensorboard: bool = setting(False, "Also write the metrics as TensorBoard events.")
    mlflow: bool = setting(False, "Also send the settings and metrics to MLflow.")
    wandb: bool = setting(False, "Also send them to Weights & Biases.")
    wrappers: Any = setting((), "Put around the env, innermost first. See --wrapper.")
    eval_env_kwargs: dict[str, Any] | None = setting(
        None, "Evaluate with just these arguments, and not the run's own or its curriculum."
    )
    keep_time_limits: bool = setting(
        False,
        "max_episode_steps only lowers the env's limit, and whole episodes stop at 10,000 steps.",
    )
    keep_normalizers: bool = setting(
        False, "Leave wrappers such as NormalizeObservation on, though their state is not saved."
    )
    stagger_episodes: bool = setting(
        False, "Cut the first episodes early, to spread later endings. True for a BatchedEnv."
    )
    symmetry: bool = setting(False, "Also learn from each step's image in the env's mirror.")
    act_device: str = setting("cpu", "Where executors run the policy, such as cuda.")
    act_gpu: float = setting(
        0.25, "On a cluster, the share of a GPU that each then reserves.", 0.01, 1
    )
    deterministic_physics: bool = setting(
        True, "Whether MuJoCo Warp repeats itself on a GPU. Without that it is faster."
    )
    images: Any = setting("auto", f"Which Boxes are images: {', '.join(RULES)}; or a table by key.")
    masks: Literal["auto", "action_mask", "none"] = setting(
        "auto", "Action masks to obey: in any known form, only under that key, or none."
    )
    policies: Any = setting((), "Many agents: policies' names, or a table of what each starts as.")
    mapping: Any = setting(None, "Many agents: each one's policy, as a table or a function.")
    trained: tuple[str, ...] = setting((), "Many agents: the policies that learn.")
    league: Any = setting(None, "Two agents: true, or a table of the league's settings.")
    learners: int = setting(0, "Many agents: executors for learners; 0 is the driver.", 0, 1024)
    learner_gpu: float = setting(0.0, "The share of a GPU that each of those reserves.", 0, 1)

    def __post_init__(self) -> None:
        for name in ("tensorboard", *TRACKERS):
            if getattr(self, name):
                require_extra(name, f"{name}=true", name)
        object.__setattr__(self, "scale", parse_scale(self.scale))
        rule = functools.partial(parse, "images", kind=Literal[RULES])
        is_table = isinstance(self.images, Mapping)
        images = (
            {k: rule(v) for k, v in self.images.items()}
            if is_table
            else rule(self.images or "none")
        )
        object.__setattr__(self, "images", images)
        sources, league = self.policies, self.league
        if not isinstance(sources, Mapping):
            sources = dict.fromkeys(parse("policies", sources, tuple[str, ...]))
        if not isinstance(league, Mapping | None):
            league = {} if parse("league", league, bool) else None
        object.__setattr__(self, "policies", sources)
        object.__setattr__(self, "league", league)
        if league is not None and self.mapping is not None:
            raise InputError("A league makes its own matches. Give league or mapping, not both.")
        if self.learner_gpu and not self.learners:
            raise InputError("learner_gpu applies only with learners. Set that, or use device.")

    @property
    def trackers(self) -> list[str]:
        return [name for name in TRACKERS if getattr(self, name)]

    def check_one_agent(self) -> None:
        for name in ("policies", "mapping", "trained", "league", "learners"):
            if getattr(self, name) != getattr(RunSettings(), name):
                raise InputError(f"{name} applies only to a PettingZoo env. Leave it out.")


def parse_scale(value: Any) -> Any:
    """None, "auto" or a number of executors."""
    if value is None or str(value).strip().lower() == "auto":
        return value and "auto"
    try:
        return parse("scale", value, int, 1, 1024)
    except InputError as error:
        raise InputError(f'{error} Or give "auto".') from None


def _names(kind: type) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}
