"""Learning from a dataset: its settings, and the minibatches that an update gets."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from flame_rl.algorithms.experience import Preprocessing
from flame_rl.algorithms.minibatch import Minibatch, mean_metrics, most_stacked, open_storage
from flame_rl.algorithms.settings import Scale, SequenceSettings, only_with, setting
from flame_rl.data.batch import Batch
from flame_rl.errors import InputError
from flame_rl.nn.normalizers import RewardNormalizer

_MOST_HELD_OUT = 4096
"""Steps that a held-out loss is measured on."""

log = logging.getLogger("flame")


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(SequenceSettings):
    """The settings of an algorithm that learns from `data`. Its `update` gets a Dataset."""

    hidden: tuple[int, ...] = (256, 256)
    activation: Literal["tanh", "relu", "elu"] = "relu"
    eval_every: int = 10
    steps_per_iteration: int = setting(500, "Gradient steps in each iteration.", 1)
    minibatch: int = setting(256, "Steps in each gradient step.", 1, 2**20, alias="batch_size")
    held_out: float = setting(0.0, "The share of the data that is kept from training.", 0, 0.9)
    gamma: float = setting(0.99, "The discount factor of any returns.", 0, 1)
    n_step: int = setting(1, "Rewards that a return sums before it takes a value.", 1, 1000)
    burn_in: int = setting(None, "With memory, 32: steps that warm it up before a sequence.")

    def __post_init__(self) -> None:
        super().__post_init__()
        only_with(self, self.memory != "none", 'memory="lstm" or "gru"', burn_in=32)
        if self.sequence > self.minibatch:
            raise InputError("A sequence does not fit in a minibatch. Raise minibatch.")

    def scaled(self, scale: Scale) -> dict[str, Any]:
        """Executors only evaluate, so the cores go to the learner."""
        threads = 1 if scale.has_gpu else min(scale.executors, 4)
        return {"compile": self.memory == "none", "learner_threads": threads}


class Dataset:
    """A run's `data`, as an offline algorithm's `update` gets it."""

    metrics = staticmethod(mean_metrics)

    def __init__(
        self,
        settings: OfflineSettings,
        preprocessing: Preprocessing,
        data: Batch,
        normalizer: RewardNormalizer | None = None,
    ) -> None:
        self._normalizer = normalizer or RewardNormalizer(None, is_on=False)
        self._normalizer._observe(data.table["rewards"][data.step_rows])
        self._settings, self._preprocessing = settings, preprocessing
        self._replay = open_storage(settings, preprocessing, data)
        # Neighbouring steps are alike, so whole episodes are held out. Every seed holds out the
        # same ones, so that their losses compare.
        starts = self._replay.pinned_starts
        episodes = np.searchsorted(data.final_rows, starts - self._replay.capacity)
        ranks = np.random.default_rng(0).permutation(len(data))[episodes]
        starts = starts[np.argsort(ranks, kind="stable")]
        ends = np.append(0, np.bincount(ranks).cumsum())
        count = ends[ends <= round(settings.held_out * len(starts), 6)][-1]
        held, self._training = np.split(starts, [count])
        if settings.held_out and not len(held):
            log.warning(
                "There are too few episodes to keep whole ones within held_out=%g, so all of them "
                "train, and there is no held_out_loss. Give more, or set held_out=0.",
                settings.held_out,
            )
        self._held_out = held[:: max(1, -(-len(held) * self._replay.length // _MOST_HELD_OUT))]
        self._count, self._due = settings.minibatch // self._replay.length, 0

    def minibatches(self) -> Iterator[Minibatch]:
        """One for each of this iteration's gradient steps, drawn uniformly."""
        most = most_stacked(self._replay, self._preprocessing.spec, self._count)
        for done in range(0, self._due, most):
            size = self._count * min(most, self._due - done)
            rows = self._training[np.random.randint(len(self._training), size=size)]
            yield from self._at(rows).split()

    def held_out(self) -> Iterator[Minibatch]:
        """Steps that training never sees: the same ones each time, and at most 4,096."""
        for start in range(0, len(self._held_out), self._count):
            yield self._at(self._held_out[start : start + self._count])

    def _at(self, rows: Any) -> Minibatch:
        n, gamma = self._settings.n_step, self._settings.gamma
        sample = self._replay.sample_at(rows, n, gamma, np.ones(len(rows)))
        unit = self._normalizer._settle()
        return Minibatch(self._settings, self._preprocessing, self._replay, sample, unit)
