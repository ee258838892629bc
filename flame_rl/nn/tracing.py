"""Traces a whole gradient step, optimizer included, to one graph, and then undoes what it did."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flame_rl.errors import ContractError

Program = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_CACHED_MODES = ("training", "_mode")


class NotStatic(Exception):
    """The step does something that one graph cannot repeat. The message says what."""


class Trace(NamedTuple):
    """A step as a graph, which takes `state` and then the step's own tensors."""

    graph: fx.GraphModule
    state: list[Tensor]
    """The weights, moments and other tensors that the step reads, and may change in place."""
    places: list[tuple[dict[str, Any], str, Tensor]]
    """Where those of them are kept that are no parameters, since code may rebind them."""
    modules: list[tuple[dict[str, Any], str, nn.Module]]
    """Where its owners keep their networks."""

    def is_same(self, other: "Trace") -> bool:
        pairs = zip(self.state, other.state, strict=True)
        return self.graph.code == other.graph.code and all(
            a is b or torch.equal(a, b) for a, b in pairs
        )

    def check_unaliased(self) -> None:
        """A compiled step would keep only one of two updates to the same memory."""
        trained = (x for x in self.state if isinstance(x, nn.Parameter) and x.requires_grad)
        spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in trained)
        if any(start < end for (_, end), (start, _) in itertools.pairwise(spans)):
            raise NotStatic("two parameters share memory, where both layers could hold the one")

    @torch.no_grad()
    def follow_rebinding(self) -> None:
        for name in (name for holder, name, module in self.modules if holder[name] is not module):
            raise ContractError(
                f"{name} has been replaced since the gradient step was traced. Change it in "
                "place, with load_state_dict or polyak_update."
            )
        for holder, name, tensor in self.places:
            if (now := holder[name]) is not tensor:
                holder[name] = tensor.copy_(now)


def trace(function: Callable[..., Any], tensors: Sequence[Tensor], owners: Sequence[Any]) -> Trace:
    """Runs `function(*tensors)` once, and leaves no mark of it. `owners` hold the step's state."""
    with undone(owners) as holders, _Guard():
        try:
            graph = make_fx(function)(*(tensor.clone() for tensor in tensors))
        except RuntimeError as error:  # If it is the step's own error, the eager step raises it.
            raise NotStatic("it cannot be traced: " + str(error).partition("\n")[0][:200]) from None
    state = _lift_constants(graph)
    kept = {id(tensor) for tensor in state if not isinstance(tensor, nn.Parameter)}
    places = [(h, name, x) for h, _ in holders for name, x in h.items() if id(x) in kept]
    if rebound := [
        name
        for h, after in holders
        for name, x in h.items()
        if id(x) in kept and after.get(name) is not x
    ]:
        raise NotStatic(f"it assigns to {rebound[0]}, where it could change that in place")
    attributes: list[dict[str, Any]] = [owner.__dict__ for owner in owners]
    modules = [(h, n, x) for h in attributes for n, x in h.items() if isinstance(x, nn.Module)]
    return Trace(graph, state, places, modules)


@contextlib.contextmanager
def undone(owners: Sequence[Any]) -> Iterator[list[tuple[dict[str, Any], dict[str, Any]]]]:
    """Puts back the tensors, attributes and generators that the block changes.

    Gives each dict of attributes that it watched, with a copy of it as the block left it.
    """
    before: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def watch(module: nn.Module, _: Any) -> None:
        for part in () if id(vars(module)) in before else module.modules():
            for holder in (vars(part), part._buffers):
                if isinstance(holder, dict):  # TorchScript has its own kind.
                    before.setdefault(id(holder), (holder, dict(holder)))

    before |= {id(vars(owner)): (vars(owner), dict(vars(owner))) for owner in owners}
    holders: list[tuple[dict[str, Any], dict[str, Any]]] = []
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    hook = nn.modules.module.register_module_forward_pre_hook(watch)
    writes = _Writes()
    try:
        with torch.random.fork_rng(devices), hook, writes:
            yield holders
    finally:
        writes.undo()
        for holder, old in before.values():
            holders.append((holder, dict(holder)))
            holder.clear()
            holder.update(old)
    for holder, after in holders:
        for name, value in after.items():
            is_number = isinstance(value, int | float) and name not in _CACHED_MODES
            if is_number and holder.get(name) != value:
                raise NotStatic(f"it changes the Python number {name}")


class _Writes(TorchDispatchMode):
    """Keeps what each storage held before it was first written to."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved: dict[int, tuple[Any, Any]] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Batch normalization changes its statistics without saying so in its schema.
        is_sly = "batch_norm" in operator.__name__
        given = dict(zip((x.name for x in operator._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        for argument in operator._schema.arguments:
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written or (is_sly and argument.name.startswith("running")):
                value = given.get(argument.name)
                for tensor in value if isinstance(value, list | tuple) else [value]:
                    self._save(tensor)
        return operator(*args, **kwargs or {})

    def undo(self) -> None:
        for storage, saved in self._saved.values():
            if storage.nbytes() == saved.nbytes():
                storage.copy_(saved)

    def _save(self, tensor: Any) -> None:
        if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._saved:
                with _disable_current_modes():
                    self._saved[storage.data_ptr()] = storage, storage.clone()


class _Guard(TorchFunctionMode):
    """Stops at what a trace would freeze without a word."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READS:
            raise NotStatic(f"it reads a tensor's value in Python ({name.strip('_')})")
        if name == "__set__" and function.__self__.__name__ in ("data", "grad"):
            raise NotStatic(f"it assigns to a tensor's .{function.__self__.__name__}")
        if name == "backward":
            raise NotStatic("it calls backward, where FlatAdam's minimize could be traced")
        return function(*args, **kwargs or {})


def _lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Makes an input of each tensor that the step reached through its closure."""
    graph, state = module.graph, list[Tensor]()
    first, inputs = next(iter(graph.nodes)), dict[int, fx.Node]()
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        if not isinstance(tensor := getattr(module, node.target), Tensor):
            raise NotStatic(f"it uses a {type(tensor).__name__} of its own")
        if id(tensor) not in inputs:
            with graph.inserting_before(first):
                inputs[id(tensor)] = graph.placeholder(f"state{len(state)}")
            state.append(tensor)
        node.replace_all_uses_with(inputs[id(tensor)])
        graph.erase_node(node)
    for node in graph.nodes:
        if node.target is torch.ops.aten._to_dense.default:
            raise NotStatic("it has sparse gradients")
        tags = getattr(node.target, "tags", ())
        is_lookup = node.target is torch.ops.aten.index.Tensor and not any(
            index is not None and index.meta["val"].dtype == torch.bool
            for index in node.args[1]
            if index is None or "val" in index.meta
        )
        if torch.Tag.dynamic_output_shape in tags and not is_lookup:
            raise NotStatic(f"the shape that {node.target} gives depends on values")
        if node.target is torch.ops.aten.lift_fresh_copy.default:
            node.target = torch.ops.aten.clone.default
    for node in graph.nodes:
        node.meta.clear()  # Inductor works its examples out afresh.
    module.recompile()
    return state
