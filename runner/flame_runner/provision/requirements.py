"""Gathers a project's requirements from every place that may state them."""

import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flame_runner.errors import SetupError
from flame_runner.provision.project import Project

_INLINE_METADATA = re.compile(r"^# /// script\s*$\n((?:^#(?: .*)?$\n)+?)^# ///\s*$", re.MULTILINE)
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


def gather(project: Project, dependencies: Iterable[str] = ()) -> list[str]:
    """Lines for a requirements file, with every path made absolute."""
    lines: list[str] = []
    if root := project.root:
        if (pyproject := root / "pyproject.toml").is_file():
            table = _toml(_text(pyproject), pyproject)
            lines += _declared(_section(table, "project", pyproject), table, pyproject)
        if (root / "requirements.txt").is_file():
            lines += _requirements_file(root / "requirements.txt", frozenset())
    if project.script and (match := _INLINE_METADATA.search(_text(project.script))):
        table = _toml(re.sub(r"(?m)^# ?", "", match[1]), project.script)
        lines += _declared(table, table, project.script)
    lines += [_absolute(line.strip(), Path.cwd()) for line in dependencies]
    return list(dict.fromkeys(filter(None, lines)))


def name_of(line: str) -> str:
    """The canonical name that a requirement starts with, if any."""
    match = _NAME.match(line)
    return re.sub(r"[-_.]+", "-", match[0]).lower() if match else ""


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    # PowerShell's `pip freeze >` writes UTF-16.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"The TOML in {path} is not valid: {error}.") from None


def _section(table: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    for key in name.split("."):
        inner = table.get(key, {})
        if not isinstance(inner, dict):
            raise SetupError(f"In {path}, {key} must be a table, as in [{name}].")
        table = inner
    return table


def _declared(section: dict[str, Any], table: dict[str, Any], path: Path) -> Iterator[str]:
    dependencies = section.get("dependencies", [])
    if not isinstance(dependencies, list) or not all(isinstance(d, str) for d in dependencies):
        raise SetupError(f'In {path}, dependencies must be a list of text, such as ["scipy"].')
    sources = _section(table, "tool.uv.sources", path)
    sources = {name_of(name): source for name, source in sources.items()}
    for line in dependencies:
        source = sources.get(name_of(line))
        if isinstance(source, dict) and (url := _source_url(source, path.parent)):
            requirement, _, marker = line.partition(";")
            named = re.split(r"[\s<>=!~(@]", requirement.strip())[0]
            yield f"{named} @ {url}" + (f" ; {marker}" if marker else "")
        else:
            yield _absolute(line.strip(), path.parent)


def _source_url(source: dict[str, Any], folder: Path) -> str | None:
    if "path" in source:
        return str((folder / source["path"]).resolve().as_uri())
    if "git" in source:
        revision = source.get("rev") or source.get("tag") or source.get("branch")
        url = "git+" + source["git"].removeprefix("git+") + (f"@{revision}" if revision else "")
        inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return f"{url}{inside}"
    return source.get("url")


def _requirements_file(path: Path, including: frozenset[Path]) -> Iterator[str]:
    if path in including:
        return
    for raw in _text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip()
        option = _OPTION.fullmatch(line)
        if option and option[1] in ("-r", "--requirement"):
            included = (path.parent / _unquote(option[2])).resolve()
            yield from _requirements_file(included, including | {path})
        # The project itself goes on the import path, and is never built.
        elif (line := _absolute(line, path.parent)).split("[")[0] != path.parent.as_uri():
            yield line


def _unquote(text: str) -> str:
    return shlex.split(text)[0] if re.fullmatch(r"(['\"]).+\1", text) else text


def _absolute(line: str, folder: Path) -> str:
    """Turns a local path into a file URL, which holds no spaces and means the same anywhere."""
    if option := _OPTION.fullmatch(line):
        flag, value = option[1], _unquote(option[2])
        if flag in ("-e", "--editable"):
            return _absolute(value, folder)
        if flag in ("-f", "--find-links", "-c", "--constraint") and "://" not in value:
            return f"{flag} {(folder / value).expanduser().resolve().as_uri()}"
        return line
    parts = re.fullmatch(r"([\w.\[\], -]+@\s*)?(.+?)(\[[\w, -]+\])?(\s*;.*)?", line)
    if parts and "://" not in parts[2]:
        location = _unquote(parts[2])
        if location.startswith((".", "/", "~")) or "/" in location or location.endswith(_ARCHIVES):
            url = (folder / Path(location).expanduser()).resolve().as_uri()
            marker = f" {parts[4].strip()}" if parts[4] else ""
            return f"{parts[1] or ''}{url}{parts[3] or ''}{marker}"
    return line
