"""What a sweep is to run: its arguments, checked, and as `sweep.json` records them."""

import functools
import json
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flame_rl.envs.spec import is_atari
from flame_rl.errors import InputError
from flame_rl.launch.assembly import load_algorithm
from flame_rl.naming import calls
from flame_rl.storage import migrations, tensors
from flame_rl.storage.files import CONFIG, SWEEP, write_atomically
from flame_rl.storage.migrations import defaults_before_4
from flame_rl.storage.run_folder import read_config
from flame_rl.storage.tracking import TRACKERS
from flame_rl.training.config import FLAGS_ONLY, RunConfig, is_unrecorded
from flame_rl.training.parsing import by_name, parse, spellings, without_aliases
from flame_rl.training.values import literal, plain

MOST_RUNS, DEFAULT_SEEDS = 10_000, 5
_FIXED = ("trials", "objective", "minimize")
_RANGES = ("log", "uniform", "int")
_REPORTS = ("tensorboard", *TRACKERS)


class Range(NamedTuple):
    """The values that a search may draw for one setting."""

    kind: str
    low: float
    high: float

    def __str__(self) -> str:
        return calls.to_text(self.kind, (self.low, self.high), {})


Axes = dict[str, list[Any] | Range]


@dataclass
class SweepPlan:
    """`given` are the keywords of `train` that all trials share, and `axes` those that vary."""

    given: dict[str, Any]
    axes: Axes
    seeds: int | None
    trials: int | None
    objective: str
    reports: dict[str, bool] = field(default_factory=dict)
    """The settings for trackers, which the driver serves."""
    proposals: list[dict[str, Any]] = field(default_factory=list)
    """What a search has drawn so far. For a list of values, it draws an index."""
    data: dict[str, str] = field(default_factory=dict)
    """What each dataset, file and env held when a trial first needed it."""
    minimize: bool = False
    _normalizes: dict[Any, bool] = field(default_factory=dict, init=False)
    """In a sweep of an earlier release: that setting, for the runs whose default has changed."""
    earlier: dict[str, Any] = field(default_factory=dict)
    """For a sweep that began in format 3: the `settings` that its runs had, and its `seeds`."""
    spelled: dict[str, str] = field(default_factory=dict)
    """For each setting that was given under a borrowed name, that name, which each run gets."""

    @classmethod
    def of(
        cls,
        given: dict[str, Any],
        vary: Any,
        seeds: Any,
        trials: Any,
        objective: Any,
        minimize: Any,
    ) -> "SweepPlan":
        """Checks all that can be checked without loading the algorithm."""
        if not isinstance(vary, Mapping | None):
            raise InputError(
                f'vary must be a dict such as {{"lr": [1e-4, 1e-3]}}, not {vary!r:.60}.'
            )
        named = by_name((str(key), values) for key, values in (vary or {}).items())
        plan = cls(
            {key: value for key, value in given.items() if key not in _REPORTS},
            {key: _read_axis(key, values) for key, values in named.items()},
            parse("seeds", seeds, int | None, 1, MOST_RUNS),
            parse("trials", trials, int | None, 2, MOST_RUNS),
            parse("objective", objective, str).strip(),
            {key: parse(key, given[key], bool) for key in _REPORTS if key in given},
            minimize=parse("minimize", minimize, bool),
        )
        if plan.trials and not plan.axes:
            raise InputError("A search needs something to vary, as in --vary 'lr=log(1e-5,1e-2)'.")
        for key, axis in plan.axes.items():
            if isinstance(axis, Range) and not plan.trials:
                raise InputError(f"{key}={axis} is a range to search. Give trials (--trials).")
        if (runs := plan.most_at_once) > MOST_RUNS:
            raise InputError(
                f"This grid has {runs:,} runs, and the limit is {MOST_RUNS:,}. Give fewer values "
                "or seeds, or search it with trials (--trials)."
            )
        return plan

    @property
    def most_at_once(self) -> int:
        seeds = self.seeds or DEFAULT_SEEDS
        return (
            max(self.trials, seeds)
            if self.trials
            else seeds * math.prod(map(len, self.axes.values()))
        )

    @property
    def first_seed(self) -> int:
        return int(self.given.get("seed", 0))

    def parse_values(self) -> None:
        """Puts every value in the form that a run would record, or refuses it."""
        firsts = {k: x.low if isinstance(x, Range) else x[0] for k, x in self.axes.items()}
        self.spelled = self._spellings()
        self.given, axes = self._keywords({}), Axes()
        for key, axis in self.axes.items():
            values = axis[1:] if isinstance(axis, Range) else axis
            configs = [self.config(firsts | {key: x}, check=True) for x in values]
            head, dot, part = key.partition(".")
            (head,) = without_aliases(load_algorithm(configs[0].algorithm).Settings, {head: None})
            values = [self._keywords(firsts | {key: x}).get(head) for x in values]
            values = [_inside(table, part) for table in values] if dot else values
            if (name := head + dot + part) in axes:
                raise InputError(f"{name} is varied twice, under two names. Give it once.")
            axes[name] = axis if isinstance(axis, Range) else values
            texts = [repr(_record_value(name, value)) for value in values]
            for text in (text for text, count in Counter(texts).items() if count > 1):
                remedy = "Runs know code by its name, so give each a def of its own."
                remedy = remedy if "<" in text else "Give it once."
                raise InputError(f"{key} has one value twice: {text:.80}. {remedy}")
        self.axes = axes

    def is_whole(self, key: str) -> bool:
        """Whether a range is of whole numbers: by its kind, or by its setting's type."""
        axis: Any = self.axes[key]
        ends = self._keywords({key: axis.low}).get(key)
        return bool(axis.kind == "int" or isinstance(ends, int | tuple))

    def config(self, values: Mapping[str, Any], check: bool = False) -> RunConfig:
        """For a run with these values. A key such as env_kwargs.arm.mass is one in a table."""
        kind = self._kind(values)
        config = RunConfig.of(self.as_spelled(self._keywords(values))).parsed(kind)
        earlier = self.earlier.get("settings", {})
        config.settings = {
            k: x for k, x in earlier.items() if not hasattr(kind, k)
        } | config.settings
        if self.earlier and config.algorithm:
            config.settings = defaults_before_4(kind) | config.settings
        if self._normalizes and (kind_of_run := _kind_of_run(config.record())) in self._normalizes:
            config.settings.setdefault("normalize_observations", self._normalizes[kind_of_run])
        if self.earlier:  # Its Atari games go on as they began.
            envs = {"env_kwargs": config.env, "eval_env_kwargs": config.eval_env or config.env}
            for name, env in envs.items():
                kwargs = config.settings.get(name)
                if is_atari(env) and (kwargs is not None or name == "env_kwargs"):
                    config.settings[name] = {"protocol": "ale-py"} | parse(name, kwargs, dict)
        if check:
            config.with_code(), config.run_settings(kind)
        return config

    def as_spelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Under the names that they were given by, which may say more than ours."""
        spelled = spellings(self._kind(values), self.spelled.values())
        return {spelled.get(name, name): value for name, value in values.items()}

    def _kind(self, values: Mapping[str, Any]) -> Any:
        return load_algorithm(values.get("algorithm", self.given["algorithm"])).Settings

    def _spellings(self) -> dict[str, str]:
        """An axis replaces a shared setting under either of its names."""
        kind = self._kind({})
        shared = {k: x for k, x in spellings(kind, self.given).items() if k not in self.axes}
        return shared | spellings(kind, self.axes)

    def _keywords(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a run with these values, parsed and under our names, but not yet translated."""
        kind = self._kind(values)
        given = without_aliases(kind, self.given)
        given |= without_aliases(kind, {k: v for k, v in values.items() if "." not in k})
        for key, value in values.items():
            head, dot, part = key.partition(".")
            if dot:
                given[head] = _with_entry(head, given.get(head), part, value)
        return RunConfig.of(given).renamed(kind).given()

    def record(self) -> dict[str, Any]:
        vary = {
            key: str(axis) if isinstance(axis, Range) else [_record_value(key, x) for x in axis]
            for key, axis in self.axes.items()
        }
        fields = {name: getattr(self, name) for name in ("seeds", *_FIXED, "earlier", "spelled")}
        record = {"format": migrations.FORMAT, "given": _flat(self.given), "vary": vary, **fields}
        return record | {"reports": self.reports, "proposals": self.proposals, "data": self.data}

    def save(self, folder: Path, **results: Any) -> None:
        write_atomically(folder / SWEEP, json.dumps(self.record() | results, indent=1).encode())

    def take_on(self, folder: Path, may_rescore: Callable[[], bool]) -> None:
        """Continues the sweep in a folder, if that is this one. Seeds may have been added."""
        stored, ours = _read(folder), json.loads(json.dumps(self.record()))
        was, now = (
            {"seed": 0} | x["given"] | {k: x[k] for k in ("vary", *_FIXED)} for x in (stored, ours)
        )
        changed = [name for name in was | now if was.get(name) != now.get(name)]
        if changed and not (changed == ["objective"] and may_rescore()):
            changes = (
                f"{k} was {was.get(k)!r:.200} and is now {now.get(k)!r:.200}" for k in changed
            )
            raise InputError(
                f"The sweep in {folder} has other settings: {'; '.join(changes)}. Only seeds and "
                "trackers may change. Choose another folder: `flame compare` takes several."
            )
        self.axes = {key: self.axes[key] for key in stored["vary"]}  # Their order names the trials.
        self.seeds, self.proposals = max(stored["seeds"], self.seeds or 0), stored["proposals"]
        self.reports, self.data = stored["reports"] | self.reports, stored["data"]
        self.earlier, self.spelled = stored["earlier"], stored.get("spelled", {})
        for file in folder.rglob(CONFIG) if self.earlier else ():
            run = read_config(file.parent)
            if run["settings"].get("her") or run["algorithm"] == "sac":
                self._normalizes[_kind_of_run(run)] = run["settings"]["normalize_observations"]

    def check_data(self, folder: Path, name: str, holds: str) -> None:
        if (held := self.data.get(name)) == holds:
            return
        if held:
            raise InputError(
                f"When the sweep in {folder} began, {name} had {held}. It now has {holds}. Put "
                "it back, or choose another folder. If the env writes that file, take it out of "
                f'"data" in {SWEEP}, or name its argument like log_file or out_path.'
            )
        self.data[name] = holds
        self.save(folder)


def stored_keywords(folder: Path) -> dict[str, Any]:
    """Those of `sweep` that continue the one in a folder."""
    stored = _read(folder)
    values = [*stored["given"].items()]
    values += [(k, x) for k, axis in stored["vary"].items() if isinstance(axis, list) for x in axis]
    for key, value in values:
        if is_unrecorded(value):
            raise InputError(
                f"The sweep in {folder} has {key} = {value}, which cannot be imported. Continue it "
                "by running its script again."
            )
    vary = {
        key: [_inside(literal(x) if isinstance(x, str) else x, key.partition(".")[2]) for x in axis]
        if "." in key and isinstance(axis, list)
        else axis
        for key, axis in stored["vary"].items()
    }
    return stored["given"] | {"vary": vary} | {k: stored[k] for k in _FIXED}  # type: ignore[no-any-return]


def _kind_of_run(record: dict[str, Any]) -> tuple[str, str, bool]:
    return record["algorithm"], record["env"], bool(record["settings"].get("her"))


def _read(folder: Path) -> dict[str, Any]:
    kinds: dict[str, Any] = {"given": dict, "vary": dict, "reports": dict, "proposals": list}
    kinds |= {"seeds": int, "trials": int | None, "objective": str}
    try:
        stored = dict(json.loads((folder / SWEEP).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise tensors.DamagedError(folder / SWEEP, error) from None
    tensors.check_format(folder / SWEEP, stored.get("format"))
    for key in (key for key, kind in kinds.items() if not isinstance(stored.get(key, ...), kind)):
        raise tensors.DamagedError(folder / SWEEP, f"it has no {key}")
    migrations.upgrade_sweep(stored)
    return stored


def _read_axis(key: str, values: Any) -> list[Any] | Range:
    if key in ("seed", "seeds"):
        raise InputError(
            "Seeds are not varied like settings. Give their number as seeds (--seeds)."
        )
    if key in (*FLAGS_ONLY, *_REPORTS):
        raise InputError(f"{key} does not change what is learned, so it cannot be varied.")
    if isinstance(values, str) and (kind := calls.name_in(values).lower()) in _RANGES:
        ends, keywords = calls.arguments_in(values) or ([], {})
        is_pair = len(ends) == 2 and not keywords
        low, high = (
            (parse(key, x, int if kind == "int" else float) for x in ends) if is_pair else (0, 0)
        )
        if low >= high or (kind == "log" and low <= 0):
            raise InputError(
                f"Cannot search {key}={values}. Write {kind}(LOW, HIGH), with LOW under HIGH"
                + (" and over 0." if kind == "log" else ".")
            )
        return Range(kind, low, high)
    if isinstance(values, str):
        values = [literal(x) if "." in key else x for x in calls.split(values)]
    if (
        isinstance(values, Mapping | set | frozenset)
        or not hasattr(values, "__len__")
        or not len(values)
    ):
        raise InputError(
            f"{key} must vary over a list such as [1e-4, 1e-3], or a range such as "
            f"log(1e-5, 1e-2), not {values!r:.60}."
        )
    if len(values) > MOST_RUNS:
        raise InputError(f"{key} has {len(values):,} values, and the limit is {MOST_RUNS:,} runs.")
    return list(values if isinstance(values, list | tuple) else plain(values))


def _with_entry(name: str, table: Any, path: str, value: Any) -> dict[str, Any]:
    """A copy of the table, with a value at a path such as "arm.mass"."""
    key, dot, rest = path.partition(".")
    entries: dict[str, Any] = parse(name, table, dict)
    if dot:
        value = _with_entry(f"{name}.{key}", entries.get(key), rest, value)
    return entries | {key: value}


def _inside(table: Any, path: str) -> Any:
    return functools.reduce(operator.getitem, path.split("."), table)


def _record_value(key: str, value: Any) -> Any:
    head, dot, part = key.partition(".")
    return _flat({head: _with_entry(head, None, part, value) if dot else value}).get(head)


def _flat(keywords: dict[str, Any]) -> dict[str, Any]:
    record = RunConfig.of(keywords).record()
    return record | record.pop("settings")  # type: ignore[no-any-return]
