"""All that an algorithm may use, with `flame_rl.algorithms.losses`. Built-in ones use no more."""

from flame_rl.algorithms.discount import TimeLimitDiscount
from flame_rl.algorithms.experience import Experience, Sequences, TimeLimitBootstrap
from flame_rl.algorithms.generation import Generation, PopulationSettings
from flame_rl.algorithms.minibatch import Minibatch
from flame_rl.algorithms.offline import Dataset, OfflineSettings
from flame_rl.algorithms.replay import ReplayBuffer, ReplaySettings
from flame_rl.algorithms.schedules import value_at
from flame_rl.algorithms.settings import Scale, SequenceSettings, Settings, setting
from flame_rl.algorithms.task import Task
from flame_rl.errors import InputError
from flame_rl.nn.adam import FlatAdam
from flame_rl.nn.collectives import mean_over_shards
from flame_rl.nn.critics import polyak_update
from flame_rl.nn.normalizers import ValueNormalizer
from flame_rl.nn.step import Step
from flame_rl.spaces import ActionLayout
from flame_rl.spaces.images import has_image
from flame_rl.spaces.trees import take, tree_map

__all__ = [
    "ActionLayout",
    "Dataset",
    "Experience",
    "FlatAdam",
    "Generation",
    "InputError",
    "Minibatch",
    "OfflineSettings",
    "PopulationSettings",
    "ReplayBuffer",
    "ReplaySettings",
    "Scale",
    "SequenceSettings",
    "Sequences",
    "Settings",
    "Step",
    "Task",
    "TimeLimitBootstrap",
    "TimeLimitDiscount",
    "ValueNormalizer",
    "has_image",
    "mean_over_shards",
    "polyak_update",
    "setting",
    "take",
    "tree_map",
    "value_at",
]
