"""A task's `data`: MjData's fields and named views, with a row for each env."""

import functools
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from flame_rl.envs.physics.models import CONTACT_SENSOR
from flame_rl.errors import InputError
from flame_rl.spaces import Array
from flame_sdk.internal import suggest

if TYPE_CHECKING:
    from flame_rl.envs.physics.simulation import Simulation

STATE_FIELDS = (
    *("time", "qpos", "qvel", "act", "ctrl", "history", "eq_active", "userdata", "plastic"),
    *("qfrc_applied", "xfrc_applied", "qacc_warmstart", "mocap_pos", "mocap_quat"),
)
_POSITION, _VELOCITY, _ACCELERATION = 1, 2, 3
"""The stages of MuJoCo's pipeline."""
_OF_POSITION = (
    *("xpos", "xquat", "xmat", "xipos", "xiquat", "ximat", "xanchor", "xaxis", "subtree_com"),
    *("geom_x", "site_x", "cam_x", "cinert", "ten_length", "actuator_length", "ncon"),
)
_OF_VELOCITY = ("cvel", "ten_velocity", "actuator_velocity", "qfrc_bias", "qfrc_passive")
"""The starts of the names of fields. Any other derived field is taken to need every stage."""
_PREFIXES = {"actuator": "actuator_", "camera": "cam_", "geom": "geom_", "site": "site_"}
_PREFIXES |= {"tendon": "ten_", "sensor": "sensor", "body": "", "joint": ""}
"""For each kind of named view, what its attributes lack of their fields' names."""
_COUNTS = {"actuator": "nu", "camera": "ncam", "joint": "njnt"}


class UnknownField(InputError, AttributeError):
    """A name that MjData does not have."""


class BatchedData:
    """State, such as `qpos` and `ctrl`, can be written. Derived fields can only be read."""

    _simulation: "Simulation"
    _views: dict[tuple[str, str | int], "NamedView"]

    def __init__(self, simulation: Any) -> None:
        vars(self).update(_simulation=simulation, _views={})

    def __getattr__(self, name: str) -> Any:
        from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

        if name in _PREFIXES:
            vars(self)[name] = functools.partial(self._named, name)
            return vars(self)[name]
        if name.startswith("_"):
            raise AttributeError(name)
        if name in MODEL_FIELDS:
            raise UnknownField(f"{name} is the model's. Use self.model, or self.expand({name!r}).")
        if name.startswith(("contact", "efc_")):
            raise UnknownField(
                f"data.{name} differs in size between envs. Use self.contact_force(name), or a "
                "contact sensor."
            )
        if name not in DATA_FIELDS:
            raise UnknownField(f"data has no field {name!r}. {suggest(name, DATA_FIELDS)}")
        simulation = self._simulation
        if not _is_state(name):
            sensors = simulation.model.sensor_needstage
            stage = sensors.max(initial=_POSITION) if name == "sensordata" else _stage_of(name)
            return simulation.derived(name, int(stage))
        vars(self)[name] = simulation.bind(name)
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        _write(getattr(self, name), value, f"data.{name}")

    def _named(self, kind: str, name: str | int) -> "NamedView":
        if (kind, name) not in self._views:
            self._views[kind, name] = NamedView(self._simulation, kind, name)
        return self._views[kind, name]


class NamedView:
    """One body's, joint's, sensor's or other object's part of the fields, as in MjData."""

    _simulation: "Simulation"
    _kind: str
    _parts: dict[str, tuple[str, int, Array]]
    """For each attribute: its field, the stage that computes it, and its live array."""
    id: int

    def __init__(self, simulation: "Simulation", kind: str, name: str | int) -> None:
        number = find(simulation.model, kind, name).id
        vars(self).update(_simulation=simulation, _kind=kind, _parts={}, id=number)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._parts:
            self._parts[name] = self._look_up(name)
        field, stage, part = self._parts[name]
        if stage:
            self._simulation.derived(field, stage)
        return part

    def __setattr__(self, name: str, value: Any) -> None:
        _write(getattr(self, name), value, f"A {self._kind}'s {name}")

    def _look_up(self, name: str) -> tuple[str, int, Array]:
        from mujoco.batch import DATA_FIELDS

        simulation, kind = self._simulation, self._kind
        data = mujoco.MjData(simulation.model)
        view = getattr(data, kind)(self.id)

        def field_of(attribute: str) -> str | None:
            names = _PREFIXES[kind] + attribute, attribute
            return next((x for x in names if x in DATA_FIELDS and attribute != "moment"), None)

        if not (hasattr(view, name) and (field := field_of(name))):
            known = [x for x in dir(view) if field_of(x)]
            raise UnknownField(f"In data, a {kind} has no {name!r}. {suggest(name, known)}")
        stage = 0 if _is_state(field) else _stage_of(field)
        if kind == "sensor":
            stage = int(simulation.model.sensor_needstage[self.id])
        rows = simulation.derived(field, stage) if stage else simulation.bind(field)
        part, whole = getattr(view, name), getattr(data, field)
        first = (part.ctypes.data - whole.ctypes.data) // whole.itemsize
        columns = rows.reshape(len(rows), -1)[:, first : first + part.size]
        return field, stage, columns.reshape(len(rows), *part.shape)


def find(model: Any, kind: str, name: str | int) -> Any:
    """The model's view of a named object. `kind` is that of its method, such as "site"."""
    named = getattr(model, kind)
    try:
        return named(name)
    except (KeyError, IndexError, TypeError):
        count = getattr(model, _COUNTS.get(kind, f"n{kind}"))
        names = [named(number).name for number in range(count)]
        names = [x for x in names if x and not x.startswith(CONTACT_SENSOR.format(""))]
        hint = suggest(str(name), names) if names else "Give one that name in the XML."
        word = "keyframe" if kind == "key" else kind
        raise InputError(f"The model has no {word} {name!r}. {hint}") from None


def free_dof(model: Any, body: str | None) -> int:
    """The first degree of freedom of a body's free joint, or of the model's first."""
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
    if body is not None:
        is_free &= model.jnt_bodyid == find(model, "body", body).id
    if not is_free.any():
        raise InputError(
            f"{body or 'The model'} has no free joint to push. Write a force to "
            "self.data.xfrc_applied instead."
        )
    return int(model.jnt_dofadr[is_free.argmax()])


def _is_state(field: str) -> bool:
    return field in STATE_FIELDS or field.endswith("_state")


def _stage_of(field: str) -> int:
    if field.startswith(_OF_POSITION):
        return _POSITION
    return _VELOCITY if field.startswith(_OF_VELOCITY) else _ACCELERATION


def _write(array: Array, value: Any, name: str) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InputError(f"{name} follows from the state, so write to qpos, qvel or ctrl instead.")
    array[...] = value
