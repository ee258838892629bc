"""A run, as callbacks see it while it goes on and as `train` returns it."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.data.episode import Episode
from flame_rl.envs.batched import checked_params
from flame_rl.envs.info import EnvInfo
from flame_rl.errors import InputError
from flame_rl.policy.policy import Policy
from flame_rl.spaces import Array
from flame_rl.training.evaluation import Evaluation
from flame_rl.training.parsing import parse
from flame_rl.training.reporting import TrainState
from flame_rl.training.scoring import Scorer
from flame_rl.training.values import as_json
from flame_sdk.internal import suggest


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
        self._stop = False
        self._played: dict[str, Any] | None = None
        """For a search: a row of metrics from whole episodes of the latest policy."""
        self._env: EnvInfo | None = None
        self._scorer: Scorer | None = None
        """Both while it is training."""

    @property
    def policy(self) -> Policy:
        """The latest policy."""
        if not self._latest or self._latest[0] != self._state.iteration:
            self._latest = self._state.iteration, self._seeded(self._learner.policy())
        return self._latest[1]

    @property
    def policies(self) -> Mapping[str, Policy]:
        """With many agents, the latest of each policy by name."""
        return _Policies(self._many_agents("policies", changing=False), self._seeded)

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
        """Ends the run after this iteration, as a callback that returns False does."""
        self._stop = True

    def evaluate(self, episodes: int | None = None, *, deterministic: bool = True) -> Evaluation:
        """From a callback, plays the task and the seeds of the run's evaluations on its executors.

        Args:
            episodes: How many. The default is the setting `eval_episodes`.
        """
        if not self._scorer:
            raise InputError("This run has ended. Call flame_rl.evaluate(run.policy, env).")
        count = self.settings.eval_episodes if episodes is None else episodes
        return self._scorer.evaluation(parse("episodes", count, int, 1), deterministic)

    def values(self, observations: Episode | Sequence[Any]) -> Array:
        """The latest critic's value of each observation, in the units of the rewards it learns.

        With action values, that is the value of the policy's deterministic action.

        Args:
            observations: An Episode, whose last observation counts too, or a list of raw
                observations, each of which is taken as the first of an episode.
        """
        if self._learner.policy_names():
            raise InputError("run.values is for a run of one agent, and this has many.")
        return self._learner.values(observations)  # type: ignore[no-any-return]

    @property
    def env_params(self) -> dict[str, Any]:
        """The run's `env_kwargs`, with what `set_env_params` has changed. This is a copy."""
        return {**self.settings.env_kwargs, **copy.deepcopy(self._state.env_params)}

    def set_env_params(self, **params: Any) -> None:
        """Changes some of a BatchedEnv's `params`, to JSON values, from the next rollout on.

        They are checkpointed, and hold in evaluation and in `flame eval` too.
        """
        env = self._training_env("set_env_params")
        if env.params is None:
            raise InputError(
                "run.set_env_params is for a BatchedEnv. Give any other env a method that changes "
                "it, and call that with run.call_envs."
            )
        params = checked_params("The env", env.params, as_json(params, "The env's parameters"))
        for name in params.keys() & set(env.setup_params):
            raise InputError(
                f"The env reads its parameter {name} only in setup, which has run already. Read "
                "it at each call of reset, observe or step."
            )
        self._state.env_params = self._state.env_params | params

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method, with JSON arguments, on every training env just before its next reset.

        A BatchedEnv or a vector env gets it before the next rollout. The call is recorded, and
        made again on any env that is rebuilt after a crash or a resume.
        """
        if not isinstance(method, str):
            raise InputError(f"call_envs takes the name of a method, not {method!r:.60}.")
        if self._env and self._env.is_on_device and self._env.params is None:
            raise InputError(
                'With engine="device", call_envs is for a BatchedEnv. Another library\'s envs are '
                "in this process: keep them in your factory, and call them directly."
            )
        call = as_json([method, args, kwargs], "call_envs's arguments")
        if self._state.env_params:  # Whenever the method is called, it must see those of now.
            self._state.env_calls.append(["set_env_params", [], self._state.env_params])
        self._state.env_calls.append(call)

    def __repr__(self) -> str:
        return f"<Run in {self.folder}: {self._state.env_steps:,} steps>"

    def _seeded(self, policy: Policy) -> Policy:
        """In a callback, the actions that it samples follow the run's seed, as NumPy's draws do."""
        if self._env:
            policy.reset(seed=np.random.randint(2**31))
        return policy

    def _many_agents(self, member: str, changing: bool = True) -> Any:
        if not self._learner.policy_names():
            raise InputError(f"run.{member} is for a run on a PettingZoo env. This has run.policy.")
        if changing:
            self._training_env(member)
        return self._learner

    def _training_env(self, member: str) -> EnvInfo:
        if not self._env:
            raise InputError(f"This run has ended. Call run.{member} from a callback.")
        return self._env


class _Policies(Mapping[str, Policy]):
    """Each is built when it is asked for, since a league may have hundreds."""

    def __init__(self, learner: Any, seeded: Callable[[Policy], Policy]) -> None:
        self._learner, self._seeded = learner, seeded

    def __getitem__(self, name: str) -> Policy:
        if name not in self:
            raise KeyError(f"There is no policy {name!r}. {suggest(str(name), self)}")
        return self._seeded(self._learner.policy(name))

    def __contains__(self, name: object) -> bool:
        return name in self._learner.policy_names()

    def __iter__(self) -> Iterator[str]:
        yield from self._learner.policy_names()

    def __len__(self) -> int:
        return len(self._learner.policy_names())

    def __repr__(self) -> str:
        return f"<Policies: {', '.join(self)}>"
