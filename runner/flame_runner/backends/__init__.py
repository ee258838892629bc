"""What a back end must do: start executors, carry their messages, and report their deaths.

A back end is a class, built as `Backend(job, address, resources)` and registered under the
`flame.backends` entry point. Its methods are called on the dispatch thread.
"""

import asyncio
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from flame_runner.errors import SetupError, suggest

if TYPE_CHECKING:  # A Flame worker imports this package, and lacks what these need.
    from flame_runner.channel import Message
    from flame_runner.provision.job import Job

_BUILT_IN = {
    "local": "local:LocalBackend",
    "ray": "ray.backend:RayBackend",
    "flame": "flame.backend:FlameBackend",
}
CLIENTS = {"ray": "ray", "flame": "flamepy"}
"""The package that each cluster back end needs. The extra of the back end's name installs it."""
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_KERNEL_VARIABLES = (
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
    *("NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES", "ATEN_CPU_CAPABILITY"),
)
"""These choose the numerical libraries' kernels, and so the last bits of their results."""


class Events(NamedTuple):
    """How a back end tells of one executor. The callbacks must run on `loop`."""

    loop: asyncio.AbstractEventLoop
    on_message: Callable[["Message"], None]
    on_exit: Callable[[str, str], None]
    """Called once and last, with how it ended ("exited with status 1") and its last output."""


class Link(Protocol):
    """One executor. Messages keep their order, and no method blocks."""

    @property
    def is_waiting(self) -> bool:
        """Whether it is in the cluster's queue, for want of room."""

    def send(self, message: "Message") -> None: ...

    def stop(self, *, at_once: bool) -> None:
        """Ends the executor, at once or after its clean-up. `on_exit` follows either way."""


class Backend(Protocol):
    """Where executors run: this machine, or a cluster."""

    is_elastic: bool
    """Whether room comes and goes. If so, each executor that asks for nothing reserves a CPU."""

    def default_workers(self) -> int:
        """An elastic back end is asked again and again, and may answer more."""

    def capacity(self, resource: str) -> float:
        """How much of a resource there is in all, free or not."""

    def has_node_for(self, needs: Mapping[str, float]) -> bool:
        """Whether some one node has all of this, free or not."""

    def start(self, name: str, needs: Mapping[str, float], events: Events) -> Link | None:
        """Starts an executor, or returns None while what it needs is taken."""

    def close(self) -> None:
        """Called once every executor has exited."""


def executor_variables(name: str, needs: Mapping[str, float]) -> dict[str, str]:
    """What every back end adds to an executor's environment."""
    # Libraries take their own variable before OMP_NUM_THREADS, so the user's must fill those.
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, int(needs.get("cpu", 1))))
    variables = {key: os.environ.get(key, threads) for key in _THREAD_VARIABLES}
    variables |= {key: os.environ[key] for key in _KERNEL_VARIABLES if key in os.environ}
    return variables | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "FLAME_EXECUTOR": name}


def find_backend(name: str) -> Callable[["Job", str | None, Mapping[str, float]], Backend]:
    if name in _BUILT_IN:  # Also where this code runs without being installed.
        module, _, kind = _BUILT_IN[name].partition(":")
        if (client := CLIENTS.get(name)) and not importlib.util.find_spec(client):
            raise SetupError(
                f'This needs {client}. In a checkout of flame-rl, run: pip install ".[{name}]"'
            )
        return getattr(importlib.import_module(f"{__name__}.{module}"), kind)  # type: ignore[no-any-return]
    from importlib.metadata import entry_points

    known = entry_points(group="flame.backends")
    if name not in known.names:
        hint = suggest(name, {*_BUILT_IN, *known.names})
        raise SetupError(f"There is no back end {name!r}. {hint}")
    return known[name].load()  # type: ignore[no-any-return]
