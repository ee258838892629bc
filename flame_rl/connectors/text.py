"""Connectors as text, such as `FrameStack(4)` or `my_module:Blur(radius=2)`."""

import ast

import numpy as np

from flame_rl import connectors, imports
from flame_rl.connectors.base import Connector
from flame_rl.errors import InputError
from flame_sdk.internal import suggest


def to_text(connector: Connector) -> str:
    """Text that `from_text` builds it from, or its name in angle brackets if there is none."""
    kind = type(connector)
    built_in = getattr(connectors, kind.__name__, None) is kind
    path = kind.__name__ if built_in else imports.path_of(kind)
    args, kwargs = connector._arguments
    shown = [*map(_literal, args), *(f"{key}={_literal(value)}" for key, value in kwargs.items())]
    text = f"{path}({', '.join(shown)})"
    return text if imports.is_importable(path) and _arguments(text) else f"<{kind.__name__}>"


def needs_import(text: str) -> bool:
    return ":" in text.partition("(")[0]


def same(first: str, second: str) -> bool:
    """Whether two texts could be one connector, which may have moved to another module."""
    names = [
        t.strip("<>").partition("(")[0].rpartition(":")[2].rpartition(".")[2]
        for t in (first, second)
    ]
    if names[0] != names[1] or not all(map(imports.is_importable, (first, second))):
        return names[0] == names[1]
    if needs_import(first) or needs_import(second):
        return _arguments(first) == _arguments(second)
    ours, theirs = (vars(from_text(t)) | {"_arguments": None} for t in (first, second))
    return ours == theirs


def from_text(text: str) -> Connector:
    name = text.partition("(")[0].strip()
    if not needs_import(text) and name not in connectors.__all__:
        raise InputError(f"There is no connector {name!r}. {suggest(name, connectors.__all__)}")
    kind = imports.find(name) if needs_import(text) else getattr(connectors, name)
    arguments = _arguments(text)
    if not (isinstance(kind, type) and issubclass(kind, Connector) and arguments):
        raise InputError(f"{text!r} is not a connector with plain arguments, like FrameStack(4).")
    try:
        return kind(*arguments[0], **arguments[1])
    except TypeError as error:
        raise InputError(f"Cannot build {text}: {error}.") from None


def _literal(value: object) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    # 1e999 reads as infinity, which `inf` does not.
    return repr(float(value)).replace("inf", "1e999") if isinstance(value, float) else repr(value)


def _arguments(text: str) -> tuple[list[object], dict[str, object]] | None:
    try:
        call = ast.parse("f(" + (text.partition("(")[2] or ")"), mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return None
        keywords = {str(item.arg): ast.literal_eval(item.value) for item in call.keywords}
        return [ast.literal_eval(arg) for arg in call.args], keywords
    except (SyntaxError, ValueError):
        return None
