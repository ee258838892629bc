"""Gymnasium's v5 locomotion tasks: MuJoCo's own step, and array operations for the rest."""

import contextlib
import functools
from itertools import repeat
from typing import Any, Self

import mujoco
import numpy as np

from flame_rl.envs.comparison import first_difference
from flame_rl.envs.engine import Engine, StepResult
from flame_rl.envs.engines.lean_model import LEANEST, fingerprint, lean_model
from flame_rl.envs.engines.locomotion import ANY, TASKS, Range, Rules
from flame_rl.envs.spec import EnvSpec
from flame_rl.spaces import Array

_verdicts: dict[object, tuple[int, str]] = {}


class MujocoEngine(Engine):
    """One model, and an MjData for each slot, since the solver's warm start is state.

    Args:
        whole_info: Give every key of `info`, and not only those that the spec names.
        leanness: As for `lean_model`. The default is the most that matches the real env.
    """

    kind = "the MuJoCo engine"
    gives_infos = True

    def __init__(
        self, spec: EnvSpec, size: int, seed: int, whole_info: bool = False, leanness: int = -1
    ) -> None:
        outer = spec.make()
        template = outer.unwrapped
        both = template.observation_space, template.action_space
        super().__init__(spec, size, *both)
        self.limit = outer.spec.max_episode_steps or 0  # An argument may have changed it.
        self._rules = rules = Rules(TASKS[spec.entry_point.rpartition(".")[2]], template)
        leanness = self._verdict(spec)[0] if leanness < 0 else leanness
        self._model = model = lean_model(template, min(leanness, 1 + rules.task.list_pairs))
        self._substeps, self._seconds = template.frame_skip, template.dt
        self._rest, self._at_rest = template.init_qpos, template.init_qvel
        self._data = [mujoco.MjData(model) for _ in range(size)]
        self._controls = [data.ctrl for data in self._data]
        self._views = [self._views_of(data) for data in self._data]
        self._state_size = model.nq + model.nv
        self._tracked = self._views[0][-1].size
        self._force_size = 6 * (model.nbody - 1) * (rules.contact_cost is not None)
        self._observed = slice(rules.hidden, rules.hidden + template.observation_space.shape[0])
        self._progress = np.zeros((size, rules.task.horizontal))
        self._info_keys = None if whole_info else {*spec.info_keys} - {"action_mask"}

    @classmethod
    def reproduces(cls, spec: EnvSpec) -> bool:
        is_known = spec.registration and spec.entry_point.rpartition(".")[2] in TASKS
        is_drawn = spec.kwargs.get("render_mode") == "human"
        return bool(is_known) and not is_drawn

    @classmethod
    def difference(cls, spec: EnvSpec) -> str:
        return cls._verdict(spec)[1]

    @classmethod
    def mirror(cls, spec: EnvSpec, slots: int) -> Self | None:
        """Only for the stock tasks that move in a plane, whose rewards have the same last bits."""
        is_planar = TASKS[spec.entry_point.rpartition(".")[2]].horizontal == 1 and spec.is_plain
        return cls(spec, slots, 0, whole_info=True) if is_planar else None

    @classmethod
    def _verdict(cls, spec: EnvSpec) -> tuple[int, str]:
        """The leanest model that matches the env, or how even a copy differs."""
        with contextlib.closing(spec.make()) as env:
            given = repr((spec.registration, spec.kwargs, spec.info_keys))
            key = given, type(env.unwrapped).step, fingerprint(env.unwrapped.model)
        steps = 50 if spec.is_plain else 300
        for leanness in () if key in _verdicts else range(LEANEST, -1, -1):
            build = functools.partial(cls, spec, 1, 0, leanness=leanness)
            _verdicts[key] = leanness, first_difference(spec, build, steps)
            if not _verdicts[key][1]:
                break
        return _verdicts[key]

    def _views_of(self, data: Any) -> list[Array]:
        """The state, the rest of the observation, any contact forces, and last the horizontal
        positions that show progress."""
        rules, forces = self._rules, ("cfrc_ext", 1)
        fields = dict.fromkeys(rules.observed + [forces] * (rules.contact_cost is not None))
        observed = [getattr(data, field)[first:].reshape(-1) for field, first in fields]
        tracked = {
            "root": data.qpos[: rules.task.horizontal],
            "main body": data.xpos[rules.main_body, :2],
            "centre of mass": data.xipos.reshape(-1),
        }
        return [data.qpos, data.qvel, *observed, tracked[rules.task.progress_of]]

    def _reset(self, slots: Array, seeds: Array) -> tuple[Array, dict[str, Array]]:
        model, noise = self._model, self._rules.reset_noise
        for slot, seed in zip(slots, seeds, strict=True):
            data, rng = self._data[slot], np.random.default_rng(seed)
            mujoco.mj_resetData(model, data)
            data.qpos[:] = self._rest + rng.uniform(-noise, noise, model.nq)
            if self._rules.task.normal_velocity_noise:
                data.qvel[:] = self._at_rest + noise * rng.standard_normal(model.nv)
            else:
                data.qvel[:] = self._at_rest + rng.uniform(-noise, noise, model.nv)
            mujoco.mj_forward(model, data)
        readings, self._progress[slots] = self._read(slots.tolist())
        return self._observe(readings), self._infos(slots, readings, {})

    def _step(self, slots: Array, actions: Array) -> StepResult:
        rules, model, substeps, chosen = self._rules, self._model, self._substeps, slots.tolist()
        for slot, control in zip(chosen, actions.astype(np.float64), strict=True):
            self._controls[slot][...] = control
        # In a loop of their own, since Python's code and MuJoCo's push each other out of the cache.
        bodies = [self._data[slot] for slot in chosen]
        for _ in map(mujoco.mj_step, repeat(model), bodies, repeat(substeps)):
            pass
        for body in bodies if self._force_size else ():
            mujoco.mj_rnePostConstraint(model, body)
        readings, progress = self._read(chosen)
        speeds = (progress - self._progress[slots]) / self._seconds
        self._progress[slots] = progress
        rewards = rules.speed_reward * speeds[:, 0]
        costs = rules.control_cost * np.square(actions).sum(axis=1)
        parts = dict(zip(("x_velocity", "y_velocity"), speeds.T, strict=False))
        parts |= {"reward_forward": rewards, "reward_ctrl": -costs}
        fallen = np.zeros(len(slots), bool)
        if rules.healthy_reward is not None:
            healthy = rules.is_healthy(readings[:, : self._state_size])
            parts["reward_survive"] = rules.healthy_reward * healthy
            rewards = rewards + parts["reward_survive"]
            fallen = ~healthy if rules.terminates else fallen
        observations = self._observe(readings)
        if self._force_size:
            contact = rules.contact_cost * np.square(readings[:, -self._force_size :]).sum(axis=1)
            _clip(contact, rules.contact_cost_range)
            costs, parts["reward_contact"] = costs + contact, -contact
        infos = self._infos(slots, readings, parts)
        return StepResult(observations, infos, rewards - costs, fallen, self.out_of_time(slots))

    def _infos(self, slots: Array, readings: Array, parts: dict[str, Array]) -> dict[str, Array]:
        """For the planar tasks, in the order of Gymnasium's keys."""
        if (wanted := self._info_keys) is not None and not wanted:
            return {}
        found, task = {"x_position": readings[:, 0]}, self._rules.task
        if task.horizontal > 1:
            found["y_position"] = readings[:, 1]
            found["distance_from_origin"] = np.linalg.norm(readings[:, :2], axis=1)
        elif self._rules.healthy_reward is not None:
            found["z_distance_from_origin"] = readings[:, 1] - self._rest[1]
        for name in ("length", "velocity") if task.progress_of == "centre of mass" else ():
            found[f"tendon_{name}"] = np.array(
                [getattr(self._data[i], f"ten_{name}") for i in slots]
            )
        found |= parts
        return found if wanted is None else {k: x.copy() for k, x in found.items() if k in wanted}

    def _read(self, slots: list[int]) -> tuple[Array, Array]:
        """A copy of each slot's state and other fields, and where it is horizontally."""
        views = [view for slot in slots for view in self._views[slot]]
        table = np.concatenate(views).reshape(len(slots), -1)
        readings, tracked = table[:, : -self._tracked], table[:, -self._tracked :]
        if self._rules.task.progress_of != "centre of mass":
            return readings, tracked
        masses = self._model.body_mass
        centres = [(tracked[:, axis::3] * masses).sum(axis=1) / masses.sum() for axis in (0, 1)]
        return readings, np.stack(centres, axis=1)

    def _observe(self, readings: Array) -> Array:
        """Clips the readings in place."""
        _clip(readings[:, self._model.nq : self._state_size], self._rules.task.velocity_range)
        _clip(readings[:, -self._force_size :], self._rules.force_range)
        return readings[:, self._observed].copy()


def _clip(values: Array, bounds: Range) -> None:
    if bounds != ANY:
        np.minimum(np.maximum(values, bounds[0]), bounds[1], out=values)
