"""Run functions, classes and instances on executors. The names follow Flame's Python SDK."""

from flame_runner.errors import (
    CallTimeoutError,
    CancelledError,
    ExecutorLostError,
    FlameError,
    FlameErrorCode,
    SetupError,
    TaskError,
)
from flame_runner.resources import ResourceRequirement
from flame_sdk.core import ObjectRef, get_object, patch_object, put_object, update_object
from flame_sdk.runner import ObjectFuture, ObjectFutureIterator, Runner, RunnerService

__all__ = [
    "CallTimeoutError",
    "CancelledError",
    "ExecutorLostError",
    "FlameError",
    "FlameErrorCode",
    "ObjectFuture",
    "ObjectFutureIterator",
    "ObjectRef",
    "ResourceRequirement",
    "Runner",
    "RunnerService",
    "SetupError",
    "TaskError",
    "get_object",
    "patch_object",
    "put_object",
    "update_object",
]
