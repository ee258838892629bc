"""Calls as text, such as `FrameStack(4)` or `my_module:Blur(radius=2)`, and lists of those."""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from flame_rl.naming.syntax import parse_expression

_TOKENS = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)


def to_text(name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    shown = [*map(_literal, args), *(f"{key}={_literal(value)}" for key, value in kwargs.items())]
    return f"{name}({', '.join(shown)})"


def name_in(text: str) -> str:
    return text.partition("(")[0].strip()


def arguments_in(text: str) -> tuple[list[Any], dict[str, Any]] | None:
    """None unless they are all literals. A bare name has none."""
    try:
        call = parse_expression("f(" + (text.strip().partition("(")[2] or ")"))
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return None
        keywords = {str(item.arg): ast.literal_eval(item.value) for item in call.keywords}
        return [ast.literal_eval(arg) for arg in call.args], keywords
    except (SyntaxError, ValueError, TypeError):
        return None


def split(text: str) -> list[str]:
    """The calls between commas. The list may be in brackets, and each call in quotes."""
    items = _between_commas(text)
    is_bracketed = len(items) == 1 and text.lstrip().startswith("[") and items[0].endswith("]")
    return _between_commas(items[0][1:-1]) if is_bracketed else items


def _between_commas(text: str) -> list[str]:
    items, depth = [""], 0
    for token in _TOKENS.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            items.append("")
        elif len(token) > 1 and not depth:
            items[-1] += re.sub(r"""\\(["'\\])""", r"\1", token[1:-1])
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def _literal(value: object) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    # 1e999 reads as infinity, which `inf` does not.
    return repr(float(value)).replace("inf", "1e999") if isinstance(value, float) else repr(value)
