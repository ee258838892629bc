"""The errors of training and collection. Each is a FlameError, whose message stands alone."""

import importlib
from types import ModuleType

from flame_runner.errors import FlameError, FlameErrorCode


class InputError(FlameError, ValueError):
    """An argument, a setting or a stored file cannot be used."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INVALID_ARGUMENT, message)


class ContractError(FlameError):
    """An env, a collection loop, a network or an algorithm did what it may not."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INVALID_STATE, message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports a module that one of this project's extras brings, or says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module.partition('.')[0]} ({error}). In a checkout of flame-rl, run: "
            f'pip install ".[{extra}]"'
        ) from None
