"""One step of a rollout as CUDA graphs, with a break wherever another library does the work."""

import contextlib
import contextvars
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

Work = Callable[[], Any]
_WARM_UPS = 3
"""Buffers and constants are made in the first step, and libraries set themselves up."""
_LIBRARIES = ("torch", "numpy", "array_api_compat")
_UPLOADS = ("lift_fresh", "lift_fresh_copy")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")

_run_outside = contextvars.ContextVar[Callable[[Work], Any] | None]("run_outside", default=None)

log = logging.getLogger("flame")


def outside(work: Work) -> None:
    """Does work that no graph may hold. It must read and write only tensors that stay in place."""
    run = _run_outside.get()
    if run:
        run(work)
    else:
        work()


class StepGraph:
    """Calls a function eagerly a few times, and from then on replays what that launches.

    Args:
        abandon: Undoes what a call that stopped midway has done in Python.
    """

    def __init__(self, function: Work, device: torch.device, abandon: Work) -> None:
        self._function, self._abandon = function, abandon
        self._segments = segments_for(device)
        self._calls, self._replays = 0, list[Work]()

    def __call__(self) -> None:
        self._calls += 1
        if self._replays:
            for replay in self._replays:
                replay()
        elif self._segments and self._calls == _WARM_UPS:
            traffic = _HostTraffic()  # type: ignore[no-untyped-call]
            with traffic, _running_outside(traffic.ignoring):
                self._function()
            obstacle = traffic.first or self._capture(self._segments)
            if obstacle:
                self.forbid(obstacle)
        else:
            self._function()

    def forbid(self, reason: str) -> None:
        """Keeps it eager."""
        if self._segments:
            log.warning("Rollouts are not run as a CUDA graph, which is slower: %s.", reason)
        self._segments = None

    def renew(self) -> None:
        """After a change to a Python value that the function reads."""
        self._calls, self._replays = 0, []

    def _capture(self, segments: "CudaSegments") -> str:
        """It runs nothing. Returns why it has failed, or ""."""
        replays: list[Work] = []

        def split(work: Work) -> None:
            replays.extend([segments.end(), work])
            segments.begin()

        try:
            with segments.recording(), _running_outside(split):
                segments.begin()
                try:
                    self._function()
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # It would only repeat the cause.
                        segments.end()
                    raise
                replays.append(segments.end())
        except (
            Exception
        ) as error:  # The same step has just run eagerly, so the capture is at fault.
            self._abandon()
            return str(error).partition("\n")[0][:200]
        self._replays = replays
        return ""


class CudaSegments:
    """Records graphs one after another. They share their memory, so must be replayed in order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(torch.cuda.Stream(self._device)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            yield
        torch.cuda.synchronize(self._device)

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> Work:
        self._graph.capture_end()
        return self._graph.replay


def segments_for(device: torch.device) -> CudaSegments | None:
    return CudaSegments(device) if device.type == "cuda" else None


@contextlib.contextmanager
def _running_outside(run: Callable[[Work], Any]) -> Iterator[None]:
    token = _run_outside.set(run)
    try:
        yield
    finally:
        _run_outside.reset(token)


class _HostTraffic(TorchDispatchMode):
    """Notes the `first` operation that has the host wait for a value, or send one."""

    first = ""

    def ignoring(self, work: Work) -> None:
        with _disable_current_modes():
            work()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor) and x.ndim]
        if name in _INDEXING:
            involves_host = any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
            involves_host = any(tag in operator.tags for tag in tags)
        involves_host |= name == "_linalg_check_errors"
        involves_host |= name in _UPLOADS and bool(tensors)
        involves_host |= len({x.device for x in tensors}) > 1
        if involves_host and not self.first:
            stack = traceback.extract_stack()[:-1]
            ours = max(
                i for i, x in enumerate(stack) if (x.filename, x.name) == (__file__, "__call__")
            )
            self.first = f"{name} needs the host {users_line(stack[ours:])}"
        return result


def users_line(frames: Sequence[traceback.FrameSummary]) -> str:
    """Words for the innermost line that is in no library's code, or else in ours."""
    ours = Path(__file__).parents[2]
    libraries = [ours, *(Path(torch.__file__).parents[1] / name for name in _LIBRARIES)]
    standard = Path(sysconfig.get_path("stdlib"))

    def is_users(frame: traceback.FrameSummary) -> bool:
        path = Path(frame.filename)
        return path.parent != standard and not any(map(path.is_relative_to, libraries))

    own = (x for x in reversed(frames) if Path(x.filename).is_relative_to(ours))
    frame = next(filter(is_users, reversed(frames)), None) or next(own)
    text = f" (`{frame.line}`)" if frame.line else ""
    return f"in {frame.name}, at line {frame.lineno} of {Path(frame.filename).name}{text}"
