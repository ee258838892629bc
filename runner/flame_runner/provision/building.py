"""Builds an environment from a recipe, through install-executor.sh, here or on a remote node."""

import contextlib
import hashlib
import logging
import os
import re
import site
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flame_runner.errors import SetupError
from flame_runner.processes import KeptProcess
from flame_runner.provision import cache
from flame_runner.provision.indexes import index_options

log = logging.getLogger("flame")


@dataclass
class Recipe:
    lines: list[str]
    """Of a requirements file."""
    pins: list[str]
    """The versions to prefer."""
    digest: str
    """Of both, and of the content of the local packages that the lines name."""
    about: str


def script(name: str) -> Path:
    """One of the set-up scripts: inside the package when installed, above it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    shipped = package / "scripts" / name
    return shipped if shipped.exists() else package.parents[1] / "scripts" / name


def fingerprint() -> str:
    """Equal for two interpreters that have the same packages installed."""
    folders = map(Path, site.getsitepackages())
    return digest(sorted(path.name for folder in folders for path in folder.glob("*-info")))


def digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:16]


def build(recipe: Recipe, project: Path | None, indexes: dict[str, str]) -> tuple[Path, IO[bytes]]:
    """The environment's interpreter, and the lock that marks it as in use."""
    python = os.path.realpath(sys.executable)
    folder = cache.section("environments") / digest([python, sys.version, recipe.digest])
    lock = cache.use(folder)
    try:
        with cache.alone(folder):
            if not all((folder / name).exists() for name in ("flame-ready", "bin/python")):
                log.warning("Installing %s with uv.", re.sub(r"//[^/@\s]+@", "//", recipe.about))
                _install(folder, python, recipe, project, indexes)
    except BaseException:
        lock.close()
        raise
    return folder / "bin" / "python", lock


def _install(
    folder: Path, python: str, recipe: Recipe, project: Path | None, indexes: dict[str, str]
) -> None:
    lines, variables = [*index_options(), *recipe.lines], os.environ | indexes
    with contextlib.suppress(ImportError):  # On a bare node, the script gets it with pip.
        import uv

        variables.setdefault("FLAME_UV", uv.find_uv_bin())
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, "requirements.txt"), Path(scratch, "preferred.txt")]
        for file, content in zip(files, (lines, recipe.pins), strict=True):
            file.write_text("\n".join(content) + "\n", encoding="utf-8")
        process = KeptProcess(
            ["bash", str(script("install-executor.sh")), str(folder), python, *map(str, files)],
            cwd=project,  # Where uv looks for the project's index settings.
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert process.popen.stdout
        try:
            with process.popen.stdout as pipe:
                output = pipe.read().decode(errors="replace").strip()
        finally:
            process.stop(at_once=False)
            status = process.wait()
    if status:
        raise SetupError(f"Cannot build the executors' environment:\n{output}")
