"""Makes the driver's requirements hold on another machine, where its local files lie elsewhere.

Each file is under `sources`, at the path that it has on the driver.
"""

import os
import re
import urllib.parse
from pathlib import Path
from typing import Any

from flame_runner.provision import indexes
from flame_runner.provision.building import Recipe

_DEFAULT_INDEX = {"UV_INDEX_URL", "UV_DEFAULT_INDEX"}


def arrange(bundle: dict[str, Any], folder: Path) -> None:
    """Corrects the absolute paths in the files that uv reads, and puts the project beside them."""
    for name in bundle["declarations"]:
        if (path := Path(f"{folder}/sources{name}")).exists():
            text = path.read_text("utf-8", "surrogateescape")
            if (moved := _relocate(text, bundle, folder)) != text:
                path.unlink()  # It may be read-only.
                path.write_text(moved, "utf-8", "surrogateescape")
    _link_missing(folder / "code", Path(f"{folder}/sources{bundle['recipe']['folder']}"))


def inputs_of(
    bundle: dict[str, Any], folder: Path
) -> tuple[Recipe, dict[str, list[str]], dict[str, str]]:
    """For `building.build`. The node's own index settings apply, or else the driver's."""
    recipe = Recipe(**bundle["recipe"])
    recipe.folder = f"{folder}/sources{recipe.folder}"
    recipe.lines = [_relocate(line, bundle, folder) for line in recipe.lines]
    recipe.generated = _relocate(recipe.generated, bundle, folder)
    variables = {name: _relocate(x, bundle, folder) for name, x in bundle["variables"].items()}
    pip_settings, own = dict(bundle["pip_settings"]), indexes.pip_settings()
    if "index-url" in own or _DEFAULT_INDEX & os.environ.keys():
        pip_settings = {key: value for key, value in pip_settings.items() if "index" not in key}
        for name in (*_DEFAULT_INDEX, "UV_INDEX", "UV_EXTRA_INDEX_URL"):
            variables.pop(name, None)
    links = [] if "find-links" in own else variables.get("UV_FIND_LINKS", "").split(",")
    variables["UV_FIND_LINKS"] = ",".join(filter(_is_here, links))
    pip_settings["find-links"] = list(filter(_is_here, pip_settings.get("find-links", ())))
    variables = {name: value for name, value in variables.items() if value}
    return recipe, pip_settings | own, variables | dict(os.environ)


def _is_here(link: str) -> bool:
    path = link.removeprefix("file://")
    return "://" in path or os.path.exists(urllib.parse.unquote(path))


def _relocate(text: str, bundle: dict[str, Any], folder: Path) -> str:
    paths = {bundle["recipe"]["folder"], *bundle["declarations"], *bundle["packages"]} - {"/"}
    spellings = [re.escape(x) for path in paths for x in (path, urllib.parse.quote(path))]
    # Not after "git+": a repository is not sent.
    pattern = rf"(?<![\w./+-])(file://)?(?=({'|'.join(spellings) or '(?!)'})(?![\w.-]))"
    sources = folder / "sources"
    return re.sub(pattern, lambda match: sources.as_uri() if match[1] else str(sources), text)


def _link_missing(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        if not os.path.lexists(target / entry.name):
            (target / entry.name).symlink_to(entry)
        elif entry.is_dir():
            _link_missing(entry, target / entry.name)
