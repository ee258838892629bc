"""The local files and packages that a project's requirements lead to.

No uv command lists them without an index, and they are needed before one is asked: an edit to any
of them calls for a new environment, and a remote node needs a copy of each. Nothing here chooses a
version or a source, so it is harmless to find one too many.
"""

import hashlib
import os
import re
import tomllib
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flame_runner.errors import SetupError
from flame_runner.provision.snapshot import take_snapshot

Table = dict[str, Any]

_LOCATION = re.compile(
    r"\s*(?P<option>(?:--[\w-]+|-\w)[\s=]*)?(?:[\w.\[\], -]+@\s*)?(?:file:(?://)?)?"
    r"(?P<path>[^#;]+?)(?:\[[\w, -]*\])?(?:\s+--.*|\s*[#;\\].*|\s*)"
)
_ARCHIVES = (".whl", ".gz", ".zip")


class References:
    """Starts with uv's settings in `folder` and above it, and grows with each `add_*`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lines: list[str] = []
        """Every requirement and option that was met."""
        self.files: dict[Path, str] = {}
        """The text files that uv reads, each with the part of it that counts."""
        self.packages: list[Path] = []
        """Source folders and archives."""
        self.settings: dict[Path, Table] = {}
        """uv's own, nearest first."""
        self.is_dynamic = False
        """Whether the project's build back end has to be asked for its dependencies."""
        for parent in (folder, *folder.parents):
            for path in (parent / "uv.toml", parent / "pyproject.toml"):
                if os.path.isfile(path) and (settings := _uv_settings(path)):
                    self.settings[path], self.files[path] = settings, repr(settings)

    @property
    def variables(self) -> dict[str, str]:
        """The values of each `${NAME}`."""
        names = re.findall(r"\$\{(\w+)\}", " ".join([*self.lines, *self.files.values()]))
        return {name: os.environ[name] for name in names if name in os.environ}

    def contents(self) -> Iterator[str]:
        yield from self.files.values()
        for package in self.packages:
            for name in files_of(package):
                yield f"{name} {hashlib.sha256((package / name).read_bytes()).hexdigest()}"

    def add_line(self, line: str, folder: Path) -> None:
        self.lines.append(line)
        # An included file is relative to the one that names it, and a package to where uv runs.
        for base in dict.fromkeys([folder, self.folder]):
            if path := local_path(line, base):
                self._add_path(path)

    def add_file(self, path: Path) -> None:
        if path not in self.files:
            lines = [line for line in read_lines(path) if not re.match(r"\s*(#|$)", line)]
            self.files[path] = "\n".join(lines)
            for line in lines:
                self.add_line(line, path.parent)

    def add_pyproject(self, path: Path, table: Table) -> None:
        project, settings = section(table, "project", path), section(table, "tool.uv", path)
        lines = list(_strings(project.get("dependencies")))
        is_dynamic = "dependencies" in project.get("dynamic", ())
        if path.parent in self.packages:
            lines += _strings(project.get("optional-dependencies"))
        self.files[path] = repr(table if is_dynamic else [lines, settings])
        for line in [*lines, *_strings(settings.get("override-dependencies"))]:
            self.add_line(line, path.parent)
        if is_dynamic and path.parent == self.folder:
            self.is_dynamic = True
            named = [text for text in _strings(table.get("tool")) if text.endswith((".txt", ".in"))]
            for name in ("setup.py", "setup.cfg", *named):
                self._add_path(path.parent / name)
        self._add_sources(
            set(map(name_of, lines)) | ({"*"} if is_dynamic else set()), path, settings
        )

    def _add_sources(self, wanted: set[str], path: Path, own: Table) -> None:
        """A workspace's root may give the source of any member's requirement."""
        wanted |= set(map(name_of, self.lines))
        for file, settings in (self.settings | {path: own}).items():
            for name, source in section(settings, "sources", file).items():
                if name_of(name) == "flame-rl" or not wanted & {"*", name_of(name)}:
                    continue
                for entry in source if isinstance(source, list) else [source]:
                    if isinstance(entry, dict) and "path" in entry:
                        self._add_path(Path(os.path.normpath(file.parent / str(entry["path"]))))
                    elif isinstance(entry, dict) and "workspace" in entry:
                        self._add_member(name_of(name))

    def _add_member(self, name: str) -> None:
        for file, settings in self.settings.items():
            if "workspace" not in settings:
                continue
            members = _strings(section(settings, "workspace", file).get("members"))
            patterns = ["pyproject.toml", *(f"{member}/pyproject.toml" for member in members)]
            for path in (path for pattern in patterns for path in file.parent.glob(pattern)):
                if _project_name(path) == name:
                    self._add_path(Path(os.path.normpath(path.parent)))

    def _add_path(self, path: Path) -> None:
        pyproject = path / "pyproject.toml"
        if path == self.folder or path in self.packages:
            return
        if os.path.isfile(path) and path.suffix not in _ARCHIVES:
            self.add_file(path)
        elif os.path.isfile(pyproject) and _project_name(pyproject) == "flame-rl":
            self.lines.append("flame-rl")
        elif any(map(os.path.isfile, (path, pyproject, path / "setup.py"))):
            self.packages.append(path)
            if os.path.isfile(pyproject):
                self.add_pyproject(pyproject, read_toml(pyproject))


def name_of(line: str) -> str:
    """The canonical name that a requirement starts with, if any."""
    match = re.match(r"\s*([A-Za-z0-9][\w.-]*)", line)
    return re.sub(r"[-_.]+", "-", match[1]).lower() if match else ""


def local_path(line: str, folder: Path) -> Path | None:
    """The path that a line of a requirements file may name. It need not exist."""
    expanded = os.path.expandvars(line.replace("${PROJECT_ROOT}", str(folder)))
    if not (match := _LOCATION.fullmatch(expanded)):
        return None
    path = match["path"].strip("'\"")
    path = urllib.parse.unquote(path) if "file:" in line else path
    if not (match["option"] or "/" in path or path.startswith(".") or path.endswith(_ARCHIVES)):
        return None
    return Path(os.path.normpath(folder / path))


def files_of(package: Path) -> list[str]:
    """Relative to it, less what building leaves behind in a source folder."""
    names = take_snapshot(package).files if package.is_dir() else [""]
    return sorted(name for name in names if not re.search(r"^build/|\.egg-info/", name))


def read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="ignore")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    return text.replace("\0", "").splitlines()  # uv also reads UTF-16, as PowerShell writes it.


def read_toml(path: Path) -> Table:
    return parse_toml("\n".join(read_lines(path)), path)


def parse_toml(text: str, path: Path) -> Table:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"The TOML in {path} is not valid: {error}. Fix that file.") from None


def section(table: Table, name: str, path: Path) -> Table:
    for key in name.split("."):
        table = table.get(key, {})
        if not isinstance(table, dict):
            raise SetupError(f"In {path}, {key} must be a table, as in [{name}].")
    return table


def _uv_settings(path: Path) -> Table:
    try:
        table = read_toml(path)
        return table if path.name == "uv.toml" else section(table, "tool.uv", path)
    except SetupError:  # It may be no part of this project. If it is, uv will say what is wrong.
        return {}


def _project_name(pyproject: Path) -> str:
    return name_of(str(section(read_toml(pyproject), "project", pyproject).get("name", "")))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)
    elif isinstance(value, str):
        yield value
