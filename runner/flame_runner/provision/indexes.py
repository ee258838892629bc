"""Hands pip's index settings to uv, which does not read them."""

import configparser
import contextlib
import os
import sys
from pathlib import Path

_UV_VARIABLES = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
}


def index_variables() -> dict[str, str]:
    """UV_* variables for what pip is configured with. The user's own UV_* variables win."""
    variables = {}
    for key, (name, separator) in _UV_VARIABLES.items():
        if value := _pip_setting(key):
            variables[name] = separator.join(value.split())
    if "UV_EXTRA_INDEX_URL" in variables.keys() - os.environ.keys():
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # How pip treats its extra indexes.
    if "UV_DEFAULT_INDEX" in os.environ:
        variables.pop("UV_INDEX_URL", None)
    return {name: value for name, value in variables.items() if name not in os.environ}


def index_options() -> list[str]:
    """Lines for a requirements file, for what pip is configured with and uv has no variable for."""
    return ["--no-index"] if _pip_setting("no-index").lower() in ("1", "true", "yes", "on") else []


def _pip_setting(key: str) -> str:
    config = configparser.RawConfigParser()
    for file in _pip_files():
        with contextlib.suppress(configparser.Error, UnicodeError):
            config.read(file)
    values = [os.environ.get("PIP_" + key.upper().replace("-", "_"))]
    values += [config.get(section, key, fallback=None) for section in ("install", "global")]
    return next(filter(None, values), "")


def _pip_files() -> list[Path]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    home = Path(os.path.expanduser("~"))
    system = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    user = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    folders = [*(Path(f, "pip") for f in system), Path("/etc"), home / ".pip", user / "pip"]
    files = [folder / "pip.conf" for folder in (*folders, Path(sys.prefix))]
    return [*files, Path(chosen)] if chosen else files
