"""A BatchedEnv's `xp` on a device: torch's array API namespace, and its random numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import array_api_compat.torch as compat
import numpy as np
import torch
from array_api_compat.torch import linalg
from torch import Tensor

from flame_rl.envs.tensors.arrays import EnvTensor, by_element

_BY_ELEMENT = """
abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_or
bitwise_xor ceil copysign cos cosh deg2rad divide equal exp expm1 floor greater greater_equal hypot
isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and logical_not
logical_or logical_xor maximum minimum multiply nan_to_num negative not_equal positive pow rad2deg
reciprocal remainder round sign signbit sin sinh sqrt square subtract tan tanh trunc where"""
_CREATING = "arange empty eye full linspace ones zeros"
_OTHERS = """all any argmax argmin argsort broadcast_arrays broadcast_to column_stack concat
concatenate count_nonzero cumsum cumulative_prod cumulative_sum diff einsum empty_like expand_dims
finfo flip floor_divide full_like hsplit hstack iinfo isin matmul matrix_transpose max meshgrid min
moveaxis nonzero ones_like permute_dims prod repeat reshape roll searchsorted sort squeeze stack sum
swapaxes take take_along_axis tensordot tile tril triu unique_values unstack vecdot vstack
zeros_like"""
"""The array API standard's functions, and a few more that mean the same in NumPy and in torch."""
_ALIASES = {"absolute": "abs", "power": "pow", "mod": "remainder"}
_ALIASES |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "tanh")}
_DTYPES = "bool float16 float32 float64 int8 int16 int32 int64 uint8"
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}

DrawSource = Callable[[tuple[int, ...], bool], Tensor]


class NotStandard(AttributeError):
    """A name that NumPy has, and that torch lacks or has in another sense."""


class TorchNamespace:
    """Its functions take and give EnvTensors on one device, with floats as float32.

    Attributes:
        constants: The env's lists and NumPy arrays, each sent to the device only once.
    """

    __name__ = "torch"
    e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

    def __init__(self, device: torch.device) -> None:
        self.device, self.linalg = device, _Linalg(self)
        self.constants: dict[tuple[Any, ...], Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        standard = _ALIASES.get(name, name)
        if standard != name:
            found = getattr(self, standard)
        elif name in _DTYPES.split() or name == "bool_":
            found = getattr(torch, name.rstrip("_"))
        elif name in _BY_ELEMENT.split():
            found = functools.partial(self._by_element, getattr(compat, name))
        elif name in _CREATING.split():
            found = functools.partial(self._create, name)
        elif name in ("mean", "std", "var"):
            found = functools.partial(self._moment, getattr(compat, name))
        elif name in _OTHERS.split():
            found = functools.partial(self._on_arrays, name)
        else:
            raise NotStandard(f"xp.{name} is NumPy's own")
        vars(self)[name] = found
        return found

    def asarray(self, value: Any, dtype: Any = None) -> EnvTensor:
        if not isinstance(value, EnvTensor):
            tensor = self.operand(value)
            tensor = tensor if isinstance(tensor, Tensor) else self._constant(tensor)
            value = EnvTensor.of(self, tensor if tensor is value else tensor.clone())
        return value if dtype is None else self.astype(value, dtype, copy=False)

    def array(self, value: Any, dtype: Any = None) -> Any:
        return self.asarray(value, dtype).copy()

    def astype(self, array: Any, dtype: Any, copy: bool = True) -> EnvTensor:
        return by_element(self, lambda x: x.to(_torch_dtype(dtype), copy=copy), array)

    def clip(self, array: Any, min: Any = None, max: Any = None) -> Any:
        array = array if min is None else self.maximum(array, min)
        return array if max is None else self.minimum(array, max)

    def dot(self, left: Any, right: Any) -> Any:
        left, right = self.asarray(left), self.asarray(right)
        if not (left.ndim and 0 < right.ndim <= 2):
            raise NotStandard("for these shapes, xp.dot is NumPy's own")
        return left @ right

    def cross(self, left: Any, right: Any, axis: int = -1) -> Any:
        both = torch.broadcast_tensors(self.operand(left), self.operand(right))
        dtype = torch.result_type(*both)
        return self.wrap(torch.linalg.cross(*(x.to(dtype) for x in both), dim=axis))

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A function of plain tensors."""
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = _torch_dtype(kwargs["dtype"])
        options = {name: self.unwrap(value) for name, value in kwargs.items()}
        return self.wrap(function(*self.unwrap(args), **options))

    def wrap(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if isinstance(value, EnvTensor) else EnvTensor.of(self, value)
        if type(value) in (list, tuple):
            return type(value)(map(self.wrap, value))
        if isinstance(value, dict):
            return {key: self.wrap(part) for key, part in value.items()}
        return value

    def unwrap(self, value: Any) -> Any:
        if isinstance(value, EnvTensor):
            return value.plain()
        if isinstance(value, np.ndarray):
            return self._constant(value)
        if isinstance(value, np.generic):
            return value.item()
        return type(value)(map(self.unwrap, value)) if type(value) in (list, tuple) else value

    def operand(self, value: Any) -> Any:
        """A plain tensor or a number. Here a list is an array."""
        if not isinstance(value, list | tuple | range):
            return self.unwrap(value)
        if not _has_tensor(value):
            return self._constant(value)
        return torch.stack([self.asarray(part).plain() for part in value])

    def _constant(self, value: Any) -> Tensor:
        array = np.asarray(value)
        key = array.tobytes(), array.shape, array.dtype
        if key not in self.constants:
            dtype = torch.float32 if array.dtype.kind == "f" else None
            self.constants[key] = torch.tensor(array.copy(), dtype=dtype, device=self.device)
        return self.constants[key]

    def _by_element(self, function: Callable[..., Tensor], *operands: Any) -> EnvTensor:
        def on_tensors(*given: Any) -> Tensor:
            return function(*(x if isinstance(x, Tensor) else self._constant(x) for x in given))

        return by_element(self, on_tensors, *operands)

    def _create(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in ("empty", "ones", "zeros") and len(args) == 2:
            return self._create(name, args[0], dtype=args[-1])
        return self.call(getattr(compat, name), *args, **kwargs, device=self.device)

    def _moment(self, function: Callable[..., Tensor], array: Any, **options: Any) -> Any:
        tensor = self.operand(array)
        return self.call(
            function, tensor if tensor.is_floating_point() else tensor.float(), **options
        )

    def _on_arrays(self, name: str, first: Any, *args: Any, **kwargs: Any) -> Any:
        if name.endswith(("stack", "concat", "concatenate")) and name != "unstack":
            first = [self.asarray(part) for part in first]
        elif isinstance(first, list | tuple | np.ndarray):  # The result may be a view of it.
            first = self.asarray(first)
        if name in ("argmax", "argmin") and first.dtype == torch.bool:
            first = first.astype(int)
        return self.call(getattr(compat, name), first, *args, **kwargs)


class _Linalg:
    def __init__(self, xp: TorchNamespace) -> None:
        self._xp, self.cross = xp, xp.cross

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._xp.call, getattr(linalg, name))


class TensorDraws:
    """As `Draws`, from torch's generator for the device, which each rollout seeds.

    Args:
        take: In place of that, gives uniform numbers for a shape, or if asked normal ones.
    """

    def __init__(self, size: int, xp: TorchNamespace, take: DrawSource | None = None) -> None:
        self._size, self._xp, self._take = size, xp, take or self._from_torch

    def uniform(self, low: Any, high: Any, shape: tuple[int, ...]) -> Any:
        return low + self._xp.subtract(high, low) * self._xp.wrap(self._take(shape, False))

    def normal(self, shape: tuple[int, ...]) -> Any:
        return self._xp.wrap(self._take(shape, True))

    def _from_torch(self, shape: tuple[int, ...], is_normal: bool) -> Tensor:
        draw = torch.randn if is_normal else torch.rand
        return draw(self._size, *shape, device=self._xp.device)


def _torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    return _PYTHON_DTYPES.get(dtype) or getattr(torch, np.dtype(dtype).name)


def _has_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_tensor, value))
    return isinstance(value, Tensor)
