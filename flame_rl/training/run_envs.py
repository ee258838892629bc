"""A run's envs as the driver sees them: what they are like, and whole episodes played in them."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from flame_rl.algorithms.settings import Settings
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import ENV_SETTINGS, EnvCall, EnvSpec, kwargs_for
from flame_rl.policy.function import FunctionSpec, InThisProcess
from flame_rl.rollout.loops import Loop
from flame_rl.rollout.request import (
    CHUNKS,
    ActingPolicies,
    Curriculum,
    RolloutRequest,
    RolloutResult,
    ScarceEnvs,
)
from flame_rl.rollout.worker import RolloutWorker
from flame_rl.seeding import Purpose
from flame_rl.spaces import Array
from flame_rl.training import contents
from flame_rl.training.config import RunSettings
from flame_rl.training.executors import Executors
from flame_sdk import ObjectFuture
from flame_sdk.internal import dumps

LONGEST_SCORED = 100_000
"""A whole episode with no time limit is played this far, and then has no return."""
_KEPT_CAP = 10_000
"""Where it is truncated instead, with `keep_time_limits`."""
NEVER_ENDS = (
    f"An episode had not ended after {LONGEST_SCORED:,} steps, so it has no return. To truncate "
    "each at N steps, set max_episode_steps=N, which for training means a new run."
)
NOT_REPEATABLE = (
    "The env did not repeat itself from one seed, so this run is not exactly repeatable. Its "
    "reset(seed=...) should erase all history, and its randomness should come from self.np_random."
)
_TRIAL_STEPS = 16
_LARGEST_CHUNK, _LARGEST_FOREIGN_CHUNK = 32, 4096


@dataclasses.dataclass
class _TakenCalls:
    """Those of a run's first `seen` calls that one of its envs takes, and what they amount to.

    Attributes:
        settings: The latest arguments of each method named `set...`, which replace the earlier.
        history: A fingerprint of all other calls, any of which may add to those before.
    """

    calls: list[EnvCall] = dataclasses.field(default_factory=list)
    seen: int = 0
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: str = ""

    def add(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.calls.append((method, args, kwargs))
        if not method.startswith("set"):
            self.history = contents.digest(json.dumps([self.history, method, args, kwargs]))
        elif method != "set_env_params":
            # All but the last argument may say what is set, as in set_attr("mass", 2).
            values = [*args, *kwargs.values()]
            names = [x for x in values[:-1] if isinstance(x, str | int)]
            self.settings[repr((method, names, [*kwargs]))] = values


class RunEnvs:
    """Sends the envs "train" and any "eval" to executors. The second follows the first's
    arguments and curriculum, as far as it takes them, unless there are `eval_env_kwargs`.

    Args:
        inspect_foreign: Looks at a training env of tensors, where it is to be stepped.
        gpus: What each executor of a cluster reserves for its shards.
        is_count_given: Whether the user chose `envs`. If not, an env that asks for its index has 1.

    Attributes:
        specs: How each is built.
        infos: What each env turned out to be like.
        watched_keys: As in a RolloutRequest.
        calls: All that `run.call_envs` has asked for so far.
        params: All that `run.set_env_params` has set.
        groups: The indices of the training envs, by group. A source sets them.
        before_lending: Called before scarce training envs do anything but train.
        has_lent: Whether they have played an evaluation.
    """

    def __init__(
        self,
        executors: Executors,
        envs: dict[str, Any],
        loop: Loop | None,
        settings: Settings,
        seed: int,
        options: RunSettings,
        inspect_foreign: Callable[[EnvSpec], EnvInfo] | None = None,
        gpus: float = 0,
        is_count_given: bool = True,
    ) -> None:
        self.executors, self.settings, self.seed, self.loop = executors, settings, seed, loop
        self.options = options
        self.watched_keys: tuple[str, ...] = ()
        self.calls: list[EnvCall] = []
        self.params: dict[str, Any] = {}
        self.groups = [range(index, index + 1) for index in range(settings.envs)]
        self.before_lending: Callable[[], None] = lambda: None
        self.has_lent, self._first_executors = False, 0
        self._calls_sent: dict[tuple[str, Purpose], int] = {}
        self._taken = {name: _TakenCalls() for name in envs}
        self._eval_methods: dict[str, bool] = {}
        self._fixed_in_eval = getattr(envs.get("eval"), "keywords", ())
        how: Any = {name: getattr(settings, name) for name in ENV_SETTINGS}
        how["least_limit"] = 0 if options.keep_time_limits else settings.max_episode_steps
        how["keep_normalizers"] = options.keep_normalizers
        self.specs, self._served = {}, {}
        for name, env in envs.items():
            if name == "eval" and options.eval_env_kwargs is not None:
                how["env_kwargs"] = options.eval_env_kwargs
            elif name == "eval":
                how["env_kwargs"] = kwargs_for(env, settings.env_kwargs, envs["train"])
            spec = self.specs[name] = EnvSpec(env, wrappers=options.wrappers, **how)
            if spec.model_source:
                spec.model_source.model()  # A fault in its XML is no fault of pickling.
            if spec.is_foreign and not executors.runner.workers:  # It may hold a live simulator.
                spec = spec.replace(_build=InThisProcess(spec._build))
            self._served[name] = spec
            dumps(spec, spec.name)  # For an error that names it as the user does.
        dumps(loop, "collect")
        gpu_share = options.act_gpu if options.act_device.startswith("cuda") else gpus
        executors.serve(RolloutWorker(self._served, loop, options.act_device), gpu_share)
        self.infos: dict[str, EnvInfo] = {}
        for name, spec in self.specs.items():
            if name == "train" and spec.is_foreign and inspect_foreign:
                self.infos[name] = inspect_foreign(spec)
            else:
                self.infos[name] = self._inspect(name)
            if self.infos["train"].asks_for_index and not is_count_given:
                self.settings, self.groups = dataclasses.replace(settings, envs=1), [range(1)]

    def _inspect(self, env: str) -> EnvInfo:
        first, affinity = ScarceEnvs(0, range(1)), 0
        if env == "eval":
            first = self._eval_copy()
            affinity = self.executor_of(first.group)
        asked = "inspect", env, self.seed, first, self.settings.envs == 1
        return self.executors.call("Building and resetting the env", affinity, *asked)  # type: ignore[no-any-return]

    def scarce(self, env: str, chunk: int = 0) -> ScarceEnvs | None:
        """The envs that play a training group or a chunk of episodes, if no more may be built.

        That is so of an env that asks for its index, and in a run of one env.
        """
        info = self.infos[env]
        if not (info.has_single_envs and (info.asks_for_index or self.settings.envs == 1)):
            return None
        if env == "eval":
            return self._eval_copy()
        group = chunk % len(self.groups)
        return ScarceEnvs(group, self.groups[group])

    def _eval_copy(self) -> ScarceEnvs:
        """It comes after any scarce training envs, and so may have an executor to itself."""
        index = self.settings.envs if self.scarce("train") else 0
        return ScarceEnvs(index, range(index, index + 1))

    def executor_of(self, group: int) -> int:
        """An affinity. Groups that cannot be rebuilt elsewhere stay where they began."""
        executors = max(1, self.executors.runner.workers)
        if not self.infos["train"].is_seedable or any(map(self.scarce, self.infos)):
            executors = self._first_executors = self._first_executors or executors
        return group % executors

    def _affinity(self, scarce: ScarceEnvs | None, otherwise: int | None = None) -> int | None:
        return self.executor_of(scarce.group) if scarce else otherwise

    def provide_torch(self) -> None:
        """For a network that acts in torch."""
        info, packages = self.infos["train"], ["torch"]
        if info.is_on_device and self.options.shards:  # Then they also step the envs with it.
            packages += ["array-api-compat"]
            packages += ["flame-rl[warp]"] if info.engine.startswith("MuJoCo Warp") else []
        if not info.has_torch:
            self.executors.add_packages(packages)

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
        if env == "train" and self.scarce(env):
            self.before_lending()
            self.has_lent |= purpose == Purpose.EVALUATION
        size = min(math.ceil(count / CHUNKS), _LARGEST_CHUNK)
        if self.specs[env].is_foreign:  # Each chunk builds a simulator.
            size = min(count, _LARGEST_FOREIGN_CHUNK)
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
            if scarce := self.scarce(env, chunk):
                slots = min(slots, len(scarce.indices))
            more: Any = fields | self.executors.request_fields(acting, numbers) | {"scarce": scarce}
            episodes = range(first + start, first + numbers.stop)
            request = RolloutRequest(env, self.seed, purpose, chunk, first, slots, episodes, **more)
            label = f"episodes {start + 1} to {numbers.stop}"
            future = self.executors.submit(label, self._affinity(scarce), "collect", request)
            window.append((request, label, future))
            if len(window) > 4 * self.executors.runner.workers:
                yield self._result(*window.popleft())
        while window:
            yield self._result(*window.popleft())

    def is_repeatable(self, acting: ActingPolicies, steps: int = _TRIAL_STEPS) -> bool:
        """Whether the training env does the same twice, from one seed."""
        everyone = [each._replace(kept=tuple(each.policies)) for each in acting.matchups]
        fields = self.executors.request_fields(acting._replace(matchups=everyone), range(1))
        episodes, limit = (range(1), "max_steps") if everyone else (range(steps + 100), "horizon")
        fields |= {limit: steps, "watched_keys": self.watched_keys, "scarce": self.scarce("train")}
        request = RolloutRequest("train", self.seed, Purpose.PROBE, 0, 0, 1, episodes, **fields)
        return bool(self.executors.call("A trial of the env", 0, "is_repeatable", request))

    def check_calls(self, calls: Sequence[EnvCall]) -> None:
        """That a scarce env has these methods, and that they take these arguments."""
        for call in calls:
            self.executors.call("call_envs", 0, "check_call", call, self.seed, self.scarce("train"))

    def score_goals(self, *rows: Any) -> tuple[Array, Array | None]:
        """The GoalScorer of the training env. It stays on executors, and so do its methods."""

        def score(curriculum: Curriculum) -> Any:
            asked = "score_goals", curriculum, self.seed, self.scarce("train"), *rows
            return self.executors.call("her's rewards", 0, *asked)

        if self.scarce("train"):
            self.before_lending()
        abridged = self._curriculum("train", Purpose.LEARNING)
        return score(abridged) or score(Curriculum(self.params, self.calls))  # type: ignore[no-any-return]

    def task_id(self, env: str) -> str:
        """A fingerprint of what the curriculum has changed in an env, or "" if nothing."""
        taken = self._calls_of(env)
        changes = self._params_of(env), taken.settings, taken.history
        return contents.digest(json.dumps(changes, sort_keys=True)) if any(changes) else ""

    def never_ends(self, env: str, result: RolloutResult) -> bool:
        """Whether one of these whole episodes was given up on."""
        has_limit = self.settings.max_episode_steps or self.infos[env].limit
        return not has_limit and bool(result.lengths.max(initial=0) > LONGEST_SCORED)

    def step_cap(self, env: str) -> int:
        longest = _KEPT_CAP if self.options.keep_time_limits else LONGEST_SCORED + 1
        return self.settings.max_episode_steps or max(self.infos[env].limit, longest)

    def _params_of(self, env: str) -> dict[str, Any]:
        if env != "train" and self.options.eval_env_kwargs is not None:
            return {}
        fixed = self._fixed_in_eval if env == "eval" else ()
        known = {*(self.infos[env].params or ())}.difference(fixed)
        return {name: value for name, value in self.params.items() if name in known}

    def _calls_of(self, env: str) -> _TakenCalls:
        taken = self._taken[env]
        for method, args, kwargs in self.calls[taken.seen :]:
            if env == "train" or self._eval_env_takes(method):
                if method == "set_env_params":
                    kwargs = {k: x for k, x in kwargs.items() if k in self._params_of(env)}
                taken.add(method, args, kwargs)
        taken.seen = len(self.calls)
        return taken

    def _eval_env_takes(self, method: str) -> bool:
        if self.options.eval_env_kwargs is not None:
            return False
        if method not in self._eval_methods:
            scarce = self.scarce("eval")
            asked = self._affinity(scarce, 0), "has_method", "eval", method, self.seed, scarce
            self._eval_methods[method] = self.executors.call("Building eval_env", *asked)
        return self._eval_methods[method]

    def _curriculum(self, env: str, purpose: Purpose) -> Curriculum:
        calls, skipped = self._calls_of(env).calls, self._calls_sent.get((env, purpose), 0)
        self._calls_sent[env, purpose] = len(calls)
        return Curriculum(self._params_of(env), calls[skipped:], skipped)

    def _result(self, request: RolloutRequest, label: str, future: ObjectFuture) -> RolloutResult:
        result: RolloutResult | None = self.executors.get([future])[0]
        if not result:
            whole = Curriculum(request.curriculum.params, self._calls_of(request.env).calls)
            request = dataclasses.replace(request, curriculum=whole)
            affinity = self._affinity(request.scarce)
            result = cast(RolloutResult, self.executors.call(label, affinity, "collect", request))
        if request.purpose == Purpose.EVALUATION:  # What a failing env cut short is no return.
            for returns in (result.returns, *(result.agent_returns or {}).values()):
                returns[result.cut] = np.nan
        return result
