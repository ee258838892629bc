"""A run, as callbacks see it while it goes on and as `train` returns it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flame_rl.errors import InputError
from flame_rl.policy.policy import Policy
from flame_sdk.internal import suggest


@dataclass
class TrainState:
    """A run's counters and records between two iterations. A checkpoint holds all of it."""

    iteration: int = 0
    env_steps: int = 0
    episodes: int = 0
    env_failures: int = 0
    seconds: float = 0.0
    recent: list[tuple[float, int]] = field(default_factory=list)
    """The return and length of the episodes that the means are taken over."""
    successes: list[bool] = field(default_factory=list)
    """Whether each of those succeeded. It is empty until the env has told of one."""
    cursors: dict[int, Any] = field(default_factory=dict)
    """Each group's RolloutState, as of the checkpoint. While training, the source has them."""
    env_calls: list[Any] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    stopped_under: list[Any] | None = None
    """The limits that held when a callback or `stop_return` ended the run."""
    unfinished: dict[str, Any] | None = None
    """Between an iteration's update and its callbacks: its metrics so far, and its batches."""

    ahead: Any = None
    """With `overlap`, as of the checkpoint: who acts in the next rollouts, and their env calls."""

    def progress(self, config: Any) -> float:
        """How much of a RunConfig's budget is spent, from 0 to 1."""
        spent = (self.env_steps, config.steps), (self.iteration, config.iterations)
        return float(min(1.0, max(done / budget for done, budget in spent if budget)))

    def is_finished(self, config: Any) -> bool:
        was_stopped = self.stopped_under == [config.steps, config.iterations, config.stop_return]
        return not self.unfinished and (was_stopped or self.progress(config) >= 1)

    def is_due_to_stop(self, config: Any, pause_at: float) -> bool:
        is_paused = not self.unfinished and self.progress(config) >= pause_at
        return is_paused or self.is_finished(config)


class Run:
    """A training run, as `train` returns it and as callbacks see it.

    Attributes:
        folder: The run folder.
        settings: Every setting, resolved.
        metrics: One dict for each finished iteration.
    """

    def __init__(
        self,
        folder: Path,
        settings: Any,
        metrics: list[dict[str, Any]],
        state: TrainState,
        learner: Any,
    ) -> None:
        self.folder, self.settings, self.metrics = folder, settings, metrics
        self._state, self._learner = state, learner
        self._latest: tuple[int, Policy] | None = None
        self._stop = self._is_training = False

    @property
    def policy(self) -> Policy:
        """The latest policy."""
        if not self._latest or self._latest[0] != self._state.iteration:
            self._latest = self._state.iteration, self._learner.policy()
        return self._latest[1]

    @property
    def policies(self) -> Mapping[str, Policy]:
        """With many agents, the latest of each policy by name."""
        return _Policies(self._many_agents("policies", changing=False))

    def add_policy(
        self,
        name: str,
        source: str | os.PathLike[str] | None = None,
        *,
        agent: str | None = None,
    ) -> None:
        """Adds a frozen policy. `set_mapping` makes it play, and `set_trained` makes it learn.

        Args:
            source: Another policy's name, to copy it; a stored policy's path; "random"; or None
                for new weights.
            agent: One with the spaces that it is for, where those of the agents differ.
        """
        self._many_agents("add_policy").add_policy(name, source, agent)

    def remove_policy(self, name: str) -> None:
        """Removes a policy that the mapping no longer uses."""
        self._many_agents("remove_policy").remove_policy(name)

    def set_mapping(self, mapping: Any) -> None:
        """As the setting `mapping`. A function must have an import path, to survive a resume."""
        self._many_agents("set_mapping").set_mapping(mapping)

    def set_trained(self, names: Iterable[str]) -> None:
        """These policies learn from the next iteration on, and all others are frozen."""
        self._many_agents("set_trained").set_trained(names)

    @property
    def state(self) -> dict[str, Any]:
        """For callbacks to keep JSON values in. It is checkpointed."""
        return self._state.state

    def stop(self) -> None:
        """Ends the run after this iteration."""
        self._stop = True

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method, with JSON arguments, on every training env just before its next reset.

        The call is recorded, and made again on any env that is rebuilt after a crash or a resume.
        """
        if not isinstance(method, str):
            raise InputError(f"call_envs takes the name of a method, not {method!r:.60}.")
        self._state.env_calls.append(as_json([method, args, kwargs], "call_envs's arguments"))

    def __repr__(self) -> str:
        return f"<Run in {self.folder}: {self._state.env_steps:,} steps>"

    def _many_agents(self, member: str, changing: bool = True) -> Any:
        if not self._learner.policy_names():
            raise InputError(f"run.{member} is for a run on a PettingZoo env. This has run.policy.")
        if changing and not self._is_training:
            raise InputError(f"This run has ended. Call run.{member} from a callback.")
        return self._learner


class _Policies(Mapping[str, Policy]):
    """Each is built when it is asked for, since a league may have hundreds."""

    def __init__(self, learner: Any) -> None:
        self._learner = learner

    def __getitem__(self, name: str) -> Policy:
        if name not in self:
            raise KeyError(f"There is no policy {name!r}. {suggest(str(name), self)}")
        return self._learner.policy(name)  # type: ignore[no-any-return]

    def __contains__(self, name: object) -> bool:
        return name in self._learner.policy_names()

    def __iter__(self) -> Iterator[str]:
        yield from self._learner.policy_names()

    def __len__(self) -> int:
        return len(self._learner.policy_names())

    def __repr__(self) -> str:
        return f"<Policies: {', '.join(self)}>"


def as_json(value: Any, name: str, **reading: Any) -> Any:
    """The value as it would come back from a checkpoint."""

    def plain(part: Any) -> Any:
        if not hasattr(part, "tolist"):
            raise TypeError(f"{part!r:.60} is a {type(part).__name__}")
        return part.tolist()

    try:
        return json.loads(json.dumps(value, default=plain), **reading)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be JSON values, so that they can be saved: {error}."
        ) from None
