"""Runs a BatchedEnv on a device. A trial in NumPy has already checked what it returns."""

import contextlib
import copy
import functools
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from flame_rl.envs.batched import BatchedEnv, checked_params
from flame_rl.envs.env_batch import PythonNumbers, limit_of
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.physics.task import MujocoTask
from flame_rl.envs.spec import EnvCall
from flame_rl.envs.tensors.arrays import EnvTensor, NumpyCall
from flame_rl.envs.tensors.base import TensorEnvs, TensorTransition, dtype_of
from flame_rl.envs.tensors.graphs import users_line
from flame_rl.envs.tensors.namespace import DrawSource, NotStandard, TensorDraws, TorchNamespace
from flame_rl.envs.wrappers import call_method
from flame_rl.errors import ContractError, is_out_of_memory
from flame_rl.naming.imports import require_extra
from flame_rl.seeding import derive, isolated
from flame_rl.spaces import Tree, as_tree, tree_map
from flame_sdk import FlameError

_MOST_CONSTANTS = 1024


class TensorBatchedEnv(TensorEnvs):
    """Its array attributes are tensors. One that a hook has rebound is copied back to a buffer.

    Args:
        physics: For a MujocoTask, the options of its WarpSimulation.
    """

    def __init__(
        self,
        env: BatchedEnv,
        info: EnvInfo,
        size: int,
        seed: int,
        device: torch.device,
        physics: Mapping[str, Any],
        draws: DrawSource | None = None,
    ) -> None:
        self.env, self.name, self._size, self._seed = env, type(env).__name__, size, seed
        self._observed, self._xp = as_tree(info.observation_space), TorchNamespace(device)
        self._calls, self._takes_empty_mask = 0, info.takes_empty_mask
        self._reuses_buffers = not info.flaws
        """An env that keeps its arrays in other objects too would see them change."""
        self._bound: dict[str, Tensor] = {}
        """What each array attribute stands for between two steps."""
        self._buffers: set[str] = set()
        """The attributes that have been rebound, whose tensors are theirs alone."""
        attributes = vars(env)
        attributes |= {
            "xp": self._xp,
            "_draws": TensorDraws(size, self._xp, draws),
            "num_envs": size,
        }
        env.params = copy.deepcopy(env.params)
        if isinstance(env, MujocoTask):
            require_extra("warp", 'A MujocoTask with engine="device"', "mujoco_warp")
            from flame_rl.envs.physics.warp_simulation import WarpSimulation

            env._open_simulation = functools.partial(WarpSimulation, xp=self._xp, **physics)
        with self._blaming():
            env._run_setup()
            self._note_scalars()
            self._bound = self._as_tensors(self._arrays())
        self.abandon_step()
        self._numbers = PythonNumbers(env)
        self._versions = {name: tensor._version for name, tensor in self._bound.items()}
        self._simulation: Any = attributes.get("_mj_simulation")

    @property
    def limit(self) -> int:
        return limit_of(self.env)

    def reset(self, mask: Tensor) -> Tree:
        with self._blaming():
            if self._takes_empty_mask or mask.any():  # Its reset needs an env in the mask.
                self.env._run_reset(self._xp.wrap(mask.clone()))
            return self._observe()

    def step(self, actions: Tree) -> TensorTransition:
        with self._blaming():
            returned: Any = self.env.step(self._xp.wrap(tree_map(Tensor.clone, actions)))
            rewards, terminated = returned
            failed, self.env._failed_rows = self._xp.unwrap(self.env._failed_rows), None
            terms = {}
            if isinstance(rewards, Mapping):
                terms = {name: self._column(x, torch.float32) for name, x in rewards.items()}
                rewards = torch.stack([*terms.values()]).sum(dim=0) if terms else 0.0
            ending = self._column(rewards, torch.float32), self._column(terminated, torch.bool)
            observations = self._observe()
            self._copy_back()
        return TensorTransition(observations, *ending, reward_terms=terms, failed=failed)

    def mirror(self, observations: Tree, actions: Tree) -> tuple[Tree, Tree]:
        """The env's own, for any number of rows."""

        def like(given: Tensor, image: Any) -> Tensor:
            return self._xp.asarray(image).plain().to(given.dtype).view_as(given)

        both, env = (observations, actions), cast(Any, self.env)
        with self._blaming():
            return tree_map(like, both, env.mirror(*self._xp.wrap(tree_map(Tensor.clone, both))))  # type: ignore[no-any-return]

    def follow(self, calls: list[EnvCall], params: dict[str, Any]) -> None:
        for method, args, kwargs in calls[self._calls :]:
            if method == "set_env_params":
                self._set_params(kwargs)
            else:
                with isolated(derive(self._seed, self._calls)), self._blaming():
                    call_method(self.env, method, args, kwargs)
                    self._numbers.note()
                    self._note_scalars()
                    self._copy_back()
            self._calls, self.version = self._calls + 1, self.version + 1
        self._set_params(params)
        if len(self._xp.constants) > _MOST_CONSTANTS:
            self._xp.constants.clear()
            self.version += 1

    def check(self) -> list[str]:
        self.env._run_checks()
        return self._numbers.flaws() + (self._simulation.check() if self._simulation else [])

    def abandon_step(self) -> None:
        vars(self.env).update(self._xp.wrap(self._bound))

    def state_dict(self) -> dict[str, Any]:
        """Of the arrays, those that have changed since `setup`."""
        state: dict[str, Any] = {"written": {}, "rebound": {}}
        for name, tensor in self._bound.items():
            if name in self._buffers:
                state["rebound"][name] = tensor.clone()
            elif tensor._version != self._versions[name] and 0 not in tensor.stride():
                state["written"][name] = tensor.clone()
        state |= {"calls": self._calls, "checksum": self.env._state_checksum}
        return state | ({"physics": self._simulation.state_dict()} if self._simulation else {})

    def load_state_dict(self, state: dict[str, Any], calls: list[EnvCall]) -> bool:
        if state["checksum"] != self.env._state_checksum:  # Its model has been edited.
            return False
        self.follow(calls[: state["calls"]], {})
        for name, values in state["written"].items():
            self._bound[name].copy_(torch.as_tensor(values))
        for name, values in state["rebound"].items():
            self._bound[name] = torch.as_tensor(values).to(self._xp.device, copy=True)
            self._buffers.add(name)
        self.abandon_step()
        if self._simulation:
            self._simulation.load_state_dict(state["physics"])
        return True

    def _set_params(self, params: dict[str, Any]) -> None:
        for name, value in checked_params(self.name, self.env.params, params).items():
            self.version += repr(value) != repr(self.env.params[name]) or np.size(value) > 100
            self.env.params[name] = value

    def _arrays(self) -> dict[str, Any]:
        """One of NumPy's scalars, such as an id, is a constant until it changes."""
        found = {}
        for name, value in vars(self.env).items():
            if isinstance(value, np.generic) and self._scalars.get(name) != value.tobytes():
                value = np.asarray(value)
            is_numpy = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            if is_numpy or isinstance(value, Tensor):
                found[name] = value
        return found

    def _note_scalars(self) -> None:
        attributes = vars(self.env).items()
        self._scalars = {
            name: value.tobytes()
            for name, value in attributes
            if isinstance(value, np.generic) and name not in self._bound
        }

    def _as_tensors(self, arrays: dict[str, Any]) -> dict[str, Tensor]:
        """Those that are views of one NumPy array become views of one tensor."""
        tensors, wholes = {}, dict[int, Tensor]()
        for name, array in arrays.items():
            base = array.base if isinstance(array, np.ndarray) and array.base is not None else array
            is_plain = isinstance(base, np.ndarray) and base.flags.c_contiguous
            if is_plain and base.dtype == array.dtype and min(array.strides, default=0) >= 0:
                whole = wholes.setdefault(id(base), self._xp.asarray(base).plain())
                strides = [stride // array.itemsize for stride in array.strides]
                offset = (array.ctypes.data - base.ctypes.data) // array.itemsize
                tensors[name] = whole.as_strided(array.shape, strides, offset)
            else:
                tensors[name] = self._xp.asarray(array).plain()
        return tensors

    def _copy_back(self) -> None:
        """All are copied first, since one may have been rebound to another's buffer."""
        rebound = {
            name: self._xp.unwrap(value).clone(memory_format=torch.contiguous_format)
            for name, value in self._arrays().items()
            if not (isinstance(value, EnvTensor) and value.plain() is self._bound.get(name))
        }
        for name, values in rebound.items():
            buffer = self._bound[name] if name in self._buffers and self._reuses_buffers else None
            if buffer is not None and (buffer.shape, buffer.dtype) == (values.shape, values.dtype):
                buffer.copy_(values)
            else:
                self._bound[name] = values
                self._buffers.add(name)
            vars(self.env)[name] = self._xp.wrap(self._bound[name])

    def _observe(self) -> Tree:
        def in_space(space: Any, values: Any) -> Tensor:
            rows = self._xp.asarray(values).plain().reshape(self._size, *space.shape)
            return rows.to(dtype_of(space), copy=True)

        return tree_map(in_space, self._observed, self.env._run_observe())

    def _column(self, values: Any, dtype: torch.dtype) -> Tensor:
        return self._xp.asarray(values).plain().to(dtype, copy=True).expand(self._size)

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, FlameError) or is_out_of_memory(error):
                raise
            place = users_line(traceback.extract_tb(error.__traceback__))
            reason = str(error).partition("\n")[0].rstrip(".")
            if isinstance(error, NumpyCall) or "ufunc" in reason:
                problem = f"calls NumPy on a tensor {place}"
                remedy = (
                    "Write self.xp in place of np, and index a table as self.xp.asarray(TABLE)[i]"
                )
            elif isinstance(error, NotStandard):
                problem = f"cannot run on tensors {place}: {reason}"
                remedy = "Use the functions of the array API standard"
            else:
                problem = f"failed on tensors {place}: {reason:.200}"
                remedy = "Keep to what the array API standard allows"
            raise ContractError(
                f'{self.name} {problem}. {remedy}, or leave out engine="device".'
            ) from error
