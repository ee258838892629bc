"""The errors of training and collection. Each is a FlameError, whose message stands alone."""

import re

from flame_sdk import FlameError, FlameErrorCode


class InputError(FlameError, ValueError):
    """An argument, a setting or a stored file cannot be used."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INVALID_ARGUMENT, message)


class ContractError(FlameError):
    """An env, a collection loop, a network or an algorithm did what it may not."""

    def __init__(self, message: str) -> None:
        super().__init__(FlameErrorCode.INVALID_STATE, message)


class EnvFailure(Exception):
    """An env raised, hung, died or blew up. Its episode is cut, and a reset starts afresh."""


def is_out_of_memory(error: BaseException) -> bool:
    """As torch, Warp and JAX each say it."""
    words = "can't allocate memory|out of memory|bad_alloc|failed to allocate"
    is_said = isinstance(error, RuntimeError) and re.search(words, str(error), re.IGNORECASE)
    return bool(is_said) or isinstance(error, MemoryError)
