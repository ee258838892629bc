"""The physics of a task's envs, on `mujoco.batch`, with derived fields that are never stale."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from flame_rl.envs.physics.data import BatchedData, find
from flame_rl.errors import ContractError, InputError
from flame_rl.spaces import Array

try:
    from mujoco.batch import Batch, SimulationError
except ImportError:
    raise InputError(
        f"A MujocoTask needs mujoco.batch, which MuJoCo {mujoco.__version__} lacks. Run: pip "
        'install "mujoco>=4.2"'
    ) from None

FASTEST = 1e4
"""A joint that moves faster has blown up. MuJoCo's own bound would let the values before that
spoil a normalizer."""
_WARNING = mujoco.mjtWarning
_OUT_OF_MEMORY = [int(_WARNING.mjWARN_CONTACTFULL), int(_WARNING.mjWARN_CNSTRFULL)]
_ON_REQUEST = {
    **dict.fromkeys(("cacc", "cfrc_ext", "cfrc_int"), (mujoco.mj_rnePostConstraint,)),
    **dict.fromkeys(("subtree_linvel", "subtree_angmom"), (mujoco.mj_subtreeVel,)),
    "energy": (mujoco.mj_energyPos, mujoco.mj_energyVel),
    "qfrc_inverse": (mujoco.mj_inverse,),
}
"""The fields that no stage computes, and the functions that do, for one env at a time."""


class Simulation:
    """Computes the stages of MuJoCo's pipeline that have ever been read, and no later one.

    A derived field is a function of its env's state and model. So an env is computed again
    whenever those differ from what it was last computed for.

    Attributes:
        state: [envs, ...]: all that the next step depends on, but for the expanded fields.
    """

    def __init__(self, model: Any, size: int, is_lagging: bool) -> None:
        try:
            self.batch = Batch(model, size, 1, persistent=is_lagging or model.nplugin > 0)
        except ValueError as error:
            raise InputError(f"The model cannot be stepped as a batch: {error}") from None
        self.model, self.state, self.data = model, self.batch.state, BatchedData(self)
        self._is_lagging, self._is_set_up, self._keyframe = is_lagging, False, -1
        self._qvel, self._warnings = self.batch.bind("qvel"), self.batch.warning[:, :, 1]
        self._stage, self.state_size = 0, self.state.shape[1]
        self._computed_for = np.full_like(self.state, np.nan)
        self._may_have_changed = True
        """False only while hooks that do not write are running."""
        self._expanded: dict[str, tuple[Array, Array]] = {}
        """Each such field, and its values when they were last looked at."""
        self._derived: dict[str, Array] = {}
        self._on_request: dict[str, Array] = {}
        self._scratch_model, self._scratch_data = None, None

    def finish_setup(self, keyframe: str | None) -> None:
        self._is_set_up = True
        if keyframe is not None:
            self._keyframe = find(self.model, "key", keyframe).id

    def bind(self, field: str) -> Array:
        """The live array of a field of the state."""
        return self.batch.bind(field)  # type: ignore[no-any-return]

    def expand(self, field: str) -> Array:
        if field not in self._expanded:
            if self._is_set_up:
                raise ContractError(f"Call self.expand({field!r}) in setup, and keep its array.")
            try:
                values = self.batch.expand(field)
            except ValueError as error:
                raise InputError(f"Cannot expand {field!r}: {error}") from None
            self._expanded[field] = values, values.copy()
            if sets_constants(field):  # So that it is no matter which envs are changed later.
                with _setting_constants():
                    self.batch.set_const()
                self._computed_for[:] = np.nan
        return self._expanded[field][0]

    def is_expanded(self, array: Array) -> bool:
        """Whether it is an expanded field, or a view of one."""
        return any(np.may_share_memory(array, values) for values, _ in self._expanded.values())

    def derived(self, field: str, stage: int) -> Array:
        """A live array, which is up to date for the hook that asks."""
        if field not in self._derived or stage > self._stage:
            if self._is_lagging and self._is_set_up:
                raise ContractError(
                    f"With lagging, MuJoCo must be told ahead what is read. Read {field} in setup."
                )
            if field in _ON_REQUEST:
                shape = self.batch.nsim, *getattr(mujoco.MjData(self.model), field).shape
                self._on_request[field] = np.zeros(shape)
                self._derived[field] = self._on_request[field].view()
                self._derived[field].flags.writeable = False
            else:
                self._derived[field] = self.batch.bind(field)
            self._stage, self._computed_for[:] = max(self._stage, stage), np.nan
            self._refresh()
        elif self._may_have_changed:
            self._refresh()
        return self._derived[field]

    def reset(self, mask: Array) -> None:
        self.batch.reset(mask, self._keyframe, stage=0)
        self._computed_for[mask], self._may_have_changed = np.nan, True

    def before_control(self) -> None:
        self._may_have_changed = True
        if self._is_lagging and self._stage:
            self._computed_for[:] = np.nan  # Lagging values would not outlast a checkpoint.
        else:
            self._refresh()

    def before_reading(self) -> None:
        self._refresh()
        self._may_have_changed = False

    def step(self, substeps: int, rows: Array | None) -> Array | None:
        """Steps the envs in the mask, or all. Returns a mask of any that blew up, now reset."""
        self._follow_models()
        failed = None
        with _quietly():
            try:
                self.batch.step(rows, substeps, 0 if self._is_lagging else self._stage)
            except SimulationError as error:
                raise ContractError(f"{error}. Fix the model.") from None
        if self._stage:
            self._note_computed(slice(None) if rows is None else rows)
        if self._warnings.any() or not abs(self._qvel).max(initial=0) < FASTEST:
            failed = self._blown_up()
            self.reset(failed)
        if failed is not None or rows is not None:
            self._refresh()
        self._may_have_changed = False
        return failed

    def snapshot(self, row: int) -> tuple[Any, Any]:
        """One env's MjModel and MjData, which the next call overwrites."""
        model = self.model
        if self._expanded:
            model = self._scratch_model = self.batch.get_model(row, self._scratch_model)
        data = self._scratch_data = self.batch.get_data(row, self._scratch_data)
        if not self.batch.persistent:
            mujoco.mj_forward(model, data)
        return model, data

    def _blown_up(self) -> Array:
        if self._warnings[:, _OUT_OF_MEMORY].any():
            raise ContractError(
                "MuJoCo ran out of memory for contacts, and dropped some. Raise it in the model, "
                'as in <size memory="100M"/>.'
            )
        if self._warnings[:, int(_WARNING.mjWARN_BADCTRL)].any():
            raise ContractError("control wrote NaN or a huge value to data.ctrl. Fix it.")
        is_calm = (abs(self._qvel) < FASTEST).all(axis=1)
        return self._warnings.any(axis=1) | ~is_calm  # type: ignore[no-any-return]

    def _follow_models(self) -> None:
        """Brings the constants up to date with what has been written to expanded fields."""
        needs_constants = np.zeros(len(self.state), bool) if self._expanded else None
        for field, (values, seen) in self._expanded.items():
            if values.tobytes() != seen.tobytes():
                changed = (values != seen).reshape(len(values), -1).any(axis=1)
                seen[...], self._computed_for[changed] = values, np.nan
                needs_constants |= changed & sets_constants(field)
        if needs_constants is not None and needs_constants.any():
            with _setting_constants():
                self.batch.set_const(needs_constants)

    def _refresh(self) -> None:
        if self._stage:
            self._follow_models()
            stale = (self.state != self._computed_for).any(axis=1)
            if stale.any():
                with _quietly():
                    self.batch.forward(stale, self._stage)
                self._note_computed(stale)

    def _note_computed(self, rows: Array | slice) -> None:
        self._computed_for[rows] = self.state[rows]
        if self._on_request:
            functions = dict.fromkeys(f for field in self._on_request for f in _ON_REQUEST[field])
            for row in np.arange(len(self.state))[rows].tolist():
                model, data = self.snapshot(row)
                for function in functions:
                    function(model, data)
                for field, values in self._on_request.items():
                    values[row] = getattr(data, field)


def set_constants(model: Any) -> None:
    """Brings up to date what MuJoCo derives from a model's masses, sizes and positions."""
    with _setting_constants():
        mujoco.mj_setConst(model, mujoco.MjData(model))


@contextlib.contextmanager
def _setting_constants() -> Iterator[None]:
    try:
        yield
    except (SimulationError, mujoco.FatalError) as error:
        remedy = ' Give that body simple="false" in the XML.' if "simple" in str(error) else ""
        raise ContractError(
            f"MuJoCo cannot follow a change to the model: {error}.{remedy}"
        ) from None


def sets_constants(field: str) -> bool:
    return field.startswith("opt.") or field in mujoco.MjModel._setconst_inputs


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """MuJoCo would print each warning and write it to a log file. They are counted instead."""
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(_ignore)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


def _ignore(message: str) -> None:
    pass
