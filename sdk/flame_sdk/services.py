"""A function, class or instance that has been sent to executors, and the calls made on it."""

import functools
import inspect
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

from flame_runner import blobs
from flame_runner.calls import Call, ExecutorId, Service
from flame_runner.errors import FlameError, FlameErrorCode, suggest
from flame_runner.resources import ResourceRequirement
from flame_sdk.futures import Dispatch, ObjectFuture, as_seconds


class RunnerService:
    """Call it, or a method of it, to get an ObjectFuture. Made by `Runner.service`."""

    def __init__(self, obj: Any, service: Service, dispatch: Dispatch) -> None:
        self._service = service
        self._dispatch = dispatch
        self._closed = False
        self._process = os.getpid()
        kind = obj if isinstance(obj, type) else type(obj)
        self._callable = any("__call__" in vars(base) for base in kind.__mro__)
        self._methods = {
            name
            for name in dir(kind)
            if name[0] != "_" and inspect.isroutine(getattr(kind, name, None))
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> ObjectFuture:
        return self._submit(None, args, kwargs)

    def __getattr__(self, name: str) -> "Method":
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._methods:
            hint = suggest(name, self._methods) if self._methods else "Call the service itself."
            raise AttributeError(f"{self._service.name} has no public method {name!r}. {hint}")
        return Method(self, name)

    def close(self) -> None:
        """Cancels the unfinished calls, and frees the state and executors of this service."""
        if not self._closed:
            self._closed = True
            self._dispatch.remove(self._service)

    def __repr__(self) -> str:
        return f"<RunnerService of {self._service.name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("only the driver can call a service; pass the call's future instead")

    def _submit(
        self,
        method: str | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        affinity: Hashable = None,
        label: str | None = None,
    ) -> ObjectFuture:
        name = self._service.name
        if self._closed:
            raise FlameError(
                FlameErrorCode.INVALID_STATE,
                f"The service {name}, or its Runner, is closed. Call it inside the `with` block.",
            )
        if self._process != os.getpid():  # The dispatch thread did not come along.
            raise FlameError(
                FlameErrorCode.INVALID_STATE,
                f"The service {name} was made before a fork. Open a Runner in this process.",
            )
        if method is None and not self._callable:
            methods = ", ".join(sorted(self._methods))
            raise TypeError(f"{name} is not callable. Call one of its methods: {methods}.")
        args, kwargs = list(args), dict(kwargs)
        inputs: dict[int | str, Call] = {}
        for position, value in enumerate(args):
            if isinstance(value, ObjectFuture):
                inputs[position], args[position] = value._call, None
        for keyword, value in kwargs.items():
            if isinstance(value, ObjectFuture):
                inputs[keyword], kwargs[keyword] = value._call, None
        try:
            arguments = blobs.dump((args, kwargs), "arguments")
        except FlameError:
            for key, value in [*enumerate(args), *kwargs.items()]:  # Again, for a better name.
                blobs.dump(value, f"{name}'s argument {key}")
            raise
        call = Call(self._service, method, arguments, inputs, affinity, label)
        self._dispatch.submit(call)
        return ObjectFuture(call, self._dispatch)


class Method:
    """One method of a service."""

    def __init__(self, service: RunnerService, name: str) -> None:
        self.service = service
        self.name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> ObjectFuture:
        return self.service._submit(self.name, args, kwargs)


def ready_executors(service: RunnerService) -> list[ExecutorId]:
    """Those that are up now. With no executors, this process is the one."""
    return service._dispatch.ready(service._service)


def describe(
    obj: Any,
    autoscale: bool | None,
    warmup: int,
    resreq: ResourceRequirement | str | None,
    timeout: float | None,
    retries: int,
) -> Service:
    """Checks the arguments of `Runner.service`, and pickles the object as it is now."""
    for argument, value in (("warmup", warmup), ("retries", retries)):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{argument} must be a whole number, 0 or more, not {value!r}.")
    if as_seconds(timeout) == 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
    if isinstance(resreq, str):
        resreq = ResourceRequirement.from_string(resreq)
    if not isinstance(resreq, ResourceRequirement | None):
        raise ValueError(f"resreq must be a ResourceRequirement, not {resreq!r}.")
    is_class, is_instance = isinstance(obj, type), not callable(obj)
    if is_instance and (autoscale or warmup > 1):
        raise ValueError(
            "Instance services are always fixed to one executor, which holds their state. "
            "Leave out autoscale and warmup, or pass the class to have one on each executor."
        )
    fixed = is_instance or autoscale is False
    named = obj.func if isinstance(obj, functools.partial) else obj
    name = getattr(named, "__name__", type(named).__name__)
    return Service(
        name=name,
        blob=blobs.dump(obj, name),
        needs=resreq._amounts() if resreq else {},
        executors=max(warmup, 1) if fixed else None,
        stateful=is_instance or (is_class and fixed),
        warmup=warmup,
        timeout=as_seconds(timeout),
        retries=retries,
    )
