"""The physics of a task's envs on MuJoCo Warp, as tensors. It stands in for a Simulation."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import mujoco_warp
import numpy as np
import torch
import warp
from torch import Tensor

from flame_rl.envs.physics.data import STATE_FIELDS, BatchedData, find
from flame_rl.envs.physics.simulation import FASTEST, sets_constants
from flame_rl.envs.tensors.arrays import EnvTensor
from flame_rl.envs.tensors.base import BufferFull
from flame_rl.envs.tensors.graphs import outside
from flame_rl.envs.tensors.namespace import TorchNamespace
from flame_rl.errors import ContractError, InputError
from flame_sdk.internal import usable_memory

_REMEDY = 'or leave out engine="device"'
_OVERFLOW = mujoco_warp.OverflowType
_BUFFERS = {
    "nconmax": _OVERFLOW.BROADPHASE | _OVERFLOW.NARROWPHASE | _OVERFLOW.CCD,
    "njmax": _OVERFLOW.NEFC | _OVERFLOW.NJMAX_NNZ,
    "contact_sensor_maxmatch": _OVERFLOW.CONTACT_MATCH,
}
"""The sizes for one env that can be raised, and the flags that say when each was too small."""
_FIXED_BUFFERS = _OVERFLOW.HFIELD | _OVERFLOW.EPA_HORIZON | _OVERFLOW.TACTILE
_LARGEST_BUFFER = 8192
_CONSTANTS = (
    *("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_length", "actuator_acc0"),
    *("tendon_length0", "tendon_invweight0", "geom_aabb", "geom_rbound", "geom_fluid", "eq_data"),
    *("cam_pos0", "cam_poscom0", "cam_mat0", "wrap_prm"),
)
"""What `set_const` works out from other fields."""
_SWITCHED_ON_BY = {
    **dict.fromkeys(("opt.density", "opt.viscosity", "opt.wind"), "has_fluid"),
    **dict.fromkeys(("geom_adhesion", "pair_adhesion"), "flg_adhesion"),
    "geom_surfacevel": "flg_surfacevel",
}
"""Fields that Warp reads only if the model has used them from the start."""
_ORIENTATIONS = {"xmat": "xquat", "ximat": "xiquat", "geom_xmat": "geom_xquat"}
_ORIENTATIONS |= {"site_xmat": "site_xquat"}
"""Warp keeps only the quaternions."""
_OF_KINEMATICS = {"xpos", "xquat", "xipos", "xiquat", "xanchor", "xaxis", "subtree_com", "cinert"}
_OF_KINEMATICS |= {"geom_xpos", "geom_xquat", "site_xpos", "site_xquat", "ten_length"}
_ON_REQUEST = {
    **dict.fromkeys(("cacc", "cfrc_ext", "cfrc_int"), (mujoco_warp.rne_postconstraint,)),
    **dict.fromkeys(("subtree_linvel", "subtree_angmom"), (mujoco_warp.subtree_vel,)),
    "energy": (mujoco_warp.energy_pos, mujoco_warp.energy_vel),
}

warp.config.log_level = warp.LOG_ERROR


class WarpSimulation:
    """The host cannot look at values, so a write is told by a tensor's version counter. After one,
    constants and derived fields are computed again for every env.

    Args:
        sizes: For any of Warp's buffers, its size for one env. The rest have Warp's defaults.
    """

    def __init__(
        self,
        model: Any,
        size: int,
        is_lagging: bool,
        *,
        xp: TorchNamespace,
        sizes: Mapping[str, int],
        is_deterministic: bool,
    ) -> None:
        self.model, self.data, self._xp, self._size = model, BatchedData(self), xp, size
        self._is_lagging, self._is_set_up, self._keyframe = is_lagging, False, -1
        warp.init()
        self._device = warp.device_from_torch(xp.device)
        with warp.ScopedDevice(self._device):
            self._m, self._d = self._open(sizes)
            self._keys = warp.zeros(size, dtype=int)
        self._m.opt.deterministic, self._m.opt.warn_overflow = is_deterministic, False
        self._fields: dict[str, Tensor] = {}
        self._state = {x: self._field(x) for x in STATE_FIELDS if hasattr(self._d, x)}
        self.state_size = sum(tensor[0].numel() for tensor in self._state.values())
        self._overflow, self._resets = warp.to_torch(self._d.overflow), warp.to_torch(self._keys)
        self._overflows = torch.zeros_like(self._overflow)
        self._expanded: dict[str, Tensor] = {}
        self._matrices: dict[str, Tensor] = {}
        self._read: set[str] = set()
        self._stages: tuple[Callable[..., Any], ...] = ()
        self._requests: tuple[Callable[..., Any], ...] = ()
        self._graphs: dict[Any, Any] = {}
        self._computed_for: list[int] | None = None
        self._constants_for: list[int] = []

    def finish_setup(self, keyframe: str | None) -> None:
        self._is_set_up = True
        if keyframe is not None:
            self._keyframe = find(self.model, "key", keyframe).id

    def bind(self, field: str) -> Any:
        return self._xp.wrap(self._field(field))

    def expand(self, field: str) -> Any:
        if field not in self._expanded:
            if not getattr(self._m, _SWITCHED_ON_BY.get(field, "nbody")):
                raise InputError(
                    f"MuJoCo Warp ignores {field} where the model does not use it. Give it a small "
                    f"value in the XML, {_REMEDY}."
                )
            shape = np.shape(operator.attrgetter(field)(self.model))
            self._expanded[field] = self._for_each_env(field).view(self._size, *shape)
            for constant in _CONSTANTS if sets_constants(field) else ():
                self._for_each_env(constant)
        return self._xp.wrap(self._expanded[field])

    def is_expanded(self, array: Any) -> bool:
        """The trial in NumPy has seen to it that none is rebound."""
        return False

    def derived(self, field: str, stage: int) -> Any:
        if field not in self._read:
            source = _ORIENTATIONS.get(field, field)
            rows = self._field(source).shape[:2]
            if source != field:
                self._matrices[field] = torch.zeros(*rows, 9, device=self._xp.device)
            if source not in _OF_KINEMATICS:
                self._stages = (mujoco_warp.forward,)
            self._stages = self._stages or (mujoco_warp.fwd_kinematics,)
            self._requests = tuple(dict.fromkeys((*self._requests, *_ON_REQUEST.get(field, ()))))
            self._read.add(field)
            self._computed_for = None
        self._refresh()
        return self._xp.wrap(self._matrices.get(field, self._fields.get(field)))

    def reset(self, mask: Any) -> None:
        self._reset(self._xp.unwrap(mask))

    def before_control(self) -> None:
        self._refresh()

    before_reading = before_control

    def step(self, substeps: int, rows: None) -> EnvTensor:
        """Returns a mask of the envs that blew up, which are now reset."""
        self._follow_models()
        self._launch(*[mujoco_warp.step] * substeps, *(self._requests if self._is_lagging else ()))
        is_calm = (self._state["qvel"].abs() < FASTEST).all(dim=1)
        failed = ~is_calm | (self._overflow & int(_OVERFLOW.BADQACC) != 0)
        self._overflows |= self._overflow * ~failed
        if self._is_lagging:
            self._finish_computing()
            return EnvTensor.of(self._xp, failed)
        self._reset(failed)
        self._refresh()
        return EnvTensor.of(self._xp, failed)

    def check(self) -> list[str]:
        """Raises BufferFull if contacts have been dropped that a larger buffer would hold."""
        flags = functools.reduce(operator.or_, self._overflows.unique().tolist())
        if full := [name for name, own in _BUFFERS.items() if flags & own]:
            if any(self.sizes[name] >= _LARGEST_BUFFER for name in full):
                raise ContractError(
                    f"An env has over {_LARGEST_BUFFER:,} contacts or constraints, and MuJoCo Warp "
                    f"dropped some. Have fewer geoms collide, {_REMEDY}."
                )
            raise BufferFull(self.sizes | {name: 2 * self.sizes[name] for name in full})
        self._check_static_geoms()
        return [
            f"MuJoCo Warp has dropped contacts at a limit of its own ({flag.name}). Use coarser "
            "height fields and meshes where they collide."
            for flag in _OVERFLOW(flags & _FIXED_BUFFERS)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"fields": {k: x.clone() for k, x in self._state.items()}, "sizes": self.sizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state["fields"].items():
            self._state[name].copy_(torch.as_tensor(values))
        self._refresh()

    def _open(self, sizes: Mapping[str, int]) -> tuple[Any, Any]:
        try:
            if self.model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
                raise NotImplementedError("The flag sleep has state that cannot be restored.")
            model = mujoco_warp.put_model(self.model)
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"MuJoCo Warp cannot simulate this model: {str(error).rstrip('.')}. Change that in "
                f"the XML, {_REMEDY}."
            ) from None
        one = mujoco_warp.make_data(self.model, 1, sizes.get("nconmax"), None, sizes.get("njmax"))
        self.sizes = {"nconmax": int(one.naconmax), "njmax": int(one.njmax)}
        self.sizes["contact_sensor_maxmatch"] = model.opt.contact_sensor_maxmatch = sizes.get(
            "contact_sensor_maxmatch", model.opt.contact_sensor_maxmatch
        )
        if self._device.is_cpu and self._size * _bytes_in(one) > usable_memory():
            raise MemoryError
        return model, mujoco_warp.make_data(self.model, self._size, one.naconmax, None, one.njmax)

    def _field(self, name: str) -> Tensor:
        """In MuJoCo's shape."""
        if name not in self._fields:
            array = getattr(self._d, name, None)
            tensor = warp.to_torch(array) if isinstance(array, warp.array) else torch.zeros(0)
            like = getattr(mujoco.MjData(self.model), name, tensor[:1].sum(dim=0))
            is_same = tensor.numel() == self._size * np.prod(np.shape(like))
            if array is None or not is_same or name == "qfrc_inverse":
                raise InputError(f"MuJoCo Warp has no data.{name}. Use a sensor, {_REMEDY}.")
            self._fields[name] = tensor.view(self._size, *np.shape(like))
        return self._fields[name]

    def _for_each_env(self, field: str) -> Tensor:
        owner = self._m.opt if field.startswith("opt.") else self._m
        name = field.removeprefix("opt.")
        kinds = {each.name: each.type for each in dataclasses.fields(owner)}
        if getattr(kinds.get(name), "shape", ())[:1] != ("*",):
            raise InputError(
                f"MuJoCo Warp has one {field} for all envs. Do not expand it, {_REMEDY}."
            )
        array = getattr(owner, name)
        if array.shape[0] != self._size:
            rows = array.numpy().repeat(self._size, axis=0)
            array = warp.array(rows, dtype=array.dtype, device=self._device)
            setattr(owner, name, array)
            self._graphs.clear()
        return warp.to_torch(array)  # type: ignore[no-any-return]

    def _reset(self, mask: Tensor) -> None:
        if self._keyframe < 0:
            self._resets.copy_(mask)
        else:  # A key of -1 leaves its env as it is.
            self._resets.copy_(mask * (self._keyframe + 1) - 1)
        self._launch(self._reset_chosen)
        self._computed_for = None

    def _reset_chosen(self, model: Any, data: Any) -> None:
        reset = mujoco_warp.reset_data if self._keyframe < 0 else mujoco_warp.reset_data_keyframe
        reset(model, data, self._keys)

    def _follow_models(self) -> None:
        versions = [x._version for name, x in self._expanded.items() if sets_constants(name)]
        if versions != self._constants_for:
            self._constants_for, self._computed_for = versions, None
            self._launch(_set_constants)

    def _refresh(self) -> None:
        if self._stages:
            self._follow_models()
            if self._computed_for != self._versions():
                self._launch(*self._stages, *self._requests)
                self._overflows |= self._overflow
                self._finish_computing()

    def _finish_computing(self) -> None:
        for field, matrices in self._matrices.items():
            matrices.copy_(_as_matrices(self._fields[_ORIENTATIONS[field]]))
        self._computed_for = self._versions()

    def _versions(self) -> list[int]:
        return [x._version for x in (*self._state.values(), *self._expanded.values())]

    def _launch(self, *functions: Callable[..., Any]) -> None:
        outside(functools.partial(self._run, functions))

    def _run(self, functions: tuple[Callable[..., Any], ...]) -> None:
        """On a GPU, as a graph of Warp's own. Its stream and torch's wait for each other."""

        def call_each() -> None:
            for function in functions:
                function(self._m, self._d)

        with warp.ScopedDevice(self._device):
            if not (self._is_set_up and _can_capture(self._device)):
                call_each()
            elif functions in self._graphs:
                warp.capture_launch(self._graphs[functions])
            else:
                call_each()  # This loads the kernels. The capture runs nothing.
                with warp.ScopedCapture() as capture:
                    call_each()
                self._graphs[functions] = capture.graph

    def _check_static_geoms(self) -> None:
        model = self.model
        is_static = (model.body_weldid == 0) & (model.body_mocapid[model.body_rootid] < 0)
        has_geoms = model.body_geomnum > 0
        for body in range(model.nbody - 1, 0, -1):
            has_geoms[model.body_parentid[body]] |= has_geoms[body] and is_static[body]
        placed = {"geom": is_static[model.geom_bodyid], "body": is_static & has_geoms}
        for field, values in self._expanded.items():
            kind, _, quantity = field.partition("_")
            if kind in placed and quantity in ("pos", "quat"):
                rows = np.flatnonzero(placed[kind])
                first = torch.tensor(getattr(model, field)[rows]).to(values)
                if not torch.equal(values[:, rows], first.expand_as(values[:, rows])):
                    raise ContractError(
                        f"MuJoCo Warp does not move a static geom when {field} changes. Make its "
                        f"body a mocap body and write to data.mocap_pos, {_REMEDY}."
                    )


def _set_constants(model: Any, data: Any) -> None:
    mujoco_warp.set_const(model, data, restore=False)


def _can_capture(device: Any) -> bool:
    return bool(device.is_cuda and warp.is_mempool_enabled(device))


def _bytes_in(arrays: Any) -> int:
    if isinstance(arrays, warp.array):
        return int(arrays.capacity)
    return sum(map(_bytes_in, vars(arrays).values())) if dataclasses.is_dataclass(arrays) else 0


def _as_matrices(quaternions: Tensor) -> Tensor:
    """[..., 9], row by row, from [..., 4]."""
    w, x, y, z = quaternions.unbind(-1)
    entries = (
        *(w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z),
    )
    return torch.stack(entries, dim=-1)
