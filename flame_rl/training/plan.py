"""What a run is to do: the arguments of `train`, checked, and as `config.toml` records them."""

import ast
import contextlib
import dataclasses
import inspect
import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from flame_rl import algorithms, import_paths
from flame_rl.connectors import text
from flame_rl.connectors.base import Connector
from flame_rl.errors import InputError
from flame_rl.training.parsing import parse
from flame_rl.training.run import Standing

DEFAULT_STEPS = 1_000_000
LIMITS = ("steps", "iterations", "stop_return")
CODE = ("algorithm", "env", "eval_env", "collect", "network", "connectors", "callbacks")
FLAGS_ONLY = ("out", "resume", "runner", "workers", "backend", "address", "quiet")
"""The arguments of `train` that say where and how it runs, and are no part of its plan."""
MAY_CHANGE = (
    *(*LIMITS, "checkpoint_every", "device", "callbacks", "eval_env"),
    *("checkpoint_seconds", "keep_checkpoints", "eval_every", "eval_episodes"),
    *("step_timeout", "env_retries", "recovery_steps", "learners", "learner_gpu", "tensorboard"),
)
"""What may differ when a run is resumed."""
_NAMELESS = {"<lambda>", "<partial>"}


@dataclass
class Plan:
    """None means not given. Code may be given as its import path."""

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
        if not isinstance(self.init, str | os.PathLike | None):
            raise InputError(f"init must be the path of a run or a policy, not {self.init!r:.60}.")
        if self.algorithm is not None:
            algorithms.name_of(self.algorithm)
        if callable(self.callbacks) or isinstance(self.callbacks, str):
            self.callbacks = [self.callbacks]
        if not isinstance(self.callbacks, list | tuple | None):
            raise InputError(f"callbacks must be a list of functions, not {self.callbacks!r:.60}.")

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Plan":
        """Keywords that are not arguments of `train` are settings."""
        own = {key: value for key, value in keywords.items() if key in ARGUMENTS}
        return cls(**own, settings={k: v for k, v in keywords.items() if k not in own})

    def with_defaults(self) -> "Plan":
        steps = self.steps or (None if self.iterations else DEFAULT_STEPS)
        return dataclasses.replace(
            self, seed=self.seed or 0, steps=steps, device=self.device or "cpu"
        )

    def limits(self) -> list[Any]:
        return [getattr(self, name) for name in LIMITS]

    def progress(self, standing: Standing) -> float:
        """How much of the budget is spent, from 0 to 1."""
        spent = (standing.env_steps, self.steps), (standing.iteration, self.iterations)
        return min(1.0, max(done / budget for done, budget in spent if budget))

    def is_finished(self, standing: Standing) -> bool:
        return self.progress(standing) >= 1 or standing.stopped_under == self.limits()

    def with_code(self) -> "Plan":
        """With the functions that import paths name, each checked for its arguments."""
        connectors = self.connectors
        if isinstance(connectors, str):
            connectors = [connectors] if "(" in connectors else import_paths.find(connectors)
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

    def going_on_from(self, record: dict[str, Any], folder: object) -> "Plan":
        """The recorded plan with this one's code and limits. Refuses what may not change."""
        ours = self.record()
        stored = {name: record.get(name) for name in ARGUMENTS} | record["settings"]
        if self.steps or self.iterations:
            stored |= {"steps": None, "iterations": None}
        if self.eval_env and not stored["eval_env"] and not stored.get("eval_every"):
            stored.pop("eval_every", None)  # Or the new eval_env would never be used.
        changes = [
            f"{name} was {stored.get(name)!r} and is now {value!r}"
            for name, value in (ours | ours.pop("settings")).items()
            if name not in (*MAY_CHANGE, "settings") and _differs(name, stored.get(name), value)
        ]
        if changes:
            raise InputError(
                f"The run in {folder} has other settings: {'; '.join(changes)}. Go on without the "
                "change, or start a new run from its policy with init= (--init)."
            )
        given = {name: value for name in ARGUMENTS if (value := getattr(self, name)) is not None}
        given |= self.settings
        for name, value in stored.items():
            if name not in given and is_unrecorded(value):
                raise InputError(
                    f"The run in {folder} has {name} = {value}, which cannot be imported. Pass it "
                    f"again, as in resume(folder, {name}=...), or run its script with resume=True."
                )
        return Plan.of(stored | given)


ARGUMENTS = tuple(f.name for f in dataclasses.fields(Plan) if f.name != "settings")


def find_function(name: str, given: Any, *parameters: str) -> Any:
    function = import_paths.find(given) if isinstance(given, str) else given
    try:
        if function is not None:
            with contextlib.suppress(ValueError):  # Native code has no signature.
                inspect.signature(function).bind(*parameters)
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("it yields or is async")
    except TypeError as error:
        raise InputError(
            f"{name} must be a plain function of ({', '.join(parameters)}), but for "
            f"{import_paths.path_of(function)}: {error}."
        ) from None
    return function


def _code_text(code: Any) -> Any:
    if isinstance(code, Connector):
        return text.to_text(code)
    if isinstance(code, list | tuple):
        return [_code_text(item) for item in code]
    return code if isinstance(code, str) else import_paths.path_of(code)


def _setting_text(name: str, value: Any) -> Any:
    if name == "mapping" and callable(value):
        return import_paths.path_of(value)
    plain = list(value) if isinstance(value, tuple) else value
    with contextlib.suppress(TypeError, ValueError):
        if tomllib.loads(tomli_w.dumps({"x": plain}))["x"] == plain:
            return plain
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    return f"<{type(value).__name__}>"


def is_unrecorded(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and not import_paths.is_importable(item) for item in items)


def _differs(name: str, stored: Any, given: Any) -> bool:
    if isinstance(stored, str) and isinstance(given, str):
        if name == "init":
            return Path(stored).expanduser().resolve() != Path(given).expanduser().resolve()
        if name in CODE and name != "connectors":
            return not _may_be_same_code(stored, given)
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
    if not all(map(import_paths.is_importable, paths)):
        names = {name.rpartition(".")[2] for name in names}
    return len(names) == 1
