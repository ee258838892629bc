"""The Runner: a set of executors, and the services that run on them."""

import atexit
import functools
import numbers
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

from flame_runner import blobs
from flame_runner.errors import FlameError, FlameErrorCode, SetupError
from flame_runner.inline import InlineDispatcher
from flame_runner.objects import ObjectRef, on_executor, store_blob
from flame_runner.resources import ResourceRequirement, check_amounts
from flame_runner.store import DRIVER_STORE
from flame_sdk.futures import Dispatch, ObjectFuture, ObjectFutureIterator, as_list
from flame_sdk.mapping import results_in_order
from flame_sdk.services import Method, RunnerService, describe

__all__ = ["ObjectFuture", "ObjectFutureIterator", "Runner", "RunnerService"]

MAX_WORKERS = 1024

_open: "list[Runner]" = []
_opening = threading.Lock()


class Runner:
    """Starts executors when constructed, and ends them when closed.

    Args:
        name: Names the Runner, and is the first part of its named objects' key prefixes.
        fail_if_exists: Refuse if a Runner of this name is open in this process.
        dependencies: Requirements, in addition to those that the project declares.
        python_version: Checked against the driver's, which executors always share.
        workers: How many executors. The default is FLAME_WORKERS, or else the usable cores,
            or a cluster's free CPUs. With 0, calls run in the calling thread.
        backend: Where executors run. The default is FLAME_BACKEND, or else "local".
        address: A cluster's address, for a back end that needs one. The default is FLAME_ADDRESS.
        resources: What this machine has of named resources, such as `{"licence": 2}`.
        isolated: Build an environment with uv even if this interpreter would do.
    """

    _most_workers = MAX_WORKERS
    """Bounds the default number of executors."""

    def __init__(
        self,
        name: str = "flame",
        fail_if_exists: bool = False,
        dependencies: Sequence[str] | None = None,
        python_version: str | None = None,
        *,
        workers: int | None = None,
        backend: str | None = None,
        address: str | None = None,
        resources: Mapping[str, float] | None = None,
        isolated: bool = False,
    ) -> None:
        workers = _choose_workers(workers)
        _check_arguments(name, dependencies, python_version)
        check_amounts(resources or {})
        self.name = name
        self._process = os.getpid()
        self._services: weakref.WeakSet[RunnerService] = weakref.WeakSet()
        self._dispatch: Dispatch = InlineDispatcher()
        with _opening:
            if fail_if_exists and any(runner.name == name for runner in _open):
                raise FlameError(
                    FlameErrorCode.ALREADY_EXISTS,
                    f"A Runner named {name!r} is already open. Close it, or choose another name.",
                )
            _open.append(self)
        try:
            self._start(workers, backend, address, dependencies or (), resources or {}, isolated)
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> int:
        """How many executors share the calls of functions and classes."""
        return self._dispatch.workers

    def service(
        self,
        obj: Any,
        autoscale: bool | None = None,
        warmup: int = 0,
        resreq: ResourceRequirement | str | None = None,
        *,
        timeout: float | None = None,
        retries: int = 3,
    ) -> RunnerService:
        """Pickles a function, class or instance now, to be called on executors.

        Args:
            autoscale: False gives the service `max(warmup, 1)` executors of its own.
            resreq: What each of its executors reserves.
            timeout: Seconds that one call may run before its executor is stopped.
            retries: How often a call is tried again when its executor dies.
        """
        self._check_open()
        service = describe(obj, autoscale, warmup, resreq, timeout, retries)
        self._dispatch.add(service)
        handle = RunnerService(obj, service, self._dispatch)
        self._services.add(handle)
        return handle

    def submit(
        self,
        target: RunnerService | Method,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        affinity: Hashable = None,
        label: str | None = None,
    ) -> ObjectFuture:
        """`target(*args, **kwargs)`, for a service or one of its methods, with options.

        Args:
            affinity: Calls with equal keys go to the same executor while it lives.
            label: Names the call in errors and reports.
        """
        if not isinstance(target, RunnerService | Method):
            raise TypeError(f"Expected a service, not {target!r}. Pass it to service() first.")
        hash(affinity)
        if isinstance(target, Method):
            return target.service._submit(target.name, args, kwargs or {}, affinity, label)
        return target._submit(None, args, kwargs or {}, affinity, label)

    def map(
        self, function: Callable[..., Any], *iterables: Iterable[Any], buffersize: int | None = None
    ) -> Generator[Any, None, None]:
        """As the built-in `map`, on executors: lazy, in order, and with an error at its item.

        An error, or closing or dropping the result, cancels the calls that are left.

        Args:
            function: A service, a method of one, or any other callable, which is pickled now.
            buffersize: The most calls that are submitted but not yet yielded. The default is four
                for each worker.
        """
        self._check_open()
        _check_map_arguments(function, iterables, buffersize)
        rows = zip(*iterables, strict=False)
        own_service: RunnerService | None = None
        if isinstance(function, RunnerService | Method):
            target = function
        elif isinstance(function, type):  # It is to be called for each item, not built once.
            target = own_service = self.service(functools.partial(function))
        else:
            target = own_service = self.service(function)
        if isinstance(target, Method):
            service, name = target.service, f"{target.service._service.name}.{target.name}"
        else:
            service, name = target, target._service.name

        def submit(index: int, row: tuple[Any, ...]) -> ObjectFuture:
            return self.submit(target, row, label=f"{name} (item {index})")

        def clean_up() -> None:
            if own_service:
                own_service.close()

        results = results_in_order(submit, rows, buffersize, service._dispatch, clean_up)
        next(results)
        return results

    def get(self, futures: Iterable[ObjectFuture], timeout: float | None = None) -> list[Any]:
        """The values, in order. The first call to fail raises, without waiting for the rest."""
        futures = as_list(futures)
        self.wait(futures, timeout)
        return [future.get() for future in futures]

    def ref(self, futures: Iterable[ObjectFuture]) -> list[ObjectRef]:
        futures = as_list(futures)
        self.wait(futures)
        return [future.ref() for future in futures]

    def wait(self, futures: Iterable[ObjectFuture], timeout: float | None = None) -> None:
        for future in self.select(futures, timeout):
            future.wait()

    def select(
        self, futures: Iterable[ObjectFuture], timeout: float | None = None
    ) -> ObjectFutureIterator:
        """Yields the futures as they end."""
        return ObjectFutureIterator(futures, timeout)

    def put_object(self, obj: Any) -> ObjectRef:
        """Stores `obj` until no ref to it is left. Each executor fetches it once."""
        self._check_open()
        return store_blob(blobs.dump(obj, "the object"))

    def close(self) -> None:
        """Cancels unfinished calls and ends the executors. Finished futures keep their values."""
        if self._process != os.getpid():
            return
        for service in list(self._services):
            service._closed = True
        self._dispatch.close()
        with _opening:
            if self in _open:
                _open.remove(self)
                if all(runner.name != self.name for runner in _open):
                    DRIVER_STORE.release_named(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Runner stays in the driver")

    def _start(
        self,
        workers: int | None,
        backend: str | None,
        address: str | None,
        dependencies: Sequence[str],
        resources: Mapping[str, float],
        isolated: bool,
    ) -> None:
        if workers == 0 and backend is None:
            return
        if on_executor():
            raise FlameError(
                FlameErrorCode.INVALID_STATE,
                "A task cannot open a Runner with executors of its own. Submit the work from the "
                "driver, or pass workers=0 to run it inside the task.",
            )
        # Executors import this module too, and have neither need of these nor their packages.
        from flame_runner.backends import find_backend
        from flame_runner.dispatch import Dispatcher
        from flame_runner.provision.job import Job
        from flame_runner.provision.project import find_project

        kind = find_backend(backend or os.environ.get("FLAME_BACKEND") or "local")
        if workers != 0:
            job = Job.of(find_project(), dependencies, isolated)
            chosen = kind(job, address or os.environ.get("FLAME_ADDRESS"), resources)
            self._dispatch = Dispatcher(chosen, workers, self._most_workers, job.explain)
            # The last handler runs first, and a back end's library may just have added its own.
            atexit.unregister(_close_all)
            atexit.register(_close_all)

    def _check_open(self) -> None:
        if self not in _open or self._process != os.getpid():
            raise FlameError(
                FlameErrorCode.INVALID_STATE,
                f"The Runner {self.name!r} is closed, or was opened before a fork. Open a new one.",
            )


def _choose_workers(workers: int | None) -> int | None:
    source, value = "workers", workers
    if workers is None and (text := os.environ.get("FLAME_WORKERS")):
        source, value = "FLAME_WORKERS", int(text) if text.strip().isdecimal() else text  # type: ignore[assignment]
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = int(value)
    if value is not None and (type(value) is not int or not 0 <= value <= MAX_WORKERS):
        raise SetupError(f"{source} must be a whole number from 0 to {MAX_WORKERS}, not {value!r}.")
    return value


def _check_arguments(name: str, dependencies: Sequence[str] | None, python: str | None) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise SetupError(f"A Runner's name must be text without a slash, not {name!r}.")
    if isinstance(dependencies, str) or not all(isinstance(d, str) for d in dependencies or ()):
        raise SetupError(f'dependencies must be a list such as ["scipy"], not {dependencies!r}.')
    ours = "{}.{}".format(*sys.version_info)
    if python is not None and str(python).split(".")[:2] != ours.split("."):
        raise SetupError(
            f"python_version is {python}, but the driver runs Python {ours}, and pickled code "
            f"runs only on its own minor version. Start the driver with Python {python}."
        )


def _check_map_arguments(function: object, iterables: Sequence[object], buffersize: object) -> None:
    if not callable(function):
        raise TypeError(
            f"map needs a function, a service or a service's method, not {function!r:.80}."
        )
    if not iterables:
        raise TypeError("map needs at least one iterable, as in map(function, items).")
    if buffersize is None:
        return
    if not isinstance(buffersize, numbers.Integral):
        raise TypeError(f"buffersize must be a whole number or None, not {buffersize!r}.")
    if int(buffersize) < 1:
        raise ValueError(f"buffersize must be 1 or more, not {buffersize!r}.")


@atexit.register
def _close_all() -> None:
    for runner in list(_open):
        runner.close()
