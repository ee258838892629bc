"""Gymnasium's v5 locomotion tasks, as records of what each observes, rewards and ends on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flame_rl.envs.trees import Array


@dataclass(frozen=True)
class Locomotion:
    """Reward is forward speed and a bonus while upright, less the costs of control and contact."""

    control_cost: float
    reset_noise: float
    normal_velocity_noise: bool = False
    hidden_positions: int = 1
    """How many leading values of qpos are left out of the observation."""
    velocity_limit: float = math.inf
    """Observed velocities are clipped to this."""
    also_observed: tuple[tuple[str, int], ...] = ()
    """Fields of MjData, each from a row on."""
    progress_of: Literal["root", "torso", "centre of mass"] = "root"
    speed_reward: float = 1.0
    is_upright: Callable[[Array], Array] | None = None
    """Takes qpos and qvel side by side. Where it is false, the episode terminates."""
    upright_reward: float = 1.0
    contact_cost: float = 0.0
    contact_force_limit: float = math.inf
    contact_cost_limit: float = math.inf
    list_pairs: bool = True
    """Whether the geoms that can touch may be listed ahead. Where two bodies of several geoms meet,
    a list gives their contacts in another order, and so other bits."""

    @property
    def is_planar(self) -> bool:
        return self.hidden_positions == 1


def _between(low: float, values: Array, high: float) -> Array:
    return (low < values) & (values < high)


TASKS = {
    "half_cheetah_v5:HalfCheetahEnv": Locomotion(0.1, 0.1, normal_velocity_noise=True),
    "swimmer_v5:SwimmerEnv": Locomotion(1e-4, 0.1, hidden_positions=2),
    "hopper_v5:HopperEnv": Locomotion(
        1e-3,
        5e-3,
        velocity_limit=10,
        is_upright=lambda s: (s[:, 1] > 0.7) & (abs(s[:, 2]) < 0.2) & (abs(s[:, 2:]).max(1) < 100),
    ),
    "walker2d_v5:Walker2dEnv": Locomotion(
        1e-3,
        5e-3,
        velocity_limit=10,
        is_upright=lambda s: _between(0.8, s[:, 1], 2.0) & (abs(s[:, 2]) < 1.0),
    ),
    "ant_v5:AntEnv": Locomotion(
        0.5,
        0.1,
        normal_velocity_noise=True,
        hidden_positions=2,
        also_observed=(("cfrc_ext", 1),),
        progress_of="torso",
        is_upright=lambda s: (s[:, 2] >= 0.2) & (s[:, 2] <= 1.0) & np.isfinite(s).all(1),
        contact_cost=5e-4,
        contact_force_limit=1.0,
    ),
    "humanoid_v5:HumanoidEnv": Locomotion(
        0.1,
        0.01,
        hidden_positions=2,
        also_observed=(("cinert", 1), ("cvel", 1), ("qfrc_actuator", 6), ("cfrc_ext", 1)),
        progress_of="centre of mass",
        speed_reward=1.25,
        is_upright=lambda s: _between(1.0, s[:, 2], 2.0),
        upright_reward=5.0,
        contact_cost=5e-7,
        contact_cost_limit=10.0,
        list_pairs=False,
    ),
}
"""By entry point, less the package."""
