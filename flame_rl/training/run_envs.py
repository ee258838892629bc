"""A run's envs as the driver sees them: what they are like, and whole episodes played in them."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from flame_rl.algorithms.settings import Settings
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import ENV_SETTINGS, EnvCall, EnvSpec
from flame_rl.policy.function import FunctionSpec
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.request import (
    CHUNKS,
    ActingPolicies,
    Curriculum,
    RolloutRequest,
    RolloutResult,
)
from flame_rl.rollout.worker import RolloutWorker
from flame_rl.seeding import Purpose
from flame_rl.spaces import Array
from flame_rl.training.executors import Executors
from flame_sdk import ObjectFuture
from flame_sdk.internal import dumps

STEP_CAP = 10_000
"""Where a whole episode is truncated, unless the env's own limit or a setting says otherwise."""
NOT_REPEATABLE = (
    "The env did not repeat itself from one seed, so this run is not exactly repeatable. Its "
    "reset(seed=...) should erase all history, and its randomness should come from self.np_random. "
    "Statistics that a wrapper keeps, as to normalize, are not saved with the policy."
)
_LARGEST_CHUNK = 32


class RunEnvs:
    """Sends the envs "train" and any "eval" to executors. Only "train" gets `env_kwargs`.

    Attributes:
        infos: What each env turned out to be like.
        watched_keys: As in a RolloutRequest.
        calls: All that `run.call_envs` has asked for so far.
        params: All that `run.set_env_params` has set.
    """

    def __init__(
        self,
        executors: Executors,
        envs: dict[str, Any],
        loop: Loop | None,
        settings: Settings,
        seed: int,
        wrappers: Any = (),
        device: str = "cpu",
        gpu_share: float = 0.0,
    ) -> None:
        self.executors, self.settings, self.seed, self.loop = executors, settings, seed, loop
        self.watched_keys: tuple[str, ...] = ()
        self.calls: list[EnvCall] = []
        self.params: dict[str, Any] = {}
        self._calls_sent: dict[Purpose, int] = {}
        how: Any = {name: getattr(settings, name) for name in ENV_SETTINGS} | {"wrappers": wrappers}
        specs = {}
        for name, env in envs.items():
            specs[name] = EnvSpec(env, **how if name == "train" else how | {"env_kwargs": {}})
            dumps(specs[name], specs[name].name)  # For an error that names it as the user does.
        dumps(loop, "collect")
        executors.serve(RolloutWorker(specs, loop, device), gpu_share)
        self.infos: dict[str, EnvInfo] = {  # On one executor, which then has no other env alive.
            name: executors.call("Building and resetting the env", 0, "inspect", name, seed)
            for name in envs
        }

    def provide_torch(self) -> None:
        """For a network that acts in torch."""
        if not self.infos["train"].has_torch:
            self.executors.add_torch()

    def episodes(
        self,
        env: str,
        acting: ActingPolicies,
        count: int,
        purpose: Purpose,
        first: int = 0,
        **fields: Any,
    ) -> Iterator[RolloutResult]:
        """Whole episodes, in chunks that depend on `count` alone. `fields` go to each request.

        They are numbered from `first`, which picks their seeds.
        """
        size = min(math.ceil(count / CHUNKS), _LARGEST_CHUNK)
        fields.setdefault("max_steps", self.step_cap(env))
        fields["watched_keys"] = self.watched_keys
        fields["curriculum"] = self._curriculum(env, purpose)
        if acting.always_sample:
            fields["deterministic"] = False
        in_turn = any(isinstance(each.spec, FunctionSpec) for each in acting.policies.values())
        window = deque[tuple[RolloutRequest, str, ObjectFuture]]()
        for chunk, start in enumerate(range(0, count, size)):
            numbers = range(start, min(start + size, count))
            slots = 1 if self.settings.one_env or in_turn else len(numbers)
            more = fields | self.executors.request_fields(acting, numbers)
            episodes = range(first + start, first + numbers.stop)
            request = RolloutRequest(env, self.seed, purpose, chunk, first, slots, episodes, **more)
            label = f"episodes {start + 1} to {numbers.stop}"
            window.append((request, label, self.executors.submit(label, None, "collect", request)))
            if len(window) > 4 * self.executors.runner.workers:
                yield self._result(*window.popleft())
        while window:
            yield self._result(*window.popleft())

    def is_repeatable(self, acting: ActingPolicies, steps: int = 3) -> bool:
        """Whether the training env does the same twice, from one seed."""
        everyone = [each._replace(kept=tuple(each.policies)) for each in acting.matchups]
        fields = self.executors.request_fields(acting._replace(matchups=everyone), range(1))
        episodes, limit = (range(1), "max_steps") if everyone else (range(steps + 100), "horizon")
        fields |= {limit: steps, "watched_keys": self.watched_keys}
        request = RolloutRequest("train", self.seed, Purpose.PROBE, 0, 0, 1, episodes, **fields)
        return bool(self.executors.call("a trial", 0, "is_repeatable", request))

    def score_goals(self, *rows: Any) -> tuple[Array, Array | None]:
        """The GoalScorer of the training env. It stays on executors, and so do its methods."""

        def score(curriculum: Curriculum) -> Any:
            return self.executors.call(
                "her's rewards", 0, "score_goals", curriculum, self.seed, *rows
            )

        abridged = self._curriculum("train", Purpose.LEARNING)
        return score(abridged) or score(Curriculum(self.params, self.calls))  # type: ignore[no-any-return]

    def step_cap(self, env: str) -> int:
        return self.settings.max_episode_steps or max(self.infos[env].limit, STEP_CAP)

    def _curriculum(self, env: str, purpose: Purpose) -> Curriculum:
        """An `eval_env` gets no calls, and only the parameters that it has."""
        if env != "train":
            known = self.infos[env].params or {}
            return Curriculum({name: x for name, x in self.params.items() if name in known})
        skipped = self._calls_sent.get(purpose, 0)
        self._calls_sent[purpose] = len(self.calls)
        return Curriculum(self.params, self.calls[skipped:], skipped)

    def _result(self, request: RolloutRequest, label: str, future: ObjectFuture) -> RolloutResult:
        result: RolloutResult | None = self.executors.get([future])[0]
        if result:
            return result
        whole = dataclasses.replace(request, curriculum=Curriculum(self.params, self.calls))
        return self.executors.call(label, None, "collect", whole)  # type: ignore[no-any-return]
