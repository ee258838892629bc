"""Stored steps as minibatches of tensors: what replay and learning from data have in common."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from flame_rl.algorithms.experience import Preprocessing
from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.data.batch import Batch, Table
from flame_rl.data.replay import ReplaySample, ReplayStepReader, ReplayStorage
from flame_rl.errors import ContractError
from flame_rl.nn.memory import Memory
from flame_rl.nn.tensor_connectors import PREVIOUS_REWARD, TensorPreprocessor
from flame_rl.policy.spec import PolicySpec
from flame_rl.policy.torch_networks import to_tensors
from flame_rl.spaces import ActionLayout, Array, Tree, trees
from flame_rl.spaces.checks import SpaceChecker

STEPS_AT_ONCE = 4096
"""In a stack of minibatches."""
_COLUMNS = (
    "returns",
    "discounts",
    "weights",
    "samples",
    "masks",
    "next_masks",
    "_inputs",
    "_critic_inputs",
)


def open_storage(
    settings: Any, preprocessing: Preprocessing, pinned: Batch | None, capacity: int = 1
) -> ReplayStorage:
    """With the columns that Minibatches read. `pinned` has its actions as "sample" extras."""
    spec, actor, critic, device = preprocessing
    layout, state_size = ActionLayout(spec.action_space), spec.network.state_size
    extras: Table = {"sample": np.zeros((1, layout.continuous + len(layout.counts)), np.float32)}
    row = {
        "observations": SpaceChecker(spec.observation_space, "").zeros(1),
        "rewards": np.zeros(1),
    }
    if state_size:
        extras["memory"] = np.zeros((1, state_size), np.float32)
    if state_size and pinned:  # No policy of this run has acted in them.
        shape = len(pinned.elapsed), state_size
        pinned.table["extras"]["memory"] = np.broadcast_to(np.float32(0), shape)
    lookback, exponent = (
        max(actor.lookback, critic.lookback),
        vars(settings).get("priority_exponent"),
    )
    if lookback:
        row["actions"] = SpaceChecker(spec.action_space, "").zeros(1)
        extras["env_reward"] = np.zeros(1)
    if isinstance(actor, TensorPreprocessor):
        for each in (x for x in cast(Any, (actor, critic)) if x.history_size):
            extras |= {each.column: np.zeros((1, each.history_size)), PREVIOUS_REWARD: np.zeros(1)}
        row["observations"], extras = to_tensors((row["observations"], extras), device)
    length = max(settings.sequence, 1)
    return ReplayStorage(
        capacity, row | {"extras": extras}, lookback, length, exponent or 0, pinned
    )


def most_stacked(storage: ReplayStorage, spec: PolicySpec, count: int) -> int:
    """How many minibatches of `count` draws may be made at once."""
    may_stack = not (storage.exponent or spec.network.memory_size or spec.network.needs_torch)
    return max(1, STEPS_AT_ONCE // count) if may_stack else 1


def mean_metrics(names: tuple[str, ...], figures: Sequence[Sequence[Any]]) -> dict[str, float]:
    """An iteration's metrics, from a row of values for each of its gradient steps."""
    columns = (list(map(torch.as_tensor, column)) for column in zip(*figures, strict=True))
    means = [torch.stack(column).float().mean().item() for column in columns]
    return dict(zip(names, means, strict=False))


class Minibatch:
    """Replayed steps. Tensors have a row for each, whether they were drawn singly or in sequences.

    Attributes:
        samples: The actions as they were drawn, before any rescaling or clipping.
        returns: The n-step returns. A step's target is `returns + discounts * next_values`.
            With a reward normalizer, they are in its unit.
        discounts: Of the next observation's value. 0 where the episode has terminated.
        weights: The importance weights of prioritized replay, or ones.
        masks: The actions that were allowed, or None. `next_masks` goes with the next observations.
    """

    _has_memory = False

    def __init__(
        self,
        settings: Any,
        preprocessing: Preprocessing,
        replay: ReplayStorage,
        sample: ReplaySample,
        reward_unit: float = 1.0,
    ) -> None:
        self._has_memory = settings.memory != "none"
        _, self._for_actor, self._for_critic, self._device = preprocessing
        self._settings, self._replay, self._sample = settings, replay, sample
        count, now = sample.real.shape[1], np.flatnonzero(sample.real)
        self._places = np.concatenate([now, now + count * sample.spans.take(now)])
        """Where in the window each step is, and then where each one's next observation is."""
        rows = sample.window.take(self._places)
        self._both = self._reader(self._places)
        returns = sample.returns.take(now) / reward_unit
        columns = returns, sample.discounts.take(now), sample.weights[now % count]
        self.returns, self.discounts, self.weights = self._tensors(np.array(columns))
        self.samples = self._tensors(replay.table["extras"]["sample"][rows[: len(now)]])
        masks = self._masks(self._both)
        halves: Any = (None, None) if masks is None else masks.chunk(2)
        self.masks, self.next_masks = halves
        self._rows = slice(None)
        """Its rows in the stack that it was split from."""

    def split(self) -> Iterator["Minibatch"]:
        """Each minibatch of a stack, as views."""
        if (count := len(self.returns) // self._settings.minibatch) <= 1:
            yield self
            return
        columns = {name: x for name, x in self._as_tensors().items() if x is not None}
        pieces = trees.tree_map(lambda column: iter(column.chunk(count)), columns)
        for start in range(0, len(self.returns), size := self._settings.minibatch):
            part = copy.copy(self)
            part._rows = slice(start, start + size)
            vars(part).update(trees.tree_map(next, pieces))
            yield part

    def inputs(self, memory: Memory | None = None) -> tuple[Tree, Tree]:
        """The observations and the next ones, as the actor sees them, or through a memory."""
        if memory is None and self._has_memory:
            raise ContractError(
                "The policy has a memory, so the algorithm must call steps.inputs(network.memory). "
                "Do that, or leave the setting memory out."
            )
        if memory is None:
            return self._inputs
        features = memory(self._window, self._warm_states(memory))[0]
        return features.index_select(0, self._tensors(self._places)).chunk(2)  # type: ignore[no-any-return]

    def critic_inputs(self) -> tuple[Tree, Tree]:
        """As `inputs`, with the keys that only a critic sees."""
        return self._critic_inputs or self._inputs

    def between(self, memory: Memory | None = None) -> tuple[Tree, Tensor | None, Tensor]:
        """The observations that each n-step return passes through, after its first.

        Gives inputs and masks of [rows * (n_step - 1)] and discounts [rows, n_step - 1], which are
        0 past a return's end.
        """
        sample, ahead = self._sample, np.arange(1, self._settings.n_step)
        now = np.flatnonzero(sample.real)[self._rows, None]
        places = (now + sample.real.shape[1] * ahead).reshape(-1)
        source = self._reader(places)
        if memory is None:
            inputs = self._tensors(self._for_actor.inputs(source))
        else:
            inputs = memory(self._window, self._warm_states(memory))[0][self._tensors(places)]
        discounts = self._settings.gamma**ahead * (ahead < sample.spans.take(now))
        return inputs, self._masks(source), self._tensors(discounts)

    def update_priorities(self, errors: Tensor) -> None:
        """Takes each step's TD error. Without prioritized replay, it does nothing."""
        if self._replay.exponent:
            self._replay.update_priorities(self._sample, errors.detach().cpu().numpy())

    def _as_tensors(self) -> dict[str, Any]:
        """All that a gradient step may read, if the policy has no memory."""
        return {name: getattr(self, name) for name in _COLUMNS}

    @classmethod
    def _from_tensors(cls, columns: dict[str, Any]) -> Self:
        vars(minibatch := cls.__new__(cls)).update(columns)
        return minibatch

    def __getattr__(self, name: str) -> Any:
        if name in ("_settings", "_sample"):
            raise ContractError(
                "Call update_priorities, between and split outside the gradient step. Have the "
                "step return the errors, or give it what those return."
            )
        raise AttributeError(f"A Minibatch has no {name!r}.")

    @functools.cached_property
    def _inputs(self) -> tuple[Tree, Tree]:
        return self._halves(self._for_actor)

    @functools.cached_property
    def _critic_inputs(self) -> tuple[Tree, Tree] | None:
        return self._halves(self._for_critic) if self._settings.critic_keys else None

    @functools.cached_property
    def _window(self) -> Tree:
        return self._read(self._sample.window)

    @functools.cached_property
    def _burn_in(self) -> tuple[Tensor, list[tuple[Tree, Tensor]]]:
        """The stored states, and stretches of steps, each with the sequences that have begun."""
        steps = self._settings.burn_in
        rows, lengths = self._replay.burn_in(self._sample, steps)
        bounds = [*sorted(set(lengths.tolist()) - {0}, reverse=True), 0]
        stretches = [
            (self._read(rows[steps - far : steps - near]), self._tensors(lengths[:, None] >= far))
            for far, near in itertools.pairwise(bounds)
        ]
        return self._tensors(self._replay.table["extras"]["memory"][rows[0]]), stretches

    @torch.no_grad()
    def _warm_states(self, memory: Memory) -> Tensor:
        states, stretches = self._burn_in
        for inputs, begun in stretches:
            states = memory(inputs, states)[1].where(begun, states)
        return states

    def _masks(self, source: ReplayStepReader) -> Tensor | None:
        """After an episode's last step, an env need allow nothing."""
        masks: Any = self._for_actor.masks(source)
        if masks is None:
            return None
        return self._tensors(masks | ~masks.any(axis=1, keepdims=True))  # type: ignore[no-any-return]

    def _halves(self, preprocessor: Preprocessor | TensorPreprocessor) -> tuple[Tree, Tree]:
        inputs, count = self._tensors(preprocessor.inputs(self._both)), len(self.returns)
        return trees.take(inputs, slice(count)), trees.take(inputs, slice(count, None))

    def _reader(self, places: Array) -> ReplayStepReader:
        window, goals = self._sample.window, self._sample.goals
        goals = None if goals is None else goals[places % window.shape[1]]
        return ReplayStepReader(self._replay, window.take(places), self._replay.lookback, goals)

    def _read(self, rows: Array) -> Tree:
        source = ReplayStepReader(self._replay, rows.reshape(-1), self._replay.lookback)
        return self._tensors(self._for_actor.inputs(source))

    def _tensors(self, tree: Tree) -> Any:
        return to_tensors(tree, self._device)
