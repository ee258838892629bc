"""What the Trainer drives: a Source of steps, and a Learner that learns from them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from flame_rl.data.batch import Batch
from flame_rl.data.rollout import Rollouts
from flame_rl.policy.policy import Policy
from flame_rl.rollout.request import ActingPolicies, RolloutResult, RolloutState

Update = tuple[dict[str, Any], Sequence[Batch | Rollouts]]
"""An update's metrics, and the steps of each policy, whose episodes callbacks see."""


class RolloutPlan(NamedTuple):
    """All that one iteration's rollouts get from the run, as it stood when they were due."""

    acting: ActingPolicies
    calls: int
    """How many of `run.call_envs`'s calls their envs have had."""
    params: dict[str, Any]
    task_id: str
    progress: float = 0.0
    lent_calls: int = 0
    """As in the TrainState."""


class Pause(NamedTuple):
    """Where a run returns, to be resumed later."""

    at: float = 1.0
    """A share of its budget."""
    is_scored: bool = False
    """Whether its policy then plays whole episodes, for `Run._played`."""


class Source(Protocol):
    """Where an iteration's steps come from: envs on executors, a population, or a dataset.

    Attributes:
        envs: How many it steps, in `groups` groups.
    """

    envs: int
    groups: int

    def is_repeatable(self, acting: ActingPolicies) -> bool:
        """False if a trial shows that a seed does not fix the steps."""

    def submit(self, plan: RolloutPlan, iteration: int) -> None:
        """Starts the iteration that follows `iteration` finished ones."""

    def result(self) -> list[RolloutResult]:
        """Waits for it. Until `advance`, the source's state is still that from before it."""

    def advance(self, results: Sequence[RolloutResult]) -> None: ...

    def metrics(self, scores: dict[str, float]) -> dict[str, float]:
        """What it adds to an iteration's metrics, given those of any evaluation."""

    def state_dict(self) -> dict[int, RolloutState]: ...

    def load_state_dict(self, stored: dict[int, RolloutState]) -> None: ...


class Learner(Protocol):
    """Trains one policy or many, and holds all their state. `start` or `resume` comes first.

    Attributes:
        data_fingerprint: Of the episodes in `data` or `demos`, or "".
    """

    data_fingerprint: str

    def start(self, init: Path | None) -> None:
        """Begins a new run, from the networks of the run or policy at `init` if there is one."""

    def resume(self, checkpoint: dict[str, Any], source: Path) -> None: ...

    def acting(self, iteration: int, episodes: int = 0) -> ActingPolicies:
        """Who acts in the rollouts after `iteration`, or in that many `episodes` of evaluation."""

    def save_acting(self, acting: ActingPolicies) -> Any:
        """As plain data, for the rollouts that are in flight at a checkpoint."""

    def load_acting(self, saved: Any) -> ActingPolicies: ...

    def learn(
        self, results: list[RolloutResult], acting: ActingPolicies, iteration: int, progress: float
    ) -> Update:
        """`acting` are those who acted in the results."""

    def policy(self, name: str | None = None) -> Policy: ...

    def policy_names(self) -> list[str]:
        """Empty for a run of one agent."""

    def policy_file(self) -> dict[str, Any]:
        """What a policy file holds. Nothing in it is changed afterwards."""

    def state_dict(self) -> dict[str, Any]:
        """All else that the next update depends on. That update may change it."""

    def reports(self) -> dict[str, bytes]:
        """More files for the run folder, by name."""

    def notes(self) -> list[str]:
        """Lines for the start of a run."""
