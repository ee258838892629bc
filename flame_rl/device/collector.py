"""Collects one group's rollouts on a device, with the learner's own actor."""

import contextlib
import gc
import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flame_rl.device.envs import open_envs, within_memory
from flame_rl.device.episodes import check_rollout, sort_into_episodes
from flame_rl.device.stepping import Stepper
from flame_rl.device.symmetry import mirrored
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import EnvSpec
from flame_rl.envs.tensors.base import BufferFull, TensorEnvs
from flame_rl.envs.tensors.graphs import StepGraph
from flame_rl.nn.tensor_policy import RepeatedTensorNoise, TensorPolicy
from flame_rl.policy.torch_networks import repeatable_convolutions
from flame_rl.rollout.request import MIRRORED, SOLE_POLICY, RolloutRequest, RolloutResult
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.spaces import trees
from flame_rl.training.learner import PolicyLearner

log = logging.getLogger("flame")


class DeviceCollector:
    """A request fixes every bit of its result. The live envs are a cache, unless they are foreign.

    Args:
        is_deterministic: For MuJoCo Warp.
        envs: Foreign ones that have already been built.
    """

    _stepper: Stepper
    _graph: StepGraph
    _captured_for: Any

    def __init__(
        self, spec: EnvSpec, info: EnvInfo, is_deterministic: bool, envs: TensorEnvs | None = None
    ) -> None:
        self._spec, self._info, self._is_deterministic = spec, info, is_deterministic
        self._envs: Any = envs
        self._dropped = np.zeros(3)
        """The void steps so far, the size of their rewards, and that of all rewards."""
        self._position: tuple[int, PolicyLearner] | None = None
        """The iteration that can continue from the envs as they stand, and with which learner."""

    def collect(self, request: RolloutRequest, learner: PolicyLearner) -> RolloutResult:
        """The request has all of its curriculum's calls. The result's state is on the device."""
        start, device = time.perf_counter(), learner._task.device
        sizes = (request.state or {}).get("envs", {}).get("physics", {}).get("sizes", {})
        with within_memory(request.slots, device), _on(device), _acting(learner._actor):
            while True:
                try:
                    result = self._play(request, learner, sizes)
                    break
                except BufferFull as full:
                    sizes = full.sizes
                    log.info("MuJoCo Warp's buffers grow to %s for each env.", sizes)
        result.seconds = time.perf_counter() - start
        return result

    def close(self) -> None:
        envs, self._envs, self._position = self._envs, None, None
        for name in ("_stepper", "_graph"):
            vars(self).pop(name, None)
        if envs:
            envs.close()

    def _play(
        self, request: RolloutRequest, learner: PolicyLearner, sizes: dict[str, int]
    ) -> RolloutResult:
        is_in_place, self._position = self._position == (request.iteration, learner), None
        restarted = 0 if is_in_place else self._restore(request, learner, sizes)
        envs, stepper = self._envs, self._stepper
        envs.follow([*request.curriculum.calls], request.curriculum.params)
        stepper.head = "uniform" if learner._is_warming_up else learner.spec.network.head
        stepper.cap = request.max_steps
        addresses = [x.data_ptr() for x in learner._actor.state_dict().values()]
        if self._captured_for != (envs.version, stepper.head, addresses):
            self._captured_for = envs.version, stepper.head, addresses
            self._graph.renew()
        seed = derive(request.seed, request.purpose, request.group, request.iteration)
        with isolated(seed, learner._settings.learner_threads), torch.no_grad():
            stepper.rewind()
            for _ in range(request.horizon):
                self._graph()
            flaws = envs.check() + (self._note_dropped_steps() if envs.resets_itself else [])
            check_rollout(stepper, learner.spec, envs.name)
            result = sort_into_episodes(stepper, learner.spec, request)
            if request.mirrors and result.batches:
                real: Any = result.batches[SOLE_POLICY]
                result.batches[MIRRORED] = mirrored(real, envs, self._policy, request.iteration < 2)
        assert result.state
        result.state["carried"] = trees.tree_map(Tensor.clone, stepper.carried)
        result.state["envs"] = envs.state_dict()
        result.flaws, result.restarted = flaws, restarted
        result.info_totals = envs.take_info_totals()
        self._position = request.iteration + 1, learner
        return result

    def _note_dropped_steps(self) -> list[str]:
        """A warning, if most of the reward is in steps whose outcome the env does not give."""
        is_void, sizes = self._stepper.steps["is_void"], self._stepper.steps["rewards"].abs()
        self._dropped += [x.sum().item() for x in (is_void, sizes * is_void, sizes)]
        count, dropped, total = self._dropped
        if count < 3 * is_void.shape[1] or dropped <= total / 2:
            return []
        return [
            f"{self._spec.name} pays most of its reward at its time limit, and gives no final "
            "observation there, so those steps are not learned from. Give it in "
            'extras["final_obs"], or report that ending as a termination.'
        ]

    def _restore(
        self, request: RolloutRequest, learner: PolicyLearner, sizes: dict[str, int]
    ) -> int:
        """Brings envs to the request's state. Returns how many episodes could not go on."""
        task, state, size = learner._task, request.state, request.slots
        if self._envs and not self._spec.is_foreign:
            self.close()
            gc.collect()  # A simulator is in cycles, and the device may not hold two.
        seed = derive(request.seed, Purpose.BUILDING, request.group + 1)
        physics = {"sizes": sizes, "is_deterministic": self._is_deterministic}
        with isolated(seed):
            self._envs = self._envs or open_envs(
                self._spec, self._info, size, seed, task.device, **physics
            )
        envs, shape = self._envs, (request.horizon, size)
        self._policy = TensorPolicy(learner.spec, learner._actor, task._for_actor).to(task.device)
        if task._noise_repeat > 1:
            rows = size, task.action_layout.continuous
            self._policy.repeat_noise = RepeatedTensorNoise(task._noise_repeat, rows, task.device)
        self._stepper = Stepper(envs, self._policy, task._preprocessing, shape)
        self._graph = StepGraph(self._stepper, task.device, envs.abandon_step)
        self._captured_for = None
        if self._info.flaws:
            self._graph.forbid(f"{envs.name} has state or draws outside its arrays")
        carried = self._stepper.carried
        if state and envs.load_state_dict(state["envs"], [*request.curriculum.calls]):
            trees.tree_map(lambda x, y: x.copy_(torch.as_tensor(y)), carried, state["carried"])
            return 0
        if state:
            carried["episodes"].copy_(torch.as_tensor(state["carried"]["episodes"]))
        self._start(request)
        return size if state else 0

    def _start(self, request: RolloutRequest) -> None:
        """With staggering, first episodes are cut at deadlines spread evenly over the limit."""
        envs, carried = self._envs, self._stepper.carried
        seed = derive(request.seed, request.purpose, request.group, request.iteration, 1)
        limit = min(filter(None, (envs.limit, request.max_steps)), default=0)
        with isolated(seed), torch.no_grad():
            is_staggered = envs.start(seed, request.staggers)
            if request.staggers and limit > request.horizon:
                shares = (torch.arange(request.slots) + torch.rand(())) / request.slots
                carried["deadlines"].copy_(1 + (limit * shares).long())
                is_staggered = True
        if is_staggered:
            carried["staggered_episode"].copy_(carried["episodes"] + 1)


def on_host(state: Any) -> Any:
    """A result's state as a checkpoint holds it."""
    return trees.tree_map(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, state)


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _acting(actor: nn.Module) -> Iterator[None]:
    """In eval mode, as on executors."""
    modes = {module: module.training for module in actor.modules()}
    actor.eval()
    try:
        with repeatable_convolutions():
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
