"""Builds an environment from a recipe, through install-executor.sh, here or on a remote node."""

import contextlib
import logging
import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from flame_runner.errors import SetupError
from flame_runner.processes import SupervisedProcess
from flame_runner.provision import cache, indexes

log = logging.getLogger("flame")


@dataclass
class Recipe:
    """uv's inputs, as `Requirements` describes them, in a form that can go to another machine."""

    folder: str
    lines: list[str]
    has_pyproject: bool
    generated: str
    excluded: list[str]
    names_index: bool
    """Whether the project has a default index of its own, which no index of pip's may outrank."""
    refreshed: list[str] = field(default_factory=list)
    """Packages whose metadata uv must not take from its cache."""
    pins: list[str] = field(default_factory=list)
    """The versions to prefer."""
    digest: str = ""
    about: str = ""


def script(name: str) -> Path:
    """One of the set-up scripts: inside the package when installed, above it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    shipped = package / "scripts" / name
    return shipped if shipped.exists() else package.parents[1] / "scripts" / name


def fingerprint(folders: Sequence[str] = ()) -> str:
    """Equal where the same packages are installed. The default folders are site-packages."""
    found = (Path(folder).glob("*-info") for folder in folders or site.getsitepackages())
    return indexes.digest(sorted(path.name for paths in found for path in paths))


def find_uv() -> str | None:
    """None on a bare node, where the install script finds or fetches one."""
    with contextlib.suppress(ImportError, FileNotFoundError):
        import uv

        return os.environ.get("FLAME_UV") or str(uv.find_uv_bin())
    return os.environ.get("FLAME_UV")


def build(
    recipe: Recipe, pip_settings: Mapping[str, list[str]], variables: Mapping[str, str]
) -> tuple[Path, IO[bytes]]:
    """The environment's interpreter, and the lock that marks it as in use."""
    python = os.path.realpath(sys.executable)
    settings = indexes.settings_digest(variables, indexes.option_lines(pip_settings))
    key = indexes.digest([python, sys.version, recipe.digest, settings])
    folder = cache.section("environments") / key
    lock = cache.use(folder)
    try:
        with cache.alone(folder):
            if not all((folder / name).exists() for name in ("flame-ready", "bin/python")):
                log.warning("Installing %s with uv.", indexes.redact(recipe.about))
                _install(folder, python, recipe, pip_settings, variables)
    except BaseException:
        lock.close()
        raise
    return folder / "bin" / "python", lock


@contextlib.contextmanager
def uv_inputs(
    recipe: Recipe, pip_settings: Mapping[str, list[str]]
) -> Iterator[tuple[Path, list[str]]]:
    """A private folder with a requirements.txt, and more options and files for `uv pip`.

    That file goes to uv as standard input, so that its paths are relative to the recipe's folder.
    """
    if recipe.names_index:
        pip_settings = {key: value for key, value in pip_settings.items() if "url" not in key}
    with tempfile.TemporaryDirectory(prefix="flame-") as name:
        scratch = Path(name)
        files = {
            "requirements.txt": [*recipe.lines, *indexes.option_lines(pip_settings)],
            "preferred.txt": recipe.pins,
            "excluded.txt": recipe.excluded,
        }
        arguments = [f"--excludes={(scratch / 'excluded.txt').as_uri()}"]
        arguments += [f"--refresh-package={package}" for package in recipe.refreshed]
        arguments += ["pyproject.toml"] * recipe.has_pyproject
        if recipe.generated:
            files["pyproject.toml"] = [recipe.generated]
            arguments += [f"--project={scratch}", str(scratch / "pyproject.toml")]
        for file, lines in files.items():
            (scratch / file).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        yield scratch, arguments


def run(command: Sequence[str], folder: str, variables: Mapping[str, str]) -> tuple[int, str]:
    """Its exit status and output. Neither it nor a build that it starts outlives this call."""
    if not cache.home_folder():  # Else uv would put its cache in the working folder.
        variables = {"UV_CACHE_DIR": str(cache.section("uv")), **variables}
    process = SupervisedProcess(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert process.popen.stdout
    try:
        with process.popen.stdout as pipe:
            output = pipe.read().decode(errors="replace").strip()
    finally:
        process.stop(at_once=False)
        status = process.wait()
    return status, indexes.redact(output)


def _install(
    folder: Path,
    python: str,
    recipe: Recipe,
    pip_settings: Mapping[str, list[str]],
    variables: Mapping[str, str],
) -> None:
    if uv := find_uv():
        variables = {**variables, "FLAME_UV": uv}
    with uv_inputs(recipe, pip_settings) as (scratch, arguments):
        files = [str(scratch / name) for name in ("requirements.txt", "preferred.txt")]
        command = ["bash", str(script("install-executor.sh")), str(folder), python, *files]
        status, output = run([*command, "--", *arguments], recipe.folder, variables)
    if status and "Multiple `--index-url`" in output and not recipe.names_index:  # In a `-r URL`.
        _install(folder, python, replace(recipe, names_index=True), pip_settings, variables)
    elif status:
        raise SetupError(f"Cannot build the executors' environment:\n{output}")
