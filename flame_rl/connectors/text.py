"""Connectors as text, such as `FrameStack(4)` or `my_module:Blur(radius=2)`."""

from flame_rl import connectors
from flame_rl.connectors.base import Connector
from flame_rl.errors import InputError
from flame_rl.naming import calls, imports
from flame_sdk.internal import suggest


def to_text(connector: Connector) -> str:
    """Text that `from_text` builds it from, or its name in angle brackets if there is none."""
    kind = type(connector)
    built_in = getattr(connectors, kind.__name__, None) is kind
    path = kind.__name__ if built_in else imports.path_of(kind)
    text = calls.to_text(path, *connector._arguments)
    is_readable = imports.is_importable(path) and calls.arguments_in(text)
    return text if is_readable else f"<{kind.__name__}>"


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
        return calls.arguments_in(first) == calls.arguments_in(second)
    ours, theirs = (vars(from_text(t)) | {"_arguments": None} for t in (first, second))
    return ours == theirs


def from_text(text: str) -> Connector:
    name = calls.name_in(text)
    if not needs_import(text) and name not in connectors.__all__:
        raise InputError(f"There is no connector {name!r}. {suggest(name, connectors.__all__)}")
    kind = imports.find(name) if needs_import(text) else getattr(connectors, name)
    arguments = calls.arguments_in(text)
    if not (isinstance(kind, type) and issubclass(kind, Connector) and arguments):
        raise InputError(f"{text!r} is not a connector with plain arguments, like FrameStack(4).")
    try:
        return kind(*arguments[0], **arguments[1])
    except TypeError as error:
        raise InputError(f"Cannot build {text}: {error}.") from None
