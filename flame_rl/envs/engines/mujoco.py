"""The engine that stands in for Gymnasium's v5 locomotion envs, with their MujocoTasks."""

import contextlib
import functools
import importlib.util
from typing import Self

import numpy as np

from flame_rl.envs.batched import BatchedEnv
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.comparison import first_difference
from flame_rl.envs.engine import StepResult
from flame_rl.envs.engines.lean_model import LEANEST, lean_model
from flame_rl.envs.engines.locomotion import TASKS, Locomotion
from flame_rl.envs.physics.models import fingerprint
from flame_rl.envs.spec import EnvSpec
from flame_rl.spaces import Array, Tree

_verdicts: dict[object, tuple[int, str]] = {}


class MujocoEngine(BatchedEngine):
    """Each episode follows from its seed, as in Gymnasium, and `info` has Gymnasium's keys.

    Args:
        whole_info: Give every key of `info`, and not only those that the spec names.
        leanness: As for `lean_model`. The default is the most that matches the real env.
    """

    kind = "the MuJoCo engine"
    gives_infos, size_matters, shares_generator = True, False, False

    def __init__(
        self, spec: EnvSpec, size: int, seed: int, whole_info: bool = False, leanness: int = -1
    ) -> None:
        self._leanness = self._verdict(spec)[0] if leanness < 0 else leanness
        self._info_keys = None if whole_info else {*spec.info_keys} - {"action_mask"}
        super().__init__(spec, size, seed)

    @classmethod
    def reproduces(cls, spec: EnvSpec) -> bool:
        is_known = spec.registration and spec.entry_point.rpartition(".")[2] in TASKS
        is_drawn = spec.kwargs.get("render_mode") == "human"
        return bool(is_known) and not is_drawn

    @classmethod
    def difference(cls, spec: EnvSpec) -> str:
        if not importlib.util.find_spec("mujoco.batch"):
            return "that needs MuJoCo 4.2"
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

    @classmethod
    def batched_env(cls, spec: EnvSpec, leanness: int = 0) -> Locomotion:
        real, kind = spec.make(), TASKS[spec.entry_point.rpartition(".")[2]]
        model = lean_model(real.unwrapped, min(leanness, 1 + kind.may_list_pairs))
        task = kind(real.unwrapped, model)
        task.max_episode_steps = real.spec.max_episode_steps  # An argument may have set it.
        return task

    def _build(self, spec: EnvSpec) -> BatchedEnv:
        self._task = self.batched_env(spec, self._leanness)
        return self._task

    def _reset(self, slots: Array, seeds: Array) -> tuple[Tree, dict[str, Array]]:
        return super()._reset(slots, seeds)[0], self._infos(slots, has_stepped=False)

    def _step(self, slots: Array, actions: Tree) -> StepResult:
        outcome = super()._step(slots, actions)
        if self._info_keys is None or self._info_keys:
            return outcome._replace(infos=self._infos(slots, has_stepped=True))
        return outcome

    def _infos(self, slots: Array, has_stepped: bool) -> dict[str, Array]:
        wanted = self._info_keys
        found = self._task.infos(has_stepped) if wanted is None or wanted else {}
        return {k: np.asarray(x)[slots] for k, x in found.items() if wanted is None or k in wanted}
