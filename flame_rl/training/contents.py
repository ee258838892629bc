"""Fingerprints of the code and the files that a run is made from, since a name can be reused."""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flame_rl.envs.physics.models import ModelSource
from flame_rl.envs.spec import builder_of
from flame_rl.naming import calls, imports, syntax
from flame_rl.spaces.infos import flattened

_MODELS = (".xml", ".mjcf", ".urdf")
_INPUTS = (*_MODELS, ".npy", ".npz", ".parquet", ".h5")
"""A file of another kind that code names may as well be one that it writes."""
_OUTPUT_WORDS = {"log", "logs", "out", "output", "save", "record", "monitor", "cache"}
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    Path(__file__).parents[1],
)


def of_code(code: Any) -> str:
    """Of a user's functions and classes, with those and the constants that they name.

    Comments, docstrings and layout do not count. It is empty for a library's, or with no source.
    """
    parts = list(_sources(code, set()))
    return digest("\n".join(parts)) if parts else ""


def of_env(env: Any) -> str:
    return of_code(builder_of(env, may_import=False))


def files_in(kwargs: Mapping[str, Any]) -> dict[str, str]:
    """The fingerprint of each file that an env's arguments name, by its path."""
    found = {}
    for key, value in flattened(kwargs, ""):
        if not _OUTPUT_WORDS.intersection(re.split(r"[\W_]", key.lower())):
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, str | os.PathLike) and os.path.isfile(os.path.expanduser(item)):
                    found[os.fspath(item)] = of_file(Path(item).expanduser())
    return found


def of_file(path: Path) -> str:
    """A model's includes and meshes count too."""
    return _of_files([path.resolve()], [])


def of_model(source: ModelSource) -> str:
    if not source.text:
        return of_file(source.path)
    folders = [Path(source.folder or "")]
    return digest(source.text + _of_files(_files_named(source.text, folders[0], folders), folders))


def _files_named(text: str, beside: Path, folders: list[Path]) -> list[Path]:
    """Where each file that a model's text names may be. It adds to the `folders` of assets."""
    folders += [
        beside / x for x in re.findall(r"""(?:asset|mesh|texture)dir=["'](.*?)["']""", text)
    ]
    names = re.findall(r"""\bfile(?:name)?=["'](.*?)["']""", text)
    return [(folder / name).resolve() for name in names for folder in (beside, *folders)]


def _of_files(paths: list[Path], folders: list[Path]) -> str:
    found, paths = [], list(dict.fromkeys(paths))
    for each in paths:
        with contextlib.suppress(OSError), each.open("rb") as file:
            found.append(hashlib.file_digest(file, "sha256").hexdigest())
            text = each.read_text(errors="replace") if each.suffix.lower() in _MODELS else ""
            folders += [each.parent] if text else []
            paths.extend(x for x in _files_named(text, each.parent, folders) if x not in paths)
    return digest(" ".join(found))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _sources(code: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(code, list | tuple):
        yield from (part for each in code for part in _sources(each, seen))
    elif isinstance(code, functools.partial):
        yield from _sources(code.func, seen)
    elif isinstance(code, str) and ":" in (path := calls.name_in(code)):
        if path.partition(":")[0] in sys.modules:
            yield from _sources(imports.find(path), seen)
    elif (inspect.isclass(code) or inspect.isfunction(code)) and id(code) not in seen:
        seen.add(id(code))
        if tree := _tree_of(code):
            yield ast.unparse(tree)
            yield from _named_in(tree, vars(sys.modules[code.__module__]), seen)


def _tree_of(code: Any) -> ast.AST | None:
    """Without its docstrings. A lambda has no lines of its own."""
    try:
        file = Path(inspect.getfile(code))
        if code.__name__ == "<lambda>" or any(file.is_relative_to(str(x)) for x in _LIBRARIES):
            return None
        with syntax.uninterrupted():
            tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return tree if code.__module__ in sys.modules else None


def _named_in(tree: ast.AST, module: dict[str, Any], seen: set[int]) -> Iterator[str]:
    for node in ast.walk(tree):
        value: Any = node.value if isinstance(node, ast.Constant) else None
        if isinstance(node, ast.Name) and not node.id.startswith("__"):
            value = module.get(node.id)
            if isinstance(value, int | float) and node.id.isupper() and "SEED" not in node.id:
                yield f"{node.id} = {value}"
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = module.get(node.value.id)
            value = vars(owner).get(node.attr) if inspect.ismodule(owner) else None
        if callable(value):
            yield from _sources(value, seen)
        elif isinstance(value, str | Path) and os.fspath(value).lower().endswith(_INPUTS):
            beside = Path(module.get("__file__") or "").parent / value
            yield from [of_file(path) for path in (Path(value), beside) if os.path.isfile(path)][:1]
