"""What off-policy algorithms share: their replay, its settings, and minibatches as tensors."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.settings import SequenceSettings, only_with, setting
from flame_rl.algorithms.task import Task
from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.envs import trees
from flame_rl.envs.boundary import Boundary
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.recorder import Table
from flame_rl.errors import InputError
from flame_rl.networks.bodies import to_tensors
from flame_rl.networks.memory import Memory
from flame_rl.replay.buffer import Replay, Sample
from flame_rl.replay.ring import RingRows

_STEPS_AT_ONCE = 4096


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(SequenceSettings):
    activation: Literal["tanh", "relu"] = "relu"
    capacity: int = setting(100_000, "Steps that replay holds.", 2)
    warm_up: int = setting(1_000, "Steps collected before learning starts.")
    intensity: float = setting(32.0, "Steps replayed for each step collected.", 1e-6)
    minibatch: int = setting(128, "Steps in each gradient step.", 1, 2**20)
    gamma: float = setting(0.99, "The discount.", 0, 1)
    n_step: int = setting(1, "Rewards that a return sums before it takes a value.", 1, 1000)
    prioritized: bool = setting(False, "Replay steps with large errors more often.")
    priority_exponent: float = setting(None, "With prioritized, 0.6: its strength.", 0, 2)
    importance: float = setting(None, "With prioritized, 0.4: the first correction.", 0, 1)
    burn_in: int = setting(None, "With memory, 8: steps that warm it up before a sequence.")

    def __post_init__(self) -> None:
        super().__post_init__()
        only_with(self, self.prioritized, "prioritized=true", priority_exponent=0.6, importance=0.4)
        only_with(self, self.memory != "none", 'memory="lstm" or "gru"', burn_in=8)
        if self.prioritized and not self.priority_exponent:
            raise InputError("A priority_exponent of 0 is uniform. Raise it, or unset prioritized.")
        self.check_capacity(lookback=0)
        if self.sequence > self.minibatch:
            raise InputError(
                f"A sequence of {self.sequence} steps does not fit in a minibatch of "
                f"{self.minibatch} steps. Raise minibatch, or shorten sequence."
            )

    def check_capacity(self, lookback: int) -> None:
        parts = {"sequence": self.sequence, "burn_in": self.burn_in, "n_step": self.n_step}
        parts["the connectors' lookback"] = lookback
        if (reach := sum(parts.values()) + (not self.sequence)) > self.capacity:
            names = ", ".join(name for name, steps in parts.items() if steps)
            raise InputError(
                f"With {names}, one sample spans {reach} steps, but capacity is {self.capacity}. "
                "Raise capacity, or shorten those."
            )


class Replayer:
    """Keeps experience, and gives it out again at the intensity that the settings ask for."""

    def __init__(self, settings: ReplaySettings, task: Task) -> None:
        self._settings, self._task = settings, task
        self._length = max(settings.sequence, 1)
        lookback = task._lookback
        settings.check_capacity(lookback)
        row = _example_row(task)
        exponent = settings.priority_exponent
        self._replay = Replay(settings.capacity, row, lookback, self._length, exponent)
        self.collected = self.replayed = 0

    def minibatches(self, experience: Experience, progress: float) -> Iterator["Minibatch"]:
        for stack in self.stacks(experience, progress, lambda: _STEPS_AT_ONCE):
            yield from stack.split()

    def stacks(
        self, experience: Experience, progress: float, most: Callable[[], int]
    ) -> Iterator["Minibatch"]:
        """Up to `most()` minibatches as one, where steps are small and their chances are fixed."""
        settings = self._settings
        self._replay.add(experience._batch)
        self.collected += len(experience)
        rng = np.random.default_rng(np.random.randint(2**32, dtype=np.int64))
        importance = settings.importance + (1 - settings.importance) * progress
        count, due = settings.minibatch // self._length, self.collected - settings.warm_up
        network = self._task._blueprint.network
        is_plain = not (settings.prioritized or network.memory_size or network.needs_torch)
        while (owed := settings.intensity * due - self.replayed) > 0 and not self._replay.is_empty:
            times = min(math.ceil(owed / count), _STEPS_AT_ONCE // count, most()) if is_plain else 1
            sample = self._replay.sample(
                count, settings.n_step, settings.gamma, importance, rng, max(times, 1)
            )
            self.replayed += int(sample.real.sum())
            yield Minibatch(self._replay, sample, settings, self._task)

    def report(self, names: tuple[str, ...], figures: list[tuple[Tensor, ...]]) -> dict[str, float]:
        """An iteration's metrics, from the figures of each of its gradient steps."""
        means = [torch.stack(column).mean().item() for column in zip(*figures, strict=True)]
        return dict(zip(names, means, strict=False)) | {"replayed_steps": self.replayed}

    def state_dict(self) -> dict[str, Any]:
        return self._replay.state_dict() | {"collected": self.collected, "replayed": self.replayed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._replay.load_state_dict(state)
        self.collected, self.replayed = state["collected"], state["replayed"]


class Minibatch:
    """Tensors have a row for each real step, whether steps were drawn singly or in sequences.

    A step's target is `returns + discounts * (the value of its later observation)`.
    """

    def __init__(
        self, replay: Replay, sample: Sample, settings: ReplaySettings, task: Task
    ) -> None:
        self._replay, self._sample, self._settings, self._task = replay, sample, settings, task
        count, now = sample.real.shape[1], np.flatnonzero(sample.real)
        self._places = np.concatenate([now, now + count * sample.spans.take(now)])
        """Where in the window each step is, and then where each one's later observation is."""
        rows = sample.window.take(self._places)
        self._both = RingRows(replay.ring, rows, task._lookback)
        columns = [
            sample.returns.take(now),
            sample.discounts.take(now),
            sample.weights[now % count],
        ]
        self.returns, self.discounts, self.weights = self._tensors(np.array(columns))
        self.samples = self._tensors(replay.ring.table["extras"]["sample"][rows[: len(now)]])
        self.masks = self.later_masks = None
        if (masks := task._for_actor.masks(self._both)) is not None:
            # After an episode's last step, an env need allow nothing.
            allowed = self._tensors(masks | ~masks.any(axis=1, keepdims=True))
            self.masks, self.later_masks = allowed.chunk(2)

    def split(self) -> Iterator["Minibatch"]:
        """Each minibatch of a stack, as views."""
        if (count := len(self.returns) // self._settings.minibatch) <= 1:
            yield self
            return
        names = ["returns", "discounts", "weights", "samples", "_inputs"]
        names += ["masks", "later_masks"] * (self.masks is not None)
        names += ["critic_inputs"] * bool(self._settings.critic_keys)
        columns = {name: getattr(self, name) for name in names}
        pieces = trees.tree_map(lambda column: iter(column.chunk(count)), columns)
        for _ in range(count):
            part = copy.copy(self)
            vars(part).update(trees.tree_map(next, pieces))
            yield part

    def seen_through(self, memory: Memory | None) -> tuple[Tree, Tree]:
        """What a network takes for the steps, and for their later observations."""
        if memory is None:
            return self._inputs
        features = memory(self._window, self._warm_states(memory))[0]
        return features.index_select(0, self._tensors(self._places)).chunk(2)  # type: ignore[no-any-return]

    @functools.cached_property
    def critic_inputs(self) -> tuple[Tree, Tree]:
        """As `seen_through`, with the keys that only a critic sees."""
        return self._halves(self._task._for_critic)

    def reprioritize(self, errors: Tensor) -> None:
        if self._settings.prioritized:
            self._replay.reprioritize(self._sample, errors.detach().cpu().numpy())

    @functools.cached_property
    def _inputs(self) -> tuple[Tree, Tree]:
        return self._halves(self._task._for_actor)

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
        return self._tensors(self._replay.ring.table["extras"]["memory"][rows[0]]), stretches

    @torch.no_grad()
    def _warm_states(self, memory: Memory) -> Tensor:
        states, stretches = self._burn_in
        for inputs, begun in stretches:
            states = memory(inputs, states)[1].where(begun, states)
        return states

    def _halves(self, preprocessor: Preprocessor) -> tuple[Tree, Tree]:
        inputs, count = self._tensors(preprocessor.inputs(self._both)), len(self.returns)
        return trees.take(inputs, slice(count)), trees.take(inputs, slice(count, None))

    def _read(self, rows: Array) -> Tree:
        source = RingRows(self._replay.ring, rows.reshape(-1), self._task._lookback)
        return self._tensors(self._task._for_actor.inputs(source))

    def _tensors(self, tree: Tree) -> Any:
        return to_tensors(tree, self._task.device)


def _example_row(task: Task) -> Table:
    layout, network = task._layout, task._blueprint.network
    extras: Table = {"sample": np.zeros((1, layout.continuous + len(layout.counts)), np.float32)}
    row = {"observations": Boundary(task.observation_space, "").zeros(1), "rewards": np.zeros(1)}
    if network.state_size:
        extras["memory"] = np.zeros((1, network.state_size), np.float32)
    if task._lookback:
        row["actions"], extras["env_reward"] = Boundary(task.action_space, "").zeros(1), np.zeros(1)
    return row | {"extras": extras}
