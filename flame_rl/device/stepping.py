"""One step of a rollout on a device: reset, act, step and record, all in tensors that stay put."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flame_rl.algorithms.experience import Preprocessing
from flame_rl.envs.tensors.base import TensorEnvs, TensorTransition, zeros_in
from flame_rl.nn.tensor_connectors import PREVIOUS_REWARD, TensorPreprocessor, TensorStep
from flame_rl.nn.tensor_policy import TensorPolicy
from flame_rl.spaces import Tree, as_tree, leaves, tree_map

NEVER = 2**62
"""The deadline of an episode that has none."""
MEMORY = "memory"


class Stepper:
    """Steps every env, and reads no value on the host.

    Attributes:
        carried: What each env takes from one step to the next.
        views: [2 * horizon, envs]: what a policy has to go by before each step, and after it.
        steps: [horizon, envs]: all else of each step.
        head: The distribution that actions are drawn from.
        cap: The step at which any episode is truncated, or 0.
    """

    def __init__(
        self,
        envs: TensorEnvs,
        policy: TensorPolicy,
        preprocessing: Preprocessing,
        shape: tuple[int, int],
    ) -> None:
        spec, actor, critic, self._device = preprocessing
        self._envs, self._policy, (self._horizon, size) = envs, policy, shape
        self._preprocessors: list[Any] = [*dict.fromkeys([actor, critic])]
        self.head, self.cap = spec.network.head, 0

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(size, *shape, dtype=dtype, device=self._device)

        space = as_tree(spec.observation_space)
        sizes = {x.column: x.history_size for x in self._preprocessors}
        remembered = {name: zeros(width) for name, width in sizes.items() if width}
        remembered |= {PREVIOUS_REWARD: zeros()} if remembered else {}
        remembered |= {MEMORY: zeros(spec.network.state_size)} if spec.network.state_size else {}
        self.carried: dict[str, Any] = {
            "observations": tree_map(lambda leaf: zeros_in(leaf, size, self._device), space),
            "remembered": remembered,
            "is_over": ~zeros(dtype=torch.bool),
            "elapsed": zeros(dtype=torch.int64),
            "returns": zeros(dtype=torch.float64),
            "episodes": zeros(dtype=torch.int64),
            "staggered_episode": zeros(dtype=torch.int64),
            "deadlines": zeros(dtype=torch.int64) + NEVER,
        }
        self.views: Tree = None
        self.steps: Tree = None
        self._time = torch.zeros(1, dtype=torch.int64, device=self._device)

    def rewind(self) -> None:
        """Before each rollout. A graph sees the connectors' new statistics only through this."""
        self._time.zero_()
        if self._policy.repeat_noise:
            self._policy.repeat_noise.steps_left.zero_()
        for preprocessor in self._preprocessors:
            self._begin(preprocessor, slice(1)).observe(preprocessor.pipelines.env_to_policy)

    def __call__(self) -> None:
        self._restart()
        self.views = self._record(self.views, self._view(), 2 * self._time, 2 * self._horizon)
        step, remembered = self._act()
        outcome = self._envs.step(step["actions"])
        tree_map(Tensor.copy_, self.carried["observations"], outcome.observations)
        for name, tensor in self.carried["remembered"].items():
            tensor.copy_(outcome.rewards if name == PREVIOUS_REWARD else remembered[name])
        self._record(self.views, self._view(), 2 * self._time + 1, 2 * self._horizon)
        self.steps = self._record(self.steps, step | self._end(outcome), self._time, self._horizon)
        self._time += 1

    def _restart(self) -> None:
        carried, is_over = self.carried, self.carried["is_over"]
        firsts = self._envs.reset(is_over)
        for now, first in zip(leaves(carried["observations"]), leaves(firsts), strict=True):
            now.copy_(first.where(_by_row(is_over, now), now))
        for tensor in (carried["elapsed"], carried["returns"], *carried["remembered"].values()):
            tensor.masked_fill_(_by_row(is_over, tensor), 0)
        carried["episodes"] += is_over

    def _view(self) -> Tree:
        return {"observations": self.carried["observations"], "extras": self.carried["remembered"]}

    def _begin(self, preprocessor: TensorPreprocessor, rows: slice = slice(None)) -> TensorStep:
        view = tree_map(lambda x: x[rows], self._view())
        extras = view["extras"]
        parts = [extras[name] for name in (preprocessor.column, MEMORY) if name in extras]
        state = torch.cat(parts, dim=1) if parts else None
        return preprocessor.begin(view["observations"], state, extras.get(PREVIOUS_REWARD))

    def _act(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What is to be recorded of the actions, and what is to be remembered after them."""
        actor, *others = self._preprocessors
        step = self._begin(actor)
        draw = self._policy.act(step, self.head)
        remembered = {}
        if (state := step.next_state()) is not None:
            split = actor.history_size
            remembered = {actor.column: state[:, :split], MEMORY: state[:, split:]}
        for critic in (each for each in others if each.history_size):
            critic_step = self._begin(critic)
            critic_step.observe(critic.pipelines.env_to_policy)
            critic_step.actions = step.actions
            remembered[critic.column] = critic_step.next_state()  # type: ignore[assignment]
        extras = {"sample": draw.samples, "log_prob": draw.log_probs}
        recorded = {"actions": step.actions, "extras": extras}
        if step.masks is not None:
            recorded["is_stuck"] = self._policy.groups(step.masks.float(), None).amax(2).amin(1) < 1
        return recorded, remembered

    def _end(self, outcome: TensorTransition) -> dict[str, Any]:
        """Counts the step into its episode, and gives what is to be recorded of that.

        A void step is no part of its episode, which ends at the observation that it began from.
        """
        carried, never = self.carried, torch.zeros_like(outcome.terminated)
        elapsed = carried["elapsed"].add_(1)
        failed, lacks_final, truncated = (
            never if flags is None else flags
            for flags in (outcome.failed, outcome.lacks_final, outcome.truncated)
        )
        limit = min(filter(None, (self._envs.limit, self.cap)), default=NEVER)
        terminated, truncated = (
            outcome.terminated & ~failed,
            (truncated | (elapsed >= limit)) & ~failed,
        )
        is_staggered = carried["episodes"] == carried["staggered_episode"]
        is_late = is_staggered & (elapsed >= carried["deadlines"])
        carried["is_over"].copy_(terminated | truncated | failed | is_late)
        rewards = outcome.rewards.masked_fill(failed, 0)
        carried["returns"] += rewards
        recorded = {name: carried[name] for name in ("is_over", "elapsed", "returns", "episodes")}
        recorded |= {"rewards": rewards, "terminated": terminated, "truncated": truncated}
        recorded |= {"failed": failed, "lacks_final": lacks_final, "is_staggered": is_staggered}
        recorded |= {"is_void": failed | (lacks_final & ~terminated)}
        recorded["terms"] = {k: x.masked_fill(failed, 0) for k, x in outcome.reward_terms.items()}
        return recorded | ({} if outcome.successes is None else {"successes": outcome.successes})

    def _record(self, buffers: Tree, values: Tree, index: Tensor, length: int) -> Tree:
        if buffers is None:
            buffers = tree_map(lambda x: x.new_empty(length, *x.shape), values)
        for buffer, tensor in _pairs(buffers, values):
            buffer.index_copy_(0, index, tensor[None])
        return buffers


def _pairs(buffers: Tree, values: Tree) -> Iterator[list[Tensor]]:
    yield from leaves(tree_map(lambda *pair: list(pair), buffers, values))


def _by_row(mask: Tensor, like: Tensor) -> Tensor:
    return mask.reshape(-1, *[1] * (like.ndim - 1))
