"""Replay as off-policy algorithms use it: a buffer that gives minibatches of tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from flame_rl.algorithms.discount import TimeLimitDiscount
from flame_rl.algorithms.experience import Experience, Preprocessing
from flame_rl.algorithms.minibatch import (
    STEPS_AT_ONCE,
    Minibatch,
    mean_metrics,
    most_stacked,
    open_storage,
)
from flame_rl.algorithms.settings import Scale, SequenceSettings, only_with, setting
from flame_rl.connectors import PreviousReward
from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.data.batch import Batch
from flame_rl.data.hindsight import GoalScorer, Hindsight
from flame_rl.errors import InputError
from flame_rl.nn.normalizers import RewardNormalizer
from flame_rl.nn.tensor_connectors import TensorPreprocessor
from flame_rl.spaces import Array
from flame_rl.spaces.images import has_image


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(SequenceSettings):
    """The settings of an algorithm that learns from a ReplayBuffer."""

    tolerates_lag: ClassVar[bool] = True
    _presets: ClassVar[dict[str, dict[str, Any]]] = {"her": {"n_step": 1, "gamma": 0.98}}

    activation: Literal["tanh", "relu", "elu"] = "relu"
    capacity: int = setting(100_000, "Steps that replay holds.", 2, alias="buffer_size")
    warm_up: int = setting(
        1_000, "Steps collected before learning starts.", alias="learning_starts"
    )
    intensity: float = setting(32.0, "Steps replayed for each step collected.", 1e-6)
    minibatch: int = setting(128, "Steps in each gradient step.", 1, 2**20, alias="batch_size")
    gamma: float = setting(0.99, "The discount factor.", 0, 1)
    n_step: int = setting(
        1, "Rewards that a return sums before it takes a value.", 1, 1000, alias="n_steps"
    )
    prioritized: bool = setting(False, "Replay steps with large errors more often.")
    priority_exponent: float = setting(None, "With prioritized, 0.6: its strength.", 0, 2)
    importance: float = setting(None, "With prioritized, 0.4: the first correction.", 0, 1)
    burn_in: int = setting(None, "With memory, 8: steps that warm it up before a sequence.")
    demo_share: float = setting(0.25, "With demos: their share of each minibatch.", 0, 1)
    her: bool = setting(False, "Hindsight replay, for an env with the goal interface.")
    her_goals: int = setting(
        4, "With her: other goals for each step.", 1, 64, alias="n_sampled_goal"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        only_with(self, self.prioritized, "prioritized=true", priority_exponent=0.6, importance=0.4)
        only_with(self, self.memory != "none", 'memory="lstm" or "gru"', burn_in=8)
        if self.prioritized and not self.priority_exponent:
            raise InputError("A priority_exponent of 0 is uniform. Raise it, or unset prioritized.")
        if self.her and self.memory != "none":
            raise InputError(
                "her changes an episode's goal, which a memory's stored states depend on. Set "
                'memory="none", and use the connector FrameStack in place of memory.'
            )
        self._check_capacity(lookback=0)
        if self.sequence > self.minibatch:
            raise InputError(
                f"A sequence of {self.sequence} steps does not fit in a minibatch of "
                f"{self.minibatch} steps. Raise minibatch, or shorten sequence."
            )

    def scaled(self, scale: Scale) -> dict[str, Any]:
        """The learner is the bottleneck, so it gets a compiled step, and threads if it is large."""
        is_large = has_image(scale.observation_space) or max(self.hidden, default=0) >= 256
        threads = min(scale.executors, 4) if is_large and not scale.has_gpu else 1
        faster = {"overlap": True, "compile": self.memory == "none", "learner_threads": threads}
        return super().scaled(scale) | faster

    def _check_capacity(self, lookback: int) -> None:
        parts = {"sequence": self.sequence, "burn_in": self.burn_in, "n_step": self.n_step}
        parts["the connectors' lookback"] = lookback
        if (reach := sum(parts.values()) + (not self.sequence)) > self.capacity:
            names = ", ".join(name for name, steps in parts.items() if steps)
            raise InputError(
                f"With {names}, one sample spans {reach} steps, but capacity is {self.capacity}. "
                "Raise capacity, or shorten those."
            )


class ReplayBuffer:
    """Past steps, given out again at the intensity that the settings ask for.

    It mixes in a run's `demos`, and relabels goals with `her`.

    Attributes:
        collected: How many steps have been added.
        replayed: How many have been given out.
    """

    def __init__(
        self,
        settings: ReplaySettings,
        preprocessing: Preprocessing,
        demos: Batch | None = None,
        score_goals: GoalScorer | None = None,
        normalizer: RewardNormalizer | None = None,
    ) -> None:
        spec, actor, critic, _ = self._preprocessing = preprocessing
        settings._check_capacity(max(actor.lookback, critic.lookback))
        self._settings, capacity = settings, settings.capacity
        self._replay = open_storage(settings, preprocessing, demos, capacity)
        self._count = settings.minibatch // self._replay.length
        self._most_stacked = most_stacked(self._replay, spec, self._count)
        self._demos = round(settings.demo_share * self._count) if demos else 0
        if demos and not 0 < self._demos < self._count:
            raise InputError(
                f"demo_share={settings.demo_share} gives demos {self._demos} of a minibatch's "
                f"{self._count} draws, and each side needs one. Change it, or raise minibatch. To "
                "learn from data alone, use iql or bc."
            )
        self._normalizer = normalizer or RewardNormalizer(None, is_on=False)
        if demos:
            self._normalizer._observe(demos.table["rewards"][demos.step_rows])
        self._hindsight, self._score_goals = None, score_goals
        if score_goals:
            _check_relabelling(actor)
            how = settings.her_goals, settings.n_step, settings.gamma, self._score
            self._hindsight = Hindsight(self._replay, *how)
        if demos and self._hindsight:
            for alike in _of_like_length(demos.lengths):
                finals, reach = capacity + demos.final_rows[alike], demos.lengths[alike].max()
                self._hindsight.relabel(finals, reach, _rng())
        self._discount = TimeLimitDiscount() if getattr(settings, "adapt_gamma", False) else None
        self._gamma = settings.gamma
        self.collected = self.replayed = 0

    def minibatches(self, experience: Experience, progress: float) -> Iterator[Minibatch]:
        """Adds an iteration's steps, and yields the minibatches that are then due."""
        for stack in self.stacks(experience, progress, lambda: STEPS_AT_ONCE):
            yield from stack.split()

    def stacks(
        self, experience: Experience, progress: float, most: Callable[[], int]
    ) -> Iterator[Minibatch]:
        """As `minibatches`, but joins up to `most()` of them where that is quicker. See `split`."""
        settings, count, rng = self._settings, self._count, _rng()
        if self._discount:
            self._gamma = self._discount(experience, settings.gamma)
            settings = replace(settings, gamma=self._gamma)
        batch = experience._batch
        written = self._replay.add(batch)
        self._normalizer._observe(batch.table["rewards"][batch.step_rows])
        if self._hindsight:
            self._hindsight.add(batch, *written, rng)
        self.collected += len(experience)
        importance = settings.importance + (1 - settings.importance) * progress
        due = self.collected - settings.warm_up
        while (owed := settings.intensity * due - self.replayed) > 0 and not self._replay.is_empty:
            unit = self._normalizer._settle()
            times = min(math.ceil(owed / count), self._most_stacked, most())
            sample = self._replay.sample(
                count, settings.n_step, settings.gamma, importance, rng, max(times, 1), self._demos
            )
            self.replayed += int(sample.real.sum())
            sample = self._hindsight.apply(sample, rng) if self._hindsight else sample
            yield Minibatch(settings, self._preprocessing, self._replay, sample, unit)

    def _score(self, *rows: Any) -> tuple[Array, Array | None]:
        """The env itself may never have paid what hindsight does."""
        assert self._score_goals
        rewards, ends = self._score_goals(*rows)
        self._normalizer._observe(rewards)
        return rewards, ends

    def metrics(self, names: tuple[str, ...], figures: Sequence[Sequence[Any]]) -> dict[str, float]:
        """An iteration's metrics, from the figures of each of its gradient steps."""
        metrics = mean_metrics(names, figures) | {"replayed_steps": self.replayed}
        return metrics | ({"gamma": self._gamma} if self._discount else {})

    def state_dict(self) -> dict[str, Any]:
        state = self._replay.state_dict() | {"collected": self.collected, "replayed": self.replayed}
        if self._discount:
            state["discount"] = self._discount.state_dict()
        return state | ({"hindsight": self._hindsight.state_dict()} if self._hindsight else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._replay.load_state_dict(state)
        if self._hindsight:
            self._hindsight.load_state_dict(state["hindsight"])
        if self._discount:
            self._discount.load_state_dict(state["discount"])
        self.collected, self.replayed = state["collected"], state["replayed"]


def _of_like_length(lengths: Array) -> list[Array]:
    """Sets of episodes that can each be padded to their longest in little memory."""
    if len(lengths) * lengths.max() <= 2 * lengths.sum() + 2**20:
        return [np.arange(len(lengths))]
    octaves = np.log2(lengths).astype(int)
    return [np.flatnonzero(octaves == octave) for octave in np.unique(octaves)]


def _rng() -> np.random.Generator:
    """From the global generator, which the Learner seeds."""
    return np.random.default_rng(np.random.randint(2**32, dtype=np.int64))


def _check_relabelling(preprocessor: Preprocessor | TensorPreprocessor) -> None:
    pipelines = preprocessor.pipelines
    readers = [each for each in pipelines.env_to_policy if isinstance(each, PreviousReward)]
    for connector in (*pipelines.learner, *readers):
        raise InputError(
            f"her takes its rewards from the env's compute_reward, where {connector!r} would not "
            "see them. Leave that connector out. A wrapper's compute_reward can change rewards."
        )
