"""One gradient step, written once as plain torch, and run eagerly, compiled or as a CUDA graph."""

import contextvars
import copy
import logging
import os
import shutil
import sys
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from flame_rl.errors import ContractError, InputError
from flame_rl.nn import collectives
from flame_rl.seeding import isolated

if TYPE_CHECKING:
    from flame_rl.nn.tracing import Program, Trace

_LOWEST_TORCH = (2, 10)
"""For compiling. Keep .ci/lowest and docs/faster.md in step with it."""
_MOST_SHAPES = 8
_MOST_VALUES = 4
"""Of one Python value that a step reads. Each may take a minute to compile."""
_KEPT_TRACES = 16
_MANY_TRACES = 100
_TRACED_AGAIN_AT = (1000, 100_000)
_INDUCTOR_OPTIONS = {
    "fallback_random": True,  # The generators that the run seeds and restores.
    "compile_threads": 1,  # No pool of processes, which would outlive the run.
    "size_asserts": False,
    "alignment_asserts": False,
    "deterministic": True,  # No choice of kernel by its timing.
    "cpp_wrapper": True,
}

_tracing = contextvars.ContextVar("tracing", default=False)
is_tracing = _tracing.get

log = logging.getLogger("flame")


class _Version(NamedTuple):
    """A step for one layout of arguments and one set of Python values."""

    trace: "Trace"
    program: "Program"
    results: Any
    """The layout of what it gives."""


class Step:
    """A gradient step that `task.make_step` has wrapped. Call it as you would the function.

    As a graph, it is traced again when a Python value that it reads has changed. Once one has had
    too many values, it runs eagerly for good. That changes the bits, so the values are counted in
    checkpoints too.

    Attributes:
        is_static: Whether it runs as a graph, which needs the same shapes at every call.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, compiles: bool, obstacle: str = ""
    ) -> None:
        self._function, self._device, self._compiles = function, device, compiles
        self._captures = device.type == "cuda"
        self.is_static = compiles or self._captures
        self._versions: dict[Any, list[_Version]] = {}
        """For each layout of arguments, with the one that was last used first."""
        self._programs: dict[Any, Program] = {}
        self._values: dict[str, list[int]] = {}
        """Fingerprints of the values that each Python name has had."""
        self._why_eager = ""
        self._calls, self._traces, self._has_warned = 0, 0, False
        self._owners = [x for x in [getattr(function, "__self__", None)] if hasattr(x, "__dict__")]
        """The objects whose attributes the step may change. The Learner adds the algorithm."""
        if self.is_static and obstacle:
            self.is_static = False
            self._say_eager(obstacle)
        elif compiles:
            _check_torch()
            _check_compiler()

    def __call__(self, *arguments: Any) -> Any:
        if not self.is_static or is_tracing():
            return self._function(*arguments)
        tensors: list[Tensor] = []
        layout = _flatten(arguments, tensors, self._device)
        version = None if self._why_eager else self._version_for(layout, tensors)
        if version is None:
            return self._function(*_rebuild(layout, iter(tensors)))
        trace, program, results = version
        self._calls += 1
        if self._calls in _TRACED_AGAIN_AT and not trace.is_same(self._trace(layout, tensors)[0]):
            raise ContractError(
                "The gradient step reads a value that has changed unseen since it was traced, as "
                "one within another library may. Pass that value to the step as an argument."
            )
        return _rebuild(results, iter(trace.run(program, tensors)))

    def state_dict(self) -> dict[str, Any]:
        """What decides whether later calls run eagerly, for a checkpoint."""
        return {"values": self._values, "why_eager": self._why_eager}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values, self._why_eager = copy.deepcopy(state["values"]), state["why_eager"]
        if self.is_static and self._why_eager:
            self._say_eager(self._why_eager)

    def padded(self, rows: Tensor, size: int) -> tuple[Tensor, Tensor | None]:
        """For a minibatch whose size varies: its rows, and a weight for each, or None for ones.

        A static step gets `size` rows. The weights make their mean that of the real ones. A shard
        gets its share of `size`, doubled until the rows fit.
        """
        if not self.is_static:
            return rows, None
        if shard := collectives.current_shard():
            size = -(-size // shard.count)
            while size < len(rows):
                size *= 2
        if len(rows) == size:
            return rows, torch.ones(size, device=rows.device)
        places = torch.arange(size, device=rows.device)
        return rows[places % len(rows)], (places < len(rows)) * (size / len(rows))

    def _trace(self, layout: Any, tensors: list[Tensor]) -> "tuple[Trace, Any]":
        from flame_rl.nn.guards import Watcher
        from flame_rl.nn.tracing import trace

        layouts = []

        def flat(*given: Tensor) -> list[Tensor]:
            results: list[Tensor] = []
            layouts.append(
                _flatten(self._function(*_rebuild(layout, iter(given))), results, self._device)
            )
            return [result.detach() for result in results]

        token = _tracing.set(True)
        try:
            with isolated(0, torch.get_num_threads()), collectives.traced():
                return trace(flat, tensors, Watcher(self._function, self._owners)), layouts[0]
        finally:
            _tracing.reset(token)

    def _version_for(self, layout: Any, tensors: list[Tensor]) -> _Version | None:
        """The one that fits the present Python values, or None if the step must run eagerly."""
        versions = self._versions.get(layout, [])
        for index, version in enumerate(versions):
            if version.trace.guard.holds():
                versions.insert(0, versions.pop(index))
                return version
        if not versions and len(self._versions) >= _MOST_SHAPES:
            if self._compiles:  # Which shapes stayed eager would depend on when a run resumed.
                raise InputError(
                    f"The gradient step has been given over {_MOST_SHAPES} shapes of input, "
                    "and each is compiled. Use step.padded, or start a run with compile=false."
                )
            self._say_eager("the shapes of its inputs vary")
            return None
        from flame_rl.nn.guards import NotStatic

        try:
            version = self._new_version(layout, tensors)
        except NotStatic as reason:
            self._why_eager = str(reason)
            self._say_eager(self._why_eager)
            return None
        self._versions[layout] = [version, *versions][:_KEPT_TRACES]
        return version

    def _new_version(self, layout: Any, tensors: list[Tensor]) -> _Version:
        from flame_rl.nn.guards import NotStatic

        (trace, results), (again, _) = (self._trace(layout, tensors) for _ in range(2))
        if not trace.is_same(again):
            raise NotStatic("it does something else at each call")
        shapes = zlib.crc32(repr(layout).encode())
        for name, fingerprint in trace.guard.fingerprints().items():
            seen = self._values.setdefault(f"{name} {shapes:x}", [])
            if fingerprint not in seen:
                if len(seen) == _MOST_VALUES:
                    raise NotStatic(
                        f"it reads {name}, which has had over {_MOST_VALUES} values. Pass that to "
                        "the step as an argument, or keep it in a tensor"
                    )
                seen.append(fingerprint)
        self._traces += 1
        if self._traces == _MANY_TRACES:
            log.warning(
                "The gradient step has been traced %d times, which is slow. It reads an object or "
                "a function that is replaced between calls: change that in place.",
                _MANY_TRACES,
            )
        key = layout, trace.signature()
        if key not in self._programs:
            self._programs[key] = self._new_program(trace, again, tensors)
        return _Version(trace, self._programs[key], results)

    def _new_program(self, trace: "Trace", again: "Trace", tensors: list[Tensor]) -> "Program":
        program = _compiled(trace, tensors) if self._compiles else _interpreted(trace)
        if self._captures and not collectives.current_shard():  # Shards meet on the host.
            from flame_rl.nn.cuda_graphs import capture
            from flame_rl.nn.guards import NotStatic

            try:
                kept = (a for a, b in zip(trace.state, again.state, strict=True) if a is b)
                if any(tensor.device.type != self._device.type for tensor in kept):
                    raise NotStatic("it reads a tensor that is not on the GPU")
                with torch.cuda.device(self._device):
                    program = capture(program, trace.state, tensors)
            except (NotStatic, RuntimeError) as reason:
                log.warning("The gradient step is not run as a CUDA graph: %.200s.", reason)
        return program

    def _say_eager(self, reason: str) -> None:
        if not self._has_warned:
            way = "compiled" if self._compiles else "run as a CUDA graph"
            log.warning("The gradient step is not %s, but runs eagerly: %s.", way, reason)
        self._has_warned = True


def torch_can_compile() -> bool:
    """Whether the installed torch is new enough for `compile=true`."""
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) >= _LOWEST_TORCH


def _check_torch() -> None:
    if not torch_can_compile():
        lowest = ".".join(map(str, _LOWEST_TORCH))
        raise InputError(
            f"compile=true needs torch {lowest} or newer, and this is {torch.__version__}. Run "
            f'`pip install "torch>={lowest}"`. Or start a run with compile=false, which gives '
            "other bits."
        )


def _check_compiler() -> None:
    name = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(name):
        raise InputError(
            f"compile=true needs a C++ compiler, and {name} was not found. Install one, as with "
            "`apt-get install g++`, or name it in CXX. Or start a run with compile=false, which "
            "gives other bits."
        )


def _interpreted(trace: "Trace") -> "Program":
    return _as_program(trace.graph, trace.state)


def _as_program(kernel: Callable[..., Any], state: Sequence[Tensor]) -> "Program":
    device = "cuda" if any(tensor.is_cuda for tensor in state) else "cpu"

    def run(present: Sequence[Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad(), torch.autocast(device, enabled=False):  # Its casts are in the graph.
            return kernel(*present, *tensors)  # type: ignore[no-any-return]

    return run


def _compiled(trace: "Trace", tensors: list[Tensor]) -> "Program":
    import torch._inductor.config

    trace.check_unaliased()
    options = {k: v for k, v in _INDUCTOR_OPTIONS.items() if hasattr(torch._inductor.config, k)}

    def build(*examples: Tensor) -> Any:
        copies: Any = [tensor.detach() for tensor in examples]
        return torch._inductor.compile(copy.deepcopy(trace.graph), copies, options)

    try:
        with isolated(0, torch.get_num_threads()), warnings.catch_warnings(action="ignore"):
            examples = [tensor.clone() for tensor in tensors]
            kernel: Any = _as_program(build, trace.state)(trace.state, examples)
    except Exception as error:
        raise InputError(
            f"The gradient step could not be compiled: {error!s:.300}\nIt needs a C++ compiler and "
            "Python's headers. Or start a run with compile=false, which gives other bits."
        ) from error
    return _as_program(kernel, trace.state)


def _flatten(value: Any, tensors: list[Tensor], device: torch.device) -> Any:
    """Moves the tensors and floats to `tensors`, and returns the rest as a key for a dict."""
    if isinstance(value, float):
        value = torch.full((), value, device=device)
    if isinstance(value, Tensor):
        tensors.append((value if value.device == device else value.to(device)).contiguous())
        return Tensor, value.shape, value.dtype
    if value is None:
        return None, None
    if type(value) in (tuple, list):
        return type(value), *[_flatten(part, tensors, device) for part in value]
    if type(value) is dict:
        return dict, tuple(value), _flatten(tuple(value.values()), tensors, device)
    if hasattr(value, "_as_tensors"):
        return object, type(value), _flatten(value._as_tensors(), tensors, device)
    if isinstance(value, int | str):
        return None, value
    raise ContractError(
        "A gradient step takes and gives tensors, numbers, minibatches, and tuples, lists and "
        f"dicts of those, not {value!r:.60}."
    )


def _rebuild(layout: Any, tensors: Any) -> Any:
    kind, *parts = layout
    if kind is Tensor:
        return next(tensors)
    if kind is dict:
        return dict(zip(parts[0], _rebuild(parts[1], tensors), strict=True))
    if kind is object:
        return parts[0]._from_tensors(_rebuild(parts[1], tensors))
    return kind(_rebuild(part, tensors) for part in parts) if kind else parts[0]
