"""This machine's index settings: uv's own, and pip's, which uv does not read."""

import configparser
import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from flame_runner.provision.cache import home_folder

_UV_VARIABLES = {
    "index-url": ("UV_INDEX_URL", "UV_DEFAULT_INDEX"),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"),
    "find-links": ("UV_FIND_LINKS",),
    "no-index": (),
}
_NO_PART_IN_SOURCES = re.compile(
    r"UV_(RUN_.*|HTTP_.*|CONCURRENT_.*|PYTHON.*|PUBLISH_.*|.*CACHE.*|OFFLINE|LINK_MODE|NO_PROGRESS"
    r"|NO_SYNC|FROZEN|LOCKED|PROJECT_ENVIRONMENT|INTERNAL__.*|.*_(USERNAME|PASSWORD|TOKEN))"
)


def digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:16]


def redact(text: str) -> str:
    """Without the user name and password of any URL, or a query that may be a signed token."""
    text = re.sub(r"(?<=://)([^/\s]+|[^/:\s\[]+:(?!\d+/)[^@\s]+)@", "", text)
    return re.sub(
        r"(?i)([?&][\w-]*(?:token|sig|key|secret|cred|pass)[\w-]*=)[^&#\s'\"]+", r"\1*", text
    )


def pip_settings() -> dict[str, list[str]]:
    """Those that say where packages come from, unless a matching UV_* variable is set."""
    config = configparser.RawConfigParser(strict=False)
    config.optionxform = lambda key: key.lower().replace("_", "-").removeprefix("--")  # type: ignore[assignment, method-assign]
    for file in _pip_files():
        with contextlib.suppress(configparser.Error, UnicodeError):
            config.read(file)
    settings = {}
    for key, overriding in _UV_VARIABLES.items():
        values = [os.environ.get("PIP_" + key.upper().replace("-", "_"))]
        values += [config.get(section, key, fallback=None) for section in ("install", "global")]
        if (value := next(filter(None, values), "")) and os.environ.keys().isdisjoint(overriding):
            settings[key] = value.split()
    return settings


def option_lines(settings: Mapping[str, list[str]]) -> list[str]:
    """pip's settings as lines of a requirements file, which rank below uv's own of their kind."""
    lines = []
    for key, values in settings.items():
        if key == "no-index":
            lines += ["--no-index"] * (values[0].lower() in ("1", "true", "yes", "on"))
            continue
        for value in values:
            path = Path(os.path.expanduser(value)).absolute()
            if "://" in value or path.exists():  # pip passes over a missing folder, and uv fails.
                lines.append(f"--{key} {value if '://' in value else path.as_uri()}")
    return lines


def settings_digest(variables: Mapping[str, str], options: Iterable[str]) -> str:
    """Of all that decides a package's source, outside of the project's own files."""
    texts = [
        f"{name}={value}"
        for name, value in sorted(variables.items())
        if name.startswith("UV_") and not _NO_PART_IN_SOURCES.fullmatch(name)
    ]
    folders = [*_config_folders(), Path("/etc")]
    chosen = Path(variables.get("UV_CONFIG_FILE", ""))
    for file in (chosen, *(folder / "uv" / "uv.toml" for folder in folders)):
        with contextlib.suppress(OSError):
            texts.append(file.read_text(errors="replace"))
    return digest(map(redact, [*texts, *options]))


def _config_folders() -> list[Path]:
    """The system's, and then the user's."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    user = os.environ.get("XDG_CONFIG_HOME") or (home_folder() or Path(os.devnull)) / ".config"
    return [*map(Path, system), Path(user)]


def _pip_files() -> list[Path]:
    """In rising precedence."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    *system, user = (folder / "pip" for folder in _config_folders())
    legacy = [home / ".pip"] if (home := home_folder()) else []
    files = [f / "pip.conf" for f in (*system, Path("/etc"), *legacy, user, Path(sys.prefix))]
    return [*files, Path(chosen)] if chosen else files
