"""What the trainer asks of an executor, and what it gets back."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from flame_rl.envs.engine import EnvCall
from flame_rl.envs.spaces import Space, as_tree, plain
from flame_rl.envs.trees import Array
from flame_rl.episodes.batch import Batch
from flame_rl.rollout.heads import Weights
from flame_rl.rollout.layout import ActionLayout
from flame_rl.seeding import Purpose
from flame_runner.objects import ObjectRef

Cursor = dict[str, Any]
"""All that a group needs to go on with its unfinished episodes, as arrays and numbers."""


class Parcel(NamedTuple):
    """What all of an iteration's calls share. It goes to each executor once."""

    blueprint: bytes
    """Pickled once, so that an executor can tell that it has not changed."""
    weights: Weights
    env_calls: Sequence[EnvCall] = ()


class TeamParcel(NamedTuple):
    """For many agents: a ref to the Parcel of each policy that plays, and the names of all."""

    policies: dict[str, ObjectRef]
    names: Sequence[str]
    env_calls: Sequence[EnvCall] = ()


class Lineup(NamedTuple):
    """Who plays in one episode."""

    policies: dict[str, str]
    """For each agent."""
    kept: tuple[str, ...]
    """The agents whose episodes are sent back, and whose mean return is the episode's."""


@dataclass(frozen=True)
class Order:
    """One call for one group. With the parcel and the cursor, it fixes every bit of the result."""

    env: str
    """Which of the collector's envs."""
    seed: int
    purpose: Purpose
    group: int
    call: int
    slots: int
    episodes: Sequence[int]
    """The numbers of the episodes that may be started, in order."""
    horizon: int = 0
    """Steps for each slot. With 0, all of `episodes` are played to their ends."""
    cap: int = 0
    replay_limit: int = 0
    deterministic: bool = False
    own_loop: bool = False
    returns_only: bool = False
    directions: range = range(0)
    """If any, the episodes are played by the mirrored candidates of these directions."""
    lineups: Sequence[Lineup] = ()
    """For an env of many agents, one for each episode."""


@dataclass
class Result:
    batch: Batch | None
    cursor: Cursor | None
    steps: int
    returns: Array
    """Of the whole episodes that ended in this call. NaN where no kept agent played."""
    lengths: Array
    cut: Array
    """Which of those ended only because their env failed."""
    restarted: int = 0
    """How many unfinished episodes could not be rebuilt."""
    failures: int = 0
    seconds: float = 0.0
    executor: str = ""
    actions: Any = None
    """Of a fragment, for the group's ActionLog: [slots, horizon]."""
    moments: Any = None
    """From candidates, in place of their steps: what the normalizers need to know of those."""
    batches: dict[str, Batch] = field(default_factory=dict)
    """From many agents, in place of `batch`: the episodes of each policy."""
    scores: Any = None
    """From many agents: each one's return in each episode, or NaN where it took no part."""

    @property
    def all_batches(self) -> list[Batch]:
        return [batch for batch in (self.batch, *self.batches.values()) if batch is not None]


@dataclass(frozen=True)
class Probe:
    """What one reset of an env shows."""

    observation_space: Space
    action_space: Space
    mask: str
    """Where it gives an action mask: "observation", "info" or ""."""
    limit: int
    engine: str
    has_torch: bool
    agents: dict[str, "Probe"] = field(default_factory=dict)
    """For an env of many agents. The other fields are then those of the first."""

    @classmethod
    def of(cls, seen: Space, acts: Space, info_has_mask: bool, limit: int, engine: str) -> Self:
        mask = "info" if info_has_mask else ""
        if isinstance(parts := as_tree(seen), dict) and "action_mask" in parts:
            mask = "observation"
        mask = mask if ActionLayout(acts).choices else ""
        has_torch = bool(importlib.util.find_spec("torch"))
        return cls(plain(seen), plain(acts), mask, limit, engine, has_torch)
