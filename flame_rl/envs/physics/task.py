"""The public `MujocoTask`: a BatchedEnv whose step is control, physics, reward and termination."""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from flame_rl.envs.batched import BatchedEnv
from flame_rl.envs.physics.models import CONTACT_SENSOR, ModelSource, fingerprint
from flame_rl.errors import ContractError, InputError
from flame_rl.spaces import Array

if TYPE_CHECKING:
    from flame_rl.envs.physics.camera import FollowingCamera
    from flame_rl.envs.physics.data import BatchedData
    from flame_rl.envs.physics.simulation import Simulation


class MujocoTask(BatchedEnv):
    """Many copies of a MuJoCo model, and a task for it, written over arrays with a row for each.

    Subclass it, name an `xml`, and write `observe` and `reward`. Usually also write `setup`,
    `reset`, `control` and `terminated`. For `symmetry=True`, add `mirror(observations, actions)`.

    Attributes:
        xml: An MJCF file beside the class's own, any other path, or MJCF text.
        substeps: Physics steps in each step of the task.
        keyframe: The name of the one that a reset starts from, or None for the model's defaults.
        contacts: The geoms and bodies that `contact_force` may be asked for.
        camera: The name of the model's camera for videos, or None for one that follows the robot.
        lagging: Leave derived fields as `mj_step` does, a substep old, which costs nothing.
    """

    xml: str | os.PathLike[str] = ""
    substeps = 1
    keyframe: str | None = None
    contacts: Sequence[str] = ()
    camera: str | None = None
    lagging = False
    _class_folder: str | None = None
    _model_source: ModelSource | None = None
    _mj_model: Any = None
    _mj_simulation: "Simulation | None" = None
    _mj_camera: "FollowingCamera | None" = None

    def __init_subclass__(cls) -> None:
        """Here, since a script's class arrives on an executor without its file."""
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if "xml" in vars(cls) and "_class_folder" not in vars(cls):
            cls._class_folder = str(Path(file).absolute().parent if file else Path.cwd())

    @property
    def model(self) -> Any:
        """The MjModel of all envs. `setup` may change or replace it, before it uses `data`."""
        if self._mj_model is None:
            self._mj_model = copy.copy(self._source().model())
        return self._mj_model

    @model.setter
    def model(self, model: Any) -> None:
        if self._mj_simulation:
            raise self._changed_too_late()
        self._mj_model = model

    @property
    def data(self) -> "BatchedData":
        """MjData's fields, each with a row for each env, and its views such as `site(name)`."""
        return self._simulation().data

    @property
    def dt(self) -> float:
        """The seconds that a step lasts."""
        return float(self.model.opt.timestep * self.substeps)

    def expand(self, field: str) -> Array:
        """A field of the model, such as "geom_friction", as [num_envs, ...]. Call it in `setup`.

        Write to it in place, at any time. The constants that depend on it follow.
        """
        values = self._simulation().expand(field)
        vars(self)[f"expand({field!r})"] = values  # As an attribute, it is part of the state.
        return values

    def contact_force(self, name: str) -> Array:
        """[num_envs, 3]: the net force of contacts on a geom or a body, in the world's frame."""
        if name not in self.contacts:
            raise InputError(
                f"{type(self).__name__}.contacts does not name {name!r}. Add it to that list."
            )
        return self.data.sensor(CONTACT_SENSOR.format(name)).data  # type: ignore[no-any-return]

    def push(self, mask: Array, velocity: Array, body: str | None = None) -> None:
        """Adds a velocity [num_envs, 3] to a free body, in the envs where `mask` is true.

        The body is the model's first free one, unless it is named.
        """
        first = self._simulation().free_dof(body)
        self.data.qvel[:, first : first + 3] += self.xp.where(mask[:, None], velocity, 0.0)

    def reset(self, mask: Array) -> None:
        """Sets up new episodes where `mask` is true. Their physics has just been reset."""

    def control(self, actions: Array) -> None:
        """Writes `data.ctrl`. By default, -1 to 1 spans each `ctrlrange` that there is."""
        middle, radius = self._control_scale
        self.data.ctrl[:] = middle + radius * actions

    def reward(self) -> Array | Mapping[str, Array]:
        """[num_envs], or a dict of such terms, for the step that has just been taken."""
        raise NotImplementedError

    def terminated(self) -> Array:
        """[num_envs]: which episodes that step has ended. By default, none."""
        return self.zeros(dtype=bool)

    def step(self, actions: Array) -> tuple[Array | Mapping[str, Array], Array]:
        simulation = self._simulation()
        simulation.before_control()
        self.control(actions)
        self._failed_rows = simulation.step(self.substeps, self._rows_in_use)
        return self.reward(), self.terminated()

    def render(self) -> Array:
        """A picture of the first env."""
        from flame_rl.envs.physics.camera import FollowingCamera

        self._mj_camera = self._mj_camera or FollowingCamera(self._simulation(), self.camera)
        return self._mj_camera.render()

    def _run_setup(self) -> None:
        name = type(self).__name__
        if type(self).reward is MujocoTask.reward and type(self).step is MujocoTask.step:
            raise InputError(f"{name} has no method reward. A MujocoTask needs one.")
        self.setup()
        if not isinstance(self.substeps, int | np.integer) or self.substeps < 1:
            raise InputError(f"{name}.substeps is {self.substeps!r}. Give a whole number from 1.")
        simulation = self._simulation()
        if fingerprint(self.model) != self._model_fingerprint:
            raise self._changed_too_late()
        simulation.finish_setup(self.keyframe)
        self._set_up_actions()
        self.metadata = {"render_fps": round(1 / self.dt)}

    def _set_up_actions(self) -> None:
        model, self._control_scale = self.model, (0.0, 1.0)
        if getattr(self, "action_space", None) is not None:
            return
        if not model.nu:
            raise InputError(
                f"The model of {type(self).__name__} has no actuators. Add some, or give the class "
                "an action_space and a method control."
            )
        self.action_space = spaces.Box(-1, 1, (model.nu,), np.float32)
        is_limited = model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(is_limited, model.actuator_ctrlrange, (-1, 1)).T
        self._control_scale = (low + high) / 2, (high - low) / 2

    def _run_reset(self, mask: Array) -> None:
        self._simulation().reset(mask)
        self.reset(mask)

    def _run_observe(self) -> Any:
        self._simulation().before_reading()
        return self.observe()

    def _run_close(self) -> None:
        if self._mj_camera:
            self._mj_camera.close()

    def _source(self) -> ModelSource:
        """The one that came from the driver, unless the task has since named another model."""
        if not self.xml:
            raise InputError(f"{type(self).__name__} has no xml. Give it an MJCF file's name.")
        wanted = ModelSource(self.xml, self._class_folder, self.contacts)
        return self._model_source if self._model_source == wanted else wanted

    def _simulation(self) -> "Simulation":
        if not self._mj_simulation:
            from flame_rl.envs.physics.simulation import Simulation

            if not hasattr(self, "num_envs"):
                raise ContractError("A task has no data or num_envs until setup. Use them there.")
            self._mj_simulation = Simulation(self.model, self.num_envs, self.lagging)
            self._model_fingerprint = fingerprint(self.model)
            self._mj_state = self._mj_simulation.state
        return self._mj_simulation

    def _changed_too_late(self) -> ContractError:
        return ContractError(
            f"{type(self).__name__} changed self.model after it had used self.data or self.expand, "
            "which no env would see. Change it first in setup, or write to self.expand(FIELD)."
        )
