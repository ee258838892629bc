"""Settings of a run that are no algorithm's. An algorithm's own setting of the same name wins."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flame_rl import extras
from flame_rl.algorithms.settings import Settings, setting
from flame_rl.errors import InputError
from flame_rl.training.parsing import parse, parse_settings


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    tensorboard: bool = setting(False, "Also write the metrics as TensorBoard events.")
    policies: Any = setting((), "Many agents: policies' names, or a table of what each starts as.")
    mapping: Any = setting(None, "Many agents: each one's policy, as a table or a function.")
    trained: tuple[str, ...] = setting((), "Many agents: the policies that learn.")
    league: Any = setting(None, "Two agents: true, or a table of the league's settings.")
    learners: int = setting(0, "Many agents: executors for learners; 0 is the driver.", 0, 1024)
    learner_gpu: float = setting(0.0, "The share of a GPU that each of those reserves.", 0, 1)

    def __post_init__(self) -> None:
        if self.tensorboard:
            extras.require("tensorboard", "tensorboard=true", "tensorboard")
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

    def check_one_agent(self) -> None:
        for name in ("policies", "mapping", "trained", "league", "learners"):
            if getattr(self, name) != getattr(RunSettings(), name):
                raise InputError(f"{name} applies only to a PettingZoo env. Leave it out.")


def split_settings(
    kind: type[Settings], given: Mapping[str, Any], others: Iterable[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The algorithm's settings and the run's, each parsed."""
    theirs = {field.name for field in dataclasses.fields(kind)}
    ours = {field.name for field in dataclasses.fields(RunSettings)} - theirs
    own = {name: value for name, value in given.items() if name not in ours}
    rest = {name: value for name, value in given.items() if name in ours}
    rest = parse_settings(RunSettings, rest)
    for name, value in rest.items():
        if isinstance(value, str) and value.lstrip().startswith("{"):
            raise InputError(f'Cannot read {name}. Quote the text in a table: {{"key": "value"}}.')
    if isinstance(sources := rest.get("policies"), Mapping):
        rest["policies"] = {
            k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in sources.items()
        }
    return parse_settings(kind, own, [*others, *sorted(ours)]), rest
