"""Connectors: all the preprocessing between env, policy and learner. They belong to the policy."""

from flame_rl.connectors.actions import ClipActions, RescaleActions
from flame_rl.connectors.base import ActionConnector, LearnerConnector, ObservationConnector, Steps
from flame_rl.connectors.history import FrameStack, PreviousAction, PreviousReward
from flame_rl.connectors.observations import ActionMask, Flatten, HideKeys, NormalizeObservations
from flame_rl.connectors.pipelines import Pipelines
from flame_rl.connectors.rewards import ClipRewards, EndAtLostLife, ScaleRewards

__all__ = [
    "ActionConnector",
    "ActionMask",
    "ClipActions",
    "ClipRewards",
    "EndAtLostLife",
    "Flatten",
    "FrameStack",
    "HideKeys",
    "LearnerConnector",
    "NormalizeObservations",
    "ObservationConnector",
    "Pipelines",
    "PreviousAction",
    "PreviousReward",
    "RescaleActions",
    "ScaleRewards",
    "Steps",
]
