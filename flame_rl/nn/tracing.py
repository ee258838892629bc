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

from flame_rl.nn.guards import Guard, NotStatic, Watcher, Write, aliasing

Program = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""Runs a graph on its state and the step's own tensors."""

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}


class Trace(NamedTuple):
    """A step as a graph, which takes `state` and then the step's own tensors.

    It gives the step's results, and then the tensors among `writes`.
    """

    graph: fx.GraphModule
    guard: Guard
    writes: list[Write]

    @property
    def state(self) -> list[Tensor]:
        """The weights, moments and other tensors that the step reads, and may change in place."""
        return self.guard.state

    def signature(self) -> Any:
        """Traces that agree in this can run as one program."""
        kinds = tuple((x.shape, x.stride(), x.dtype, x.device) for x in self.state)
        return self.graph.code, kinds, aliasing(self.state)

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

    def run(self, program: Program, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gives the step's results, and leaves its attributes as the step itself would."""
        outputs = program(self.state, tensors)
        if self.writes:
            outputs = list(outputs)
            for owner, name, value in reversed(self.writes):
                new = outputs.pop() if isinstance(value, Tensor) else value
                object.__setattr__(owner, name, new)
        return outputs


def trace(call: Callable[..., list[Tensor]], tensors: Sequence[Tensor], watcher: Watcher) -> Trace:
    """Runs `call(*tensors)` once, and leaves no mark of it. It calls what `watcher` watches."""
    writes: list[Write] = []

    def with_writes(*given: Tensor) -> list[Tensor]:
        results = call(*given)
        writes.extend(watcher.writes())
        return results + [x.value.detach() for x in writes if isinstance(x.value, Tensor)]

    with watcher.watching(), _undone(), _ReadsRefused():
        try:
            graph = make_fx(with_writes)(*(tensor.clone() for tensor in tensors))
        except RuntimeError as error:  # If it is the step's own error, the eager step raises it.
            raise NotStatic("it cannot be traced: " + str(error).partition("\n")[0][:200]) from None
    return Trace(graph, Guard(watcher.reads, _lift_constants(graph)), writes)


@contextlib.contextmanager
def _undone() -> Iterator[None]:
    """Puts back the tensors and torch's generators that the block changes."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    writes = _Writes()
    try:
        with torch.random.fork_rng(devices), writes:
            yield
    finally:
        writes.undo()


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


class _ReadsRefused(TorchFunctionMode):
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
