"""Finds the places that state a project's requirements. What they mean is uv's to say."""

import functools
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flame_runner.errors import SetupError
from flame_runner.provision.indexes import digest, redact
from flame_runner.provision.project import Project
from flame_runner.provision.references import (
    References,
    Table,
    local_path,
    name_of,
    parse_toml,
    read_lines,
    read_toml,
    section,
)

_SCRIPT_BLOCK = re.compile(r"^# /// script\s*$\n((?:^#(?: .*)?$\n)+?)^# ///\s*$", re.MULTILINE)
_NAME_AND_VERSION = re.compile(
    r"[a-z\d]([\w.-]*[a-z\d])? v?\d+([.!]\d+|[-_.]?(a|b|rc|alpha|beta|post|dev)\d*)*(\+[\w.]+)?",
    re.IGNORECASE | re.ASCII,
)
_PATH_SETTINGS = ("path", "url", "find-links", "index-url", "extra-index-url")


@dataclass
class Requirements:
    """The inputs of one uv command."""

    folder: Path
    """Where uv runs, and so finds the project's settings."""
    lines: list[str]
    """Of a requirements file."""
    has_pyproject: bool
    """Whether the folder's pyproject.toml is an input."""
    generated: str
    """A pyproject.toml for what `uv pip` cannot read where it stands, or else empty."""
    excluded: list[str]
    """Packages whose code is on the import path already."""
    references: References
    about: list[str]

    @property
    def is_empty(self) -> bool:
        return not (self.lines or self.has_pyproject or self.generated)

    @functools.cached_property
    def digest(self) -> str:
        """Of all that the project contributes to an environment, less credentials."""
        texts = [*self.lines, self.generated, *self.excluded, *self.references.contents()]
        return digest(redact(os.path.expandvars(text)) for text in texts)


def gather(project: Project, dependencies: Iterable[str] = ()) -> Requirements:
    folder = project.root or Path.cwd()
    references = References(folder)
    found = Requirements(folder, [], False, "", ["flame-rl"], references, [])
    tables: list[tuple[Path, Table]] = []
    if project.script and (block := _script_block(project.script)):
        tables.append((project.script, {"project": block, "tool": block.get("tool", {})}))
    if project.root and (pyproject := folder / "pyproject.toml").is_file():
        table = read_toml(pyproject)
        if _add_pyproject(found, pyproject, table):
            tables.append((pyproject, table))
    own_lines = len(references.lines)
    if project.root and (path := folder / "requirements.txt").is_file():
        _add_requirements_file(found, path)
    _add_generated(found, tables)
    _add_lines(found, dependencies, Path.cwd())
    # Named anywhere but in its pyproject.toml, the project's name means a package of that name.
    named = set(map(name_of, references.lines[own_lines:]))
    found.excluded[1:] = [name for name in found.excluded[1:] if name not in named]
    return found


def _script_block(script: Path) -> Table:
    match = _SCRIPT_BLOCK.search("\n".join(read_lines(script)) + "\n")
    return parse_toml(re.sub(r"(?m)^# ?", "", match[1]), script) if match else {}


def _dependencies(table: Table, path: Path) -> list[str]:
    lines = section(table, "project", path).get("dependencies", [])
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise SetupError(f'In {path}, dependencies must be a list of text, such as ["scipy"].')
    return lines


def _add_pyproject(found: Requirements, path: Path, table: Table) -> bool:
    """Returns whether `uv pip` would misread the file, or refuse a path, name or version in it."""
    lines, project = _dependencies(table, path), section(table, "project", path)
    dynamic = project.get("dynamic", ())
    identity = f"{project.get('name', '')} {0 if 'version' in dynamic else project.get('version')}"
    if not _NAME_AND_VERSION.fullmatch(identity) or any(map(_path_of_line, lines)):
        return True
    if "no-sources" in repr(found.references.settings):  # `uv pip` obeys that; `uv sync` does not.
        return True
    found.excluded.append(name_of(str(project["name"])))
    found.references.add_pyproject(path, table)
    if "dependencies" in dynamic or any(name_of(line) != "flame-rl" for line in lines):
        found.has_pyproject = True
        found.about.append(path.name)
    return False


def _add_requirements_file(found: Requirements, path: Path) -> None:
    found.references.add_file(path)
    written, lines = read_lines(path), []
    for line in written:
        if local_path(line, path.parent) == path.parent and not re.match(r"\s*--?[fci]", line):
            continue  # `-e .` would build the project, which goes on the import path as it is.
        match = _path_of_line(line.partition(" #")[0])
        if match and re.match(r"['\"~]|\w.* ", match["path"]):  # uv takes these only as URLs.
            line = _with_url(match, path.parent)
            found.references.add_line(line, path.parent)
        lines.append(line)
    if any(re.match(r"\s*[^\s#]", line) and name_of(line) != "flame-rl" for line in lines):
        found.lines += [f"-r {path.name}"] if lines == written else lines
        found.about.append(path.name)


def _add_generated(found: Requirements, tables: list[tuple[Path, Table]]) -> None:
    """`uv pip` ignores a script's sources and indexes, but follows them in a pyproject.toml."""
    named: list[str] = []
    settings: Table = {}
    sources: Table = {}
    for path, table in tables:
        lines, own = _dependencies(table, path), section(table, "tool.uv", path)
        _add_lines(found, filter(_path_of_line, lines), path.parent)
        lines = [line for line in lines if not _path_of_line(line)]
        found.references.add_pyproject(path, table | {"project": {"dependencies": lines}})
        if lines := [line for line in lines if name_of(line) != "flame-rl"]:
            named += lines
            found.about.append(path.name)
        wanted = set(map(name_of, lines))
        used = {k: v for k, v in section(own, "sources", path).items() if name_of(k) in wanted}
        sources = _anchored(used, path.parent) | sources
        if path.name != "pyproject.toml":  # That one is among the project's settings.
            settings = _anchored(own, path.parent)
    if not named:
        return
    for path, own in found.references.settings.items():
        settings = _merged(settings, _anchored(own, path.parent))
    settings.pop("workspace", None)
    settings["pip"] = {k: v for k, v in settings.get("pip", {}).items() if "no-sources" not in k}
    project = {"name": "your-program", "version": "0", "dependencies": named}
    tool = {"uv": settings | {"sources": sources}}
    found.generated = f"project = {_toml(project)}\ntool = {_toml(tool)}\n"


def _add_lines(found: Requirements, lines: Iterable[str], folder: Path) -> None:
    """Paths in these lines are relative to `folder`, which is not where uv runs."""
    for line in filter(None, map(str.strip, lines)):
        line = _with_url(match, folder) if (match := _path_of_line(line)) else line
        found.references.add_line(line, folder)
        if name_of(line) != "flame-rl":
            found.lines.append(line)
            found.about.append(line)


def _path_of_line(line: str) -> re.Match[str] | None:
    match = re.fullmatch(
        r"\s*(?P<before>--?[\w-]+[\s=]+|[\w.\[\], -]+@\s*|)(?P<path>[^:;#]+?)"
        r"(?P<extras>\[[\w, -]+\])?\s*(?P<marker>;.*)?",
        line,
    )
    is_path = match and re.search(r"^['\"]?[.~]|/|\.(whl|tar\.gz|zip)['\"]?$", match["path"])
    return match if is_path else None


def _with_url(line: re.Match[str], folder: Path) -> str:
    path = (folder / os.path.expanduser(os.path.expandvars(line["path"].strip("'\"")))).resolve()
    if not path.exists():
        raise SetupError(f"The requirement {line[0]!r} names {path}, which does not exist.")
    marker = f" {line['marker']}" if line["marker"] else ""
    return f"{line['before']}{path.as_uri()}{line['extras'] or ''}{marker}"


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """uv's settings, with their paths made absolute."""
    if isinstance(value, dict):
        return {name: _anchored(part, folder, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_anchored(part, folder, key) for part in value]
    is_path = key in _PATH_SETTINGS and isinstance(value, str) and "://" not in value
    return os.path.normpath(folder / value) if is_path else value


def _merged(first: Any, second: Any) -> Any:
    """As uv merges its levels of settings: lists are joined, and otherwise the first wins."""
    if isinstance(first, dict) and isinstance(second, dict):
        both = {key: _merged(first[key], second[key]) for key in first if key in second}
        return second | first | both
    if isinstance(first, list) and isinstance(second, list):
        return first + [item for item in second if item not in first]
    return first


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
