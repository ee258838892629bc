"""Gymnasium's v5 locomotion tasks: MuJoCo's own step, and array operations for the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, Self

import mujoco
import numpy as np

from flame_rl.envs.engine import Engine, StepResult
from flame_rl.envs.engines.lean_model import lean_model
from flame_rl.envs.spec import EnvSpec
from flame_rl.spaces import Array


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


class MujocoEngine(Engine):
    """One model, and an MjData for each slot, since the solver's warm start is state."""

    kind = "the MuJoCo engine"

    def __init__(self, spec: EnvSpec, size: int, env: Any = None) -> None:
        template = (env or spec.make()).unwrapped
        super().__init__(spec, size, template.observation_space, template.action_space)
        self._task = task = TASKS[spec.entry_point.rpartition(".")[2]]
        self._model = model = lean_model(template, task.list_pairs)
        self._substeps, self._seconds = template.frame_skip, template.dt
        self._rest = template.init_qpos
        self._data = [mujoco.MjData(model) for _ in range(size)]
        self._controls = [data.ctrl for data in self._data]
        self._views = [self._views_of(data) for data in self._data]
        self._state_size = model.nq + model.nv
        self._tracked = self._views[0][-1].size
        self._force_size = 6 * (model.nbody - 1)
        self._progress = np.zeros(size)
        self._gives_infos = env is not None

    @classmethod
    def reproduces(cls, spec: EnvSpec) -> bool:
        return spec.entry_point.rpartition(".")[2] in TASKS and super().reproduces(spec)

    @classmethod
    def mirror(cls, spec: EnvSpec, env: Any, slots: int, episodes: int) -> Self | None:
        """Only for the tasks that move in a plane, whose whole `info` it gives."""
        is_planar = TASKS[spec.entry_point.rpartition(".")[2]].hidden_positions == 1
        # NumPy 1 promotes scalars and arrays differently, which changes the rewards' last bits.
        return cls(spec, slots, env) if is_planar and not np.__version__.startswith("1.") else None

    def _views_of(self, data: Any) -> list[Array]:
        """The state, the rest of the observation, and last the x positions that show progress."""
        task = self._task
        observed = [getattr(data, field)[first:].reshape(-1) for field, first in task.also_observed]
        tracked = {
            "root": data.qpos[:1],
            "torso": data.xpos[1, :1],
            "centre of mass": data.xipos[:, 0],
        }
        return [data.qpos, data.qvel, *observed, tracked[task.progress_of]]

    def _reset(self, slots: Array, seeds: Sequence[int]) -> tuple[Array, dict[str, Array]]:
        model, noise = self._model, self._task.reset_noise
        for slot, seed in zip(slots, seeds, strict=True):
            data, rng = self._data[slot], np.random.default_rng(seed)
            mujoco.mj_resetData(model, data)
            data.qpos[:] = self._rest + rng.uniform(-noise, noise, model.nq)
            if self._task.normal_velocity_noise:
                data.qvel[:] = noise * rng.standard_normal(model.nv)
            else:
                data.qvel[:] = rng.uniform(-noise, noise, model.nv)
            mujoco.mj_forward(model, data)
        readings, self._progress[slots] = self._read(slots.tolist())
        return self._observe(readings), self._infos(readings)

    def _step(self, slots: Array, actions: Array) -> StepResult:
        task, model, substeps, chosen = self._task, self._model, self._substeps, slots.tolist()
        for slot, control in zip(chosen, actions.astype(np.float64), strict=True):
            self._controls[slot][...] = control
        # In a loop of their own, since Python's code and MuJoCo's push each other out of the cache.
        bodies = [self._data[slot] for slot in chosen]
        for _ in map(mujoco.mj_step, repeat(model), bodies, repeat(substeps)):
            pass
        for body in bodies if task.contact_cost else ():
            mujoco.mj_rnePostConstraint(model, body)
        readings, progress = self._read(chosen)
        speeds = (progress - self._progress[slots]) / self._seconds
        rewards = task.speed_reward * speeds
        parts, bonus = {"x_velocity": speeds, "reward_forward": rewards}, {}
        self._progress[slots] = progress
        fallen = np.zeros(len(slots), bool)
        if task.is_upright:
            upright = task.is_upright(readings[:, : self._state_size])
            bonus["reward_survive"] = task.upright_reward * upright
            rewards = rewards + bonus["reward_survive"]
            fallen = ~upright
        observations = self._observe(readings)
        costs = task.control_cost * np.square(actions).sum(axis=1)
        if task.contact_cost:
            forces = np.square(observations[:, -self._force_size :]).sum(axis=1)
            costs = costs + np.minimum(task.contact_cost * forces, task.contact_cost_limit)
        infos = self._infos(readings, **parts, reward_ctrl=-costs, **bonus)
        return StepResult(observations, infos, rewards - costs, fallen, self.out_of_time(slots))

    def _infos(self, readings: Array, **more: Array) -> dict[str, Array]:
        """In the order of Gymnasium's keys."""
        if not self._gives_infos:
            return {}
        if self._task.is_upright:
            more = {"z_distance_from_origin": readings[:, 1] - self._rest[1], **more}
        return {"x_position": readings[:, 0], **more}

    def _read(self, slots: list[int]) -> tuple[Array, Array]:
        """A copy of each slot's state and observed fields, and how far along x it has come."""
        views = [view for slot in slots for view in self._views[slot]]
        table = np.concatenate(views).reshape(len(slots), -1)
        if self._tracked == 1:
            return table[:, :-1], table[:, -1]
        masses = self._model.body_mass
        centres = (table[:, -self._tracked :] * masses).sum(axis=1) / masses.sum()
        return table[:, : -self._tracked], centres

    def _observe(self, readings: Array) -> Array:
        task = self._task
        for columns, limit in (
            (slice(self._model.nq, self._state_size), task.velocity_limit),
            (slice(-self._force_size, None), task.contact_force_limit),
        ):
            if limit < math.inf:
                part = readings[:, columns]
                np.minimum(np.maximum(part, -limit), limit, out=part)
        return readings[:, task.hidden_positions :].copy()
