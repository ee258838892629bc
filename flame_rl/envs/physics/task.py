"""The public `MujocoTask`: a BatchedEnv whose step is control, physics, reward and termination."""

import copy
import operator
import os
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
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

_SECONDS_BETWEEN_CHECKS = 1.0
"""Of the model, since one with meshes takes milliseconds to compare."""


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
    _mj_watch: "_Watch"
    _open_simulation: Callable[[Any, int, bool], Any] | None = None
    """Builds another than `Simulation`."""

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
        if (attribute := f"expand({field!r})") not in vars(self):
            first = np.tile(operator.attrgetter(field)(self.model), (self.num_envs, 1, 1, 1))
            self._state_checksum = zlib.crc32(first.tobytes(), self._state_checksum)
            vars(self)[attribute] = values  # As an attribute, it is part of the state.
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
        if (shape := tuple(self.xp.asarray(velocity).shape))[-1:] != (3,):
            raise ContractError(
                f"push takes a velocity [num_envs, 3], and not one of shape {shape}."
            )
        from flame_rl.envs.physics.data import free_dof

        first = free_dof(self.model, body)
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
        if self.camera is not None:
            self.data.camera(self.camera)
        self._state_checksum += simulation.state_size
        arrays = {k: x for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        self._mj_watch = _Watch({k: x for k, x in arrays.items() if simulation.is_expanded(x)})
        self._set_up_actions()
        self.metadata = {"render_fps": round(1 / self.dt)}

    def _set_up_actions(self) -> None:
        model, name = self.model, type(self).__name__
        if getattr(self, "action_space", None) is None:
            if not model.nu:
                raise InputError(
                    f"The model of {name} has no actuators. Add some, or give the class an "
                    "action_space and a method control."
                )
            self.action_space = spaces.Box(-1, 1, (model.nu,), np.float32)
        space = self.action_space
        if isinstance(space, spaces.Box) and space.shape == (model.nu,):
            if (space.low != -1).any() or (space.high != 1).any():
                self._control_scale = 0.0, 1.0  # The actions are the controls.
                return
        elif type(self).control is MujocoTask.control and type(self).step is MujocoTask.step:
            raise InputError(
                f"{name}'s action_space is {space}, and its model has {model.nu} actuators. Write "
                "a method control, or leave action_space out."
            )
        is_limited = model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(is_limited, model.actuator_ctrlrange, (-1, 1)).T
        self._control_scale = (low + high) / 2, (high - low) / 2

    def _run_reset(self, mask: Array) -> None:
        self._simulation().reset(mask)
        self.reset(mask)

    def _run_observe(self) -> Any:
        self._simulation().before_reading()
        return self.observe()

    def _run_checks(self) -> None:
        watch = self._mj_watch
        for name, array in watch.expanded.items():
            if vars(self).get(name) is not array:
                raise ContractError(
                    f"{type(self).__name__} assigned a new array to self.{name}, which the physics "
                    f"would not see. Write to that of expand in place: self.{name}[mask] = ..."
                )
        if time.monotonic() > watch.next_check:
            watch.next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            if fingerprint(self.model) != self._model_fingerprint:
                raise self._changed_too_late()

    def _run_close(self) -> None:
        if self._mj_camera:
            self._mj_camera.close()

    def _source(self) -> ModelSource:
        """The one that came from the driver, unless the task has since named another model."""
        if not self.xml:
            raise InputError(f"{type(self).__name__} has no xml. Give it an MJCF file's name.")
        wanted = ModelSource(self.xml, self._class_folder, self.contacts)
        if self._model_source is None or self._model_source != wanted:
            self._model_source = wanted
        return self._model_source

    def _simulation(self) -> "Simulation":
        if not self._mj_simulation:
            from flame_rl.envs.physics.simulation import Simulation, set_constants

            if not hasattr(self, "num_envs"):
                raise ContractError("A task has no data or num_envs until setup. Use them there.")
            if self.xml and fingerprint(self.model) != fingerprint(self._source().model()):
                set_constants(self.model)
            build = self._open_simulation or Simulation
            self._mj_simulation = simulation = build(self.model, self.num_envs, self.lagging)
            self._model_fingerprint = fingerprint(self.model)
            if isinstance(simulation, Simulation):
                self._mj_state = simulation.state
        return self._mj_simulation

    def _changed_too_late(self) -> ContractError:
        return ContractError(
            f"{type(self).__name__} changed self.model after it had used self.data or self.expand, "
            "which no env would see. Change it first in setup, or write to self.expand(FIELD)."
        )


class _Watch:
    """What `_run_checks` holds a task to. It is no part of the task's state."""

    def __init__(self, expanded: dict[str, Array]) -> None:
        self.expanded, self.next_check = expanded, 0.0
