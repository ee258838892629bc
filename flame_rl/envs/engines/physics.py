"""Steps MuJoCo directly, and works out a whole group's observations and rewards at once."""

import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any, Self

import mujoco
import numpy as np

from flame_rl.envs.engine import Engine, Outcome
from flame_rl.envs.engines.lean_model import lean_model
from flame_rl.envs.engines.locomotion import Locomotion
from flame_rl.envs.trees import Array


class MujocoEngine(Engine):
    """One model, and an MjData for each slot, since the solver's warm start is state."""

    kind = "the MuJoCo engine"

    def __init__(self, name: str, size: int, template: Any, limit: int, task: Locomotion) -> None:
        super().__init__(name, size, template.observation_space, template.action_space, limit)
        self._task = task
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
        self._gives_infos = False

    def as_twin(self) -> Self:
        """Makes it give the whole `info` of a task that moves in a plane."""
        self._gives_infos = True
        return self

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

    def _step(self, slots: Array, actions: Array) -> Outcome:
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
        return Outcome(observations, infos, rewards - costs, fallen, self.out_of_time(slots))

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
