"""The arrays of a BatchedEnv on a device: tensors that take NumPy's idioms, in fixed shapes.

An env is written for NumPy too, so it mixes lists and NumPy constants into its arithmetic, and
resets with `x[mask] = y[mask]`. In torch the first fails, and the second has the host count the
mask, which no CUDA graph can wait for.
"""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

if TYPE_CHECKING:
    from flame_rl.envs.tensors.namespace import TorchNamespace

_BINARY = ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor", "floordiv", "mod", "matmul")
_NOT_BY_ELEMENT = ("floordiv", "mod", "matmul")
"""The first two would raise for a 0 in a row that was not selected."""
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert")


class NumpyCall(TypeError):
    """NumPy has been given a tensor."""


class Selection(NamedTuple):
    """The mask of `x[mask]`: its values then, and what tells it from any other."""

    values: Tensor
    source: Tensor
    version: int

    def is_by(self, mask: Tensor) -> bool:
        return self.source is mask and self.version == mask._version


class EnvTensor(Tensor):
    """Stands for `tensor`, or with a `selection`, for those rows of it.

    Selected rows keep their place through arithmetic by element, and through assignment to the
    same rows. Any other use takes them out, as torch would have at once.
    """

    xp: "TorchNamespace"
    tensor: Tensor
    selection: Selection | None
    __array_ufunc__ = None  # So that `array + tensor` comes to `__radd__`.
    __hash__ = Tensor.__hash__

    @staticmethod
    def of(xp: "TorchNamespace", tensor: Tensor, selection: Selection | None = None) -> "EnvTensor":
        made = tensor.as_subclass(EnvTensor)
        made.xp, made.tensor, made.selection = xp, tensor, selection
        return made

    def plain(self) -> Tensor:
        if self.selection:
            self.tensor, self.selection = self.tensor[self.selection.values], None
        return self.tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        xp = next(_env_tensors((args, [*(kwargs or {}).values()]))).xp
        return xp.call(function, *args, **kwargs or {})

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise NumpyCall("NumPy cannot take a tensor")

    __array_function__ = __array__

    def __iter__(self) -> Iterator[Any]:
        return map(self.xp.wrap, self.plain().unbind())

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if _are_basic(rest):
            if self.selection and isinstance(first, slice) and first == slice(None):
                return self.of(self.xp, self.tensor[:, *rest], self.selection)
            if _is_mask(first, self.plain()) and first.tensor.ndim == 1:
                mask = first.tensor
                selection = Selection(mask.clone(), mask, mask._version)
                return self.of(self.xp, self.tensor[:, *rest].clone(), selection)
        found = self.plain()[self._index(index)]
        is_scalar = not found.ndim and not any(part is Ellipsis for part in (first, *rest))
        return self.of(self.xp, found.clone() if is_scalar else found)

    def __setitem__(self, index: Any, value: Any) -> None:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        whole, value = self.plain(), self.xp.asarray(value)
        if _are_basic(rest) and _is_mask(first, whole):
            mask = first.tensor
            target = whole[*[slice(None)] * mask.ndim, *rest]
            spare_axes = target.ndim - mask.ndim
            if value.selection:
                fits = value.selection.is_by(mask) and value.tensor.ndim == target.ndim
            else:
                fits = value.tensor.ndim <= spare_axes
            if fits:
                chosen = mask.reshape(*mask.shape, *[1] * spare_axes)
                target.copy_(torch.where(chosen, value.tensor.to(whole.dtype), target))
                return
        values = value.plain().to(whole.dtype)
        if values.untyped_storage() is whole.untyped_storage():  # Torch refuses an overlap.
            values = values.clone()
        whole[self._index(index)] = values

    def _index(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(x, list | tuple | range) or _has_axes(x) for x in parts):
            # Beside an array, NumPy takes an integer for one too, which decides the axes' order.
            parts = tuple([int(x)] if _is_integer(x) else x for x in parts)
        return tuple(
            self.xp.operand(x) if isinstance(x, list | tuple | range) else self.xp.unwrap(x)
            for x in parts
        )

    # These methods are missing in torch, or mean something else there.

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.xp.astype(self, dtype, copy=copy)

    def copy(self) -> Any:
        return self.of(self.xp, self.tensor.clone(), self.selection)

    __copy__ = __pos__ = copy

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def flatten(self, *axes: Any) -> Any:
        return self.of(self.xp, self.plain().flatten(*axes).clone())

    def fill(self, value: Any) -> None:
        self[...] = value

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return self.xp.clip(self, min, max)

    def repeat(self, repeats: Any, axis: int | None = None) -> Any:  # type: ignore[override]
        return self.xp.repeat(self, repeats, axis=axis)

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 else axes or range(self.ndim)[::-1]
        return self.xp.permute_dims(self, tuple(order))

    def sort(self, axis: int = -1) -> None:  # type: ignore[override]
        self[...] = self.xp.sort(self, axis=axis)

    def nonzero(self) -> Any:  # type: ignore[override]
        return self.xp.nonzero(self)


def by_element(xp: "TorchNamespace", function: Callable[..., Tensor], *operands: Any) -> EnvTensor:
    """Calls a function that works on each element, and leaves any selected rows in their place."""
    selected = [x for x in operands if isinstance(x, EnvTensor) and x.selection]
    if selected and (selection := selected[0].selection):
        axes = selected[0].tensor.ndim
        tensors = [x.tensor if _is_selected(x) else xp.operand(x) for x in operands]

        def fits(operand: Any, tensor: Any) -> bool:
            if not _is_selected(operand):
                return not isinstance(tensor, Tensor) or tensor.ndim < axes
            _, source, version = operand.selection
            is_alike = source is selection.source and version == selection.version
            return is_alike and tensor.ndim == axes

        if all(map(fits, operands, tensors)):
            return EnvTensor.of(xp, function(*tensors), selection)
    return EnvTensor.of(xp, function(*map(xp.operand, operands)))


def _is_selected(value: Any) -> bool:
    return isinstance(value, EnvTensor) and value.selection is not None


def _is_mask(index: Any, indexed: Tensor) -> bool:
    if not isinstance(index, EnvTensor) or (mask := index.plain()).dtype != torch.bool:
        return False
    return mask.ndim > 0 and mask.shape == indexed.shape[: mask.ndim]


def _are_basic(indices: list[Any]) -> bool:
    return all(
        x is None or x is Ellipsis or isinstance(x, slice) or _is_integer(x) for x in indices
    )


def _is_integer(index: Any) -> bool:
    return hasattr(index, "__index__") and not isinstance(index, Tensor) and not _has_axes(index)


def _has_axes(index: Any) -> bool:
    return bool(getattr(index, "ndim", 0))


def _env_tensors(value: Any) -> Iterator[EnvTensor]:
    if isinstance(value, EnvTensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _env_tensors(part)


def _subtract(left: Any, right: Any) -> Any:
    """As in `1 - mask`, which torch refuses."""
    left, right = (
        x.long() if getattr(x, "dtype", None) == torch.bool else x for x in (left, right)
    )
    return left - right


def _add_binary(name: str) -> None:
    function = _subtract if name == "sub" else getattr(operator, f"__{name}__")

    def apply(xp: "TorchNamespace", *operands: Any) -> EnvTensor:
        if name in _NOT_BY_ELEMENT:
            return EnvTensor.of(xp, function(*map(xp.operand, operands)))
        return by_element(xp, function, *operands)

    def in_place(self: EnvTensor, other: Any) -> EnvTensor:
        result = apply(self.xp, self, other)
        self.tensor.copy_(result.tensor if self.selection else result.plain())
        return self

    setattr(EnvTensor, f"__{name}__", lambda self, other: apply(self.xp, self, other))
    setattr(EnvTensor, f"__r{name}__", lambda self, other: apply(self.xp, other, self))
    setattr(EnvTensor, f"__i{name}__", in_place)


def _add_other(name: str) -> None:
    function = getattr(operator, name)
    setattr(
        EnvTensor, f"__{name}__", lambda self, *more: by_element(self.xp, function, self, *more)
    )


def _add_reduction(name: str) -> None:
    def reduce(self: EnvTensor, axis: Any = None, **options: Any) -> Any:
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        return getattr(self.xp, name)(self, axis=axis, **options)

    setattr(EnvTensor, name, reduce)


for _name in _BINARY:
    _add_binary(_name)
for _name in _OTHERS:
    _add_other(_name)
for _name in ("argmax", "argmin", "max", "min", "mean", "std", "var"):
    _add_reduction(_name)
