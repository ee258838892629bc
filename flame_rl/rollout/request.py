"""What the driver asks of a RolloutWorker, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flame_rl.data.batch import Batch
from flame_rl.data.rollout import Rollout
from flame_rl.envs.spec import EnvCall
from flame_rl.policy.distributions import Weights
from flame_rl.policy.spec import PolicySpec
from flame_rl.seeding import Purpose
from flame_rl.spaces import Array, Tree
from flame_sdk import ObjectRef

SOLE_POLICY = ""
"""The policy's name in a run of one agent, which is otherwise the case of many with one entry."""

MIRRORED = "mirrored"
"""In such a run, the name under which a result has the mirror image of its steps."""

RECENT_EPISODES = 20
"""`return_mean` covers an iteration's episodes, with earlier ones to make up this many."""

CHUNKS = 8
"""Whole episodes outside training are shared out in at least this many requests, where they can."""

RolloutState = dict[str, Any]
"""The state of one group's unfinished episodes between two rollouts, as arrays and numbers."""


class PolicyWeights(NamedTuple):
    """One version of a policy. Its arrays are replaced by an update, and never changed."""

    spec: PolicySpec
    weights: Weights


class InlinePolicy(NamedTuple):
    """A small policy that travels with its requests, to spare executors the trip to fetch it."""

    key: str
    pickled: bytes


class Matchup(NamedTuple):
    """Which policy plays each agent, in one game."""

    policies: dict[str, str]
    kept: tuple[str, ...]
    """The agents whose episodes are sent back, and whose mean return is the game's."""


class ActingPolicies(NamedTuple):
    """Who acts in some rollouts: every policy by name, and for games a Matchup for each."""

    policies: Mapping[str, PolicyWeights]
    matchups: Sequence[Matchup] = ()
    always_sample: bool = False
    """Whether actions are sampled in evaluation too."""


class Curriculum(NamedTuple):
    """What a run's callbacks have changed in its envs."""

    params: dict[str, Any] = {}  # noqa: RUF012
    """From `run.set_env_params`."""
    calls: Sequence[EnvCall] = ()
    """From `run.call_envs`."""
    skipped: int = 0
    """How many calls come before those. They were sent earlier, so that no request grows."""


class ScarceEnvs(NamedTuple):
    """A group of envs that must be built only once. They serve evaluations and trials too."""

    group: int
    indices: range
    """What `env_index` tells each."""


@dataclass(frozen=True)
class RolloutRequest:
    """One rollout of one group. It fixes every bit of the result."""

    env: str
    """Which of the worker's envs: "train" or "eval"."""
    seed: int
    purpose: Purpose
    group: int
    iteration: int
    slots: int
    """How many envs are stepped together."""
    episodes: Sequence[int]
    """The numbers of the episodes that may be started, in order."""
    horizon: int = 0
    """Steps for each slot. With 0, all of `episodes` are played to their ends."""
    max_steps: int = 0
    """Where any episode is truncated, or 0."""
    replay_limit: int = 0
    deterministic: bool = False
    own_loop: bool = False
    staggers: bool = False
    """Whether a group's first episodes are cut early, so that later ones do not end together."""
    mirrors: bool = False
    returns_only: bool = False
    directions: range = range(0)
    """If any, the episodes are played by the mirrored candidates of these search directions."""
    matchups: Sequence[Matchup] = ()
    """For a game, one for each episode."""
    policies: Mapping[str, ObjectRef | InlinePolicy] = field(default_factory=dict)
    """The pickled spec and the weights of each policy that acts."""
    policy_names: Sequence[str] = ()
    """All of the run's policies. A worker forgets any other."""
    watched_keys: tuple[str, ...] = ()
    """Keys of `info` that would be a mask, which it is an error for an unmasked policy to meet."""
    info_metrics: tuple[str, ...] = ()
    """The keys of `info` whose numbers are summed."""
    curriculum: Curriculum = Curriculum()  # noqa: RUF009
    state: RolloutState | None = None
    scarce: ScarceEnvs | None = None
    """Those that play it, if the env is scarce."""


@dataclass
class RolloutResult:
    """One group's steps, and the statistics of the episodes that ended in them."""

    batches: dict[str, Batch | Rollout]
    """By policy. One that took no step has none."""
    steps: int
    returns: Array
    """Of each episode that ended. NaN for a game in which no kept agent played."""
    lengths: Array
    cut: Array
    """Which of those have no return, as their env failed or they were staggered."""
    state: RolloutState | None = None
    actions: Tree = None
    """With `state`, for the group's ActionLog: [horizon, slots]."""
    restarted: int = 0
    """How many unfinished episodes could not be rebuilt by replay."""
    failures: int = 0
    seconds: float = 0.0
    learn_seconds: float = 0.0
    """From a shard: those of the update that followed."""
    executor: str = ""
    moments: dict[str, Any] = field(default_factory=dict)
    """In training, by policy: those of its observations, for its normalizers."""
    agent_returns: Any = None
    """From games: each agent's return in each, or NaN where it took no part."""
    successes: Array | None = None
    """Beside `returns`, if the env has told of any of those episodes whether it succeeded."""
    reward_terms: Mapping[str, float] = field(default_factory=dict)
    """From a BatchedEnv: each one's sum over the steps."""
    flaws: Sequence[str] = ()
    """From a BatchedEnv: state that has been seen to change outside its arrays."""
    ages: Array | None = None
    """Beside `returns`, with a horizon: how many rollouts ago each episode began."""
    info_totals: Mapping[str, Array] = field(default_factory=dict)
    """As `InfoTotals.totals`."""
