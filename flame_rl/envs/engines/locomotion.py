"""Gymnasium's v5 locomotion tasks, as MujocoTasks with the rules of a live env's arguments."""

import math
from typing import Any

from flame_rl.envs.physics.task import MujocoTask
from flame_rl.spaces import Array

Range = tuple[float, float]
ANY: Range = -math.inf, math.inf


class Locomotion(MujocoTask):
    """Reward is forward speed and a bonus while healthy, less the costs of control and contact.

    Attributes:
        horizontal: How many leading values of qpos are horizontal. The height follows them.
        velocity_range: Observed velocities are clipped to this.
        may_observe: Fields of MjData, each from a row on.
        may_list_pairs: Whether the geoms that can touch may be listed ahead. Where two bodies of
            several geoms meet, a list gives their contacts in another order, and so other bits.
    """

    lagging = True
    horizontal = 1
    has_normal_velocity_noise = False
    velocity_range = ANY
    may_observe: tuple[tuple[str, int], ...] = ()
    may_list_pairs = True

    def __init__(self, env: Any, model: Any) -> None:
        def argument(name: str, default: Any = None) -> Any:
            return vars(env).get(f"_{name}", default)

        super().__init__()
        self.model, self.substeps, self.seconds = model, env.frame_skip, env.dt
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.rest = env.init_qpos, env.init_qvel
        self.speed_reward = argument("forward_reward_weight")
        self.control_cost = argument("ctrl_cost_weight")
        self.reset_noise = argument("reset_noise_scale")
        hides_position = argument("exclude_current_positions_from_observation")
        self.hidden = self.horizontal if hides_position else 0
        self.observed = [x for x in self.may_observe if argument(f"include_{x[0]}_in_observation")]
        self.main_body = env.model.body(argument("main_body", 0)).id
        self.healthy_reward = argument("healthy_reward")
        """None for a task that cannot fall."""
        self.terminates = bool(argument("terminate_when_unhealthy"))
        self.contact_cost = argument("contact_cost_weight")
        self.force_range: Range = tuple(argument("contact_force_range", ANY))
        self.contact_cost_range: Range = tuple(argument("contact_cost_range", ANY))
        self.healthy = {name: argument(f"healthy_{name}_range") for name in ("z", "angle", "state")}

    def setup(self) -> None:
        self.progress = self.zeros(self.horizontal)
        self.step_values: dict[str, Array] = {}
        """Of the latest step, and made anew in each."""
        self.position()  # A lagging task reads in setup all that it will.
        self.observe()
        if self.contact_cost is not None:
            self.forces()

    def reset(self, mask: Array) -> None:
        noise, (qpos, qvel) = self.reset_noise, self.rest
        self.data.qpos[mask] = qpos + self.uniform(-noise, noise, len(qpos))[mask]
        if self.has_normal_velocity_noise:
            self.data.qvel[mask] = qvel + noise * self.normal(len(qvel))[mask]
        else:
            self.data.qvel[mask] = qvel + self.uniform(-noise, noise, len(qvel))[mask]
        self.progress[mask] = self.position()[mask]

    def control(self, actions: Array) -> None:
        self.data.ctrl[:] = actions
        self.step_values = {"reward_ctrl": -self.control_cost * self.xp.square(actions).sum(axis=1)}

    def observe(self) -> Array:
        data = self.data
        parts = [data.qpos[:, self.hidden :], self.clipped(data.qvel, self.velocity_range)]
        for field, first in self.observed:
            values = self.forces() if field == "cfrc_ext" else getattr(data, field)[:, first:]
            parts.append(values.reshape(self.num_envs, -1))
        return self.xp.concatenate(parts, axis=1)  # type: ignore[no-any-return]

    def reward(self) -> Array:
        found, position = self.step_values, self.position()
        found["speeds"] = (position - self.progress) / self.seconds
        self.progress[:] = position
        rewards = found["reward_forward"] = self.speed_reward * found["speeds"][:, 0]
        if self.healthy_reward is not None:
            found["is_healthy"] = self.is_healthy()
            found["reward_survive"] = self.healthy_reward * found["is_healthy"]
            rewards = rewards + found["reward_survive"]
        if self.contact_cost is None:
            return rewards + found["reward_ctrl"]  # type: ignore[no-any-return]
        cost = self.contact_cost * self.xp.square(self.forces()).sum(axis=1)
        found["reward_contact"] = -self.clipped(cost, self.contact_cost_range)
        return rewards + (found["reward_ctrl"] + found["reward_contact"])  # type: ignore[no-any-return]

    def terminated(self) -> Array:
        return ~self.step_values["is_healthy"] if self.terminates else super().terminated()

    def position(self) -> Array:
        """[num_envs, horizontal]: that which shows progress."""
        return self.data.qpos[:, : self.horizontal]  # type: ignore[no-any-return]

    def forces(self) -> Array:
        """Gymnasium computes them only after a step."""
        forces = self.data.cfrc_ext[:, 1:].reshape(self.num_envs, -1)
        return self.clipped(
            self.xp.where(self.data.time[:, None] > 0, forces, 0.0), self.force_range
        )

    def clipped(self, values: Array, bounds: Range) -> Array:
        if bounds == ANY:
            return values
        return self.xp.minimum(self.xp.maximum(values, bounds[0]), bounds[1])  # type: ignore[no-any-return]

    def is_healthy(self) -> Array:
        qpos, ranges = self.data.qpos, self.healthy
        healthy = _within(qpos[:, self.horizontal], ranges["z"])
        if ranges["angle"] is not None:
            healthy &= _within(qpos[:, 2], ranges["angle"])
        if ranges["state"] is not None:
            healthy &= _within(self.xp.hstack([qpos[:, 2:], self.data.qvel]), ranges["state"]).all(
                1
            )
        return healthy

    def infos(self, has_stepped: bool) -> dict[str, Array]:
        """For the planar tasks, in the order of Gymnasium's keys."""
        qpos, values = self.data.qpos, self.step_values
        found = {"x_position": qpos[:, 0]}
        if self.horizontal > 1:
            found["y_position"] = qpos[:, 1]
            found["distance_from_origin"] = self.xp.linalg.norm(qpos[:, :2], axis=1)
        elif self.healthy_reward is not None:
            found["z_distance_from_origin"] = qpos[:, 1] - self.rest[0][1]
        if has_stepped:
            found |= zip(("x_velocity", "y_velocity"), values["speeds"].T, strict=False)
            terms = (f"reward_{name}" for name in ("forward", "ctrl", "survive", "contact"))
            found |= {name: values[name] for name in terms if name in values}
        return found


class HalfCheetah(Locomotion):
    has_normal_velocity_noise = True


class Swimmer(Locomotion):
    horizontal = 2


class Walker(Locomotion):
    """Hopper and Walker2d."""

    velocity_range = -10, 10


class Ant(Locomotion):
    horizontal, has_normal_velocity_noise = 2, True
    may_observe = (("cfrc_ext", 1),)

    def position(self) -> Array:
        return self.data.xpos[:, self.main_body, :2]  # type: ignore[no-any-return]

    def is_healthy(self) -> Array:
        heights, (low, high) = self.data.qpos[:, 2], self.healthy["z"]
        return (low <= heights) & (heights <= high)  # type: ignore[no-any-return]


class Humanoid(Locomotion):
    horizontal, may_list_pairs = 2, False
    may_observe = ("cinert", 1), ("cvel", 1), ("qfrc_actuator", 6), ("cfrc_ext", 1)

    def setup(self) -> None:
        super().setup()
        self.infos(has_stepped=False)

    def position(self) -> Array:
        """The centre of mass."""
        masses, centres = self.model.body_mass, self.data.xipos
        both = [(centres[:, :, i] * masses).sum(axis=1) / masses.sum() for i in (0, 1)]
        return self.xp.stack(both, axis=1)  # type: ignore[no-any-return]

    def infos(self, has_stepped: bool) -> dict[str, Array]:
        tendons = {"tendon_length": self.data.ten_length, "tendon_velocity": self.data.ten_velocity}
        return super().infos(has_stepped) | tendons


TASKS: dict[str, type[Locomotion]] = {
    "half_cheetah_v5:HalfCheetahEnv": HalfCheetah,
    "swimmer_v5:SwimmerEnv": Swimmer,
    "hopper_v5:HopperEnv": Walker,
    "walker2d_v5:Walker2dEnv": Walker,
    "ant_v5:AntEnv": Ant,
    "humanoid_v5:HumanoidEnv": Humanoid,
}
"""By entry point, less the package."""


def _within(values: Array, bounds: Range) -> Array:
    return (bounds[0] < values) & (values < bounds[1])
