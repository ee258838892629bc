"""Finds code by name: a user's `module:name`, and optional packages."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from types import ModuleType
from typing import Any

from flame_rl.errors import InputError
from flame_sdk.internal import suggest


def path_of(code: Any) -> str:
    """`module:name`, or a description in angle brackets if another process could not import it."""
    module, name = getattr(code, "__module__", None), getattr(code, "__qualname__", None)
    if module and name and module != "__main__":
        try:
            if functools.reduce(getattr, name.split("."), sys.modules[module]) is code:
                return f"{module}:{name}"
        except (KeyError, AttributeError):
            pass
    return f"<{getattr(code, '__name__', type(code).__name__).strip('<>')}>"


def is_importable(path: str) -> bool:
    return not path.startswith("<")


def import_module(name: str) -> ModuleType:
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is not a module's name. For envs/maze.py, write envs.maze.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and an import inside it failed.
        raise InputError(
            f"There is no module {name!r}. Run from the folder that holds it, or install it."
        ) from None


def find(path: str) -> Any:
    """The object that `module:name` names."""
    module, colon, name = path.partition(":")
    if not colon:
        raise InputError(f"Expected an import path such as my_module:my_function, not {path!r}.")
    found = import_module(module)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in vars(found).items() if callable(value)]
            raise InputError(f"{module} has no {name!r}. {suggest(part, known) if known else ''}")
        found = getattr(found, part)
    return found


def check_stored(path: str, file: object, allow_imports: bool, remedy: str) -> None:
    """Comes before any import that a stored file asks for, since an import runs code."""
    if not is_importable(path):
        raise InputError(f"{file} needs {path}, which has no import path. {remedy}.")
    if not allow_imports:
        raise InputError(
            f"{file} needs {path}. {remedy}, or if you trust the file, pass allow_imports=True "
            "(--allow-imports)."
        )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Names the extra that installs a missing package. It imports nothing, so it is quick."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f'{purpose} needs {module}. Run: pip install "flame-rl[{extra}]"')


def find_function(name: str, given: Any, *parameters: str) -> Any:
    """A function or its import path, checked to take these parameters. None stays None."""
    function = find(given) if isinstance(given, str) else given
    try:
        if function is not None:
            with contextlib.suppress(ValueError):  # Native code has no signature.
                inspect.signature(function).bind(*parameters)
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("it yields or is async")
    except TypeError as error:
        raise InputError(
            f"{name} must be a plain function of ({', '.join(parameters)}), but for "
            f"{path_of(function)}: {error}."
        ) from None
    return function
