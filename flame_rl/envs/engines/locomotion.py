"""The rules of Gymnasium's v5 locomotion tasks, read from a live env and so from its arguments."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from flame_rl.spaces import Array

Range = tuple[float, float]
ANY: Range = -math.inf, math.inf


@dataclass(frozen=True)
class Locomotion:
    """What no argument changes.

    Reward is forward speed and a bonus while healthy, less the costs of control and contact.
    """

    horizontal: int = 1
    """How many leading values of qpos are horizontal. The height follows them."""
    normal_velocity_noise: bool = False
    velocity_range: Range = ANY
    """Observed velocities are clipped to this."""
    may_observe: tuple[tuple[str, int], ...] = ()
    """Fields of MjData, each from a row on."""
    progress_of: Literal["root", "main body", "centre of mass"] = "root"
    list_pairs: bool = True
    """Whether the geoms that can touch may be listed ahead. Where two bodies of several geoms meet,
    a list gives their contacts in another order, and so other bits."""


TASKS = {
    "half_cheetah_v5:HalfCheetahEnv": Locomotion(normal_velocity_noise=True),
    "swimmer_v5:SwimmerEnv": Locomotion(2),
    "hopper_v5:HopperEnv": Locomotion(velocity_range=(-10, 10)),
    "walker2d_v5:Walker2dEnv": Locomotion(velocity_range=(-10, 10)),
    "ant_v5:AntEnv": Locomotion(2, True, may_observe=(("cfrc_ext", 1),), progress_of="main body"),
    "humanoid_v5:HumanoidEnv": Locomotion(
        2,
        may_observe=(("cinert", 1), ("cvel", 1), ("qfrc_actuator", 6), ("cfrc_ext", 1)),
        progress_of="centre of mass",
        list_pairs=False,
    ),
}
"""By entry point, less the package."""


class Rules:
    """One task with one set of arguments, which its env keeps as attributes."""

    def __init__(self, task: Locomotion, env: Any) -> None:
        def argument(name: str, default: Any = None) -> Any:
            return vars(env).get(f"_{name}", default)

        self.task = task
        self.speed_reward = argument("forward_reward_weight")
        self.control_cost = argument("ctrl_cost_weight")
        self.reset_noise = argument("reset_noise_scale")
        self.hidden = (
            task.horizontal if argument("exclude_current_positions_from_observation") else 0
        )
        self.observed = [x for x in task.may_observe if argument(f"include_{x[0]}_in_observation")]
        self.main_body = env.model.body(argument("main_body", 0)).id
        self.healthy_reward = argument("healthy_reward")
        """None for a task that cannot fall."""
        self.terminates = bool(argument("terminate_when_unhealthy"))
        self.contact_cost = argument("contact_cost_weight")
        self.force_range: Range = tuple(argument("contact_force_range", ANY))
        self.contact_cost_range: Range = tuple(argument("contact_cost_range", ANY))
        self._height, self._angle, self._state = (
            argument(f"healthy_{name}_range") for name in ("z", "angle", "state")
        )

    def is_healthy(self, states: Array) -> Array:
        """From qpos and qvel side by side."""
        heights = states[:, self.task.horizontal]
        if self.task.progress_of == "main body":
            low, high = self._height
            return (low <= heights) & (heights <= high) & np.isfinite(states).all(1)  # type: ignore[no-any-return]
        healthy = _within(heights, self._height)
        if self._angle is not None:
            healthy &= _within(states[:, 2], self._angle)
        if self._state is not None:
            healthy &= _within(states[:, 2:], self._state).all(1)
        return healthy


def _within(values: Array, bounds: Range) -> Array:
    return (bounds[0] < values) & (values < bounds[1])
