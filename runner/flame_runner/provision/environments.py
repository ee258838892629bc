"""Chooses the interpreter that executors run, building an environment with uv if need be."""

import hashlib
import logging
import os
import re
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from flame_runner.errors import SetupError
from flame_runner.processes import KeptProcess
from flame_runner.provision import cache
from flame_runner.provision.indexes import index_options, index_variables
from flame_runner.provision.job import COLLECTOR_NEEDS, EXECUTOR_NEEDS, Job
from flame_runner.provision.requirements import name_of
from flame_runner.provision.snapshot import take_snapshot

log = logging.getLogger("flame")


def script(name: str) -> Path:
    """One of the set-up scripts: inside the package when installed, above it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    shipped = package / "scripts" / name
    return shipped if shipped.exists() else package.parents[1] / "scripts" / name


def prepare(job: Job, needs: Sequence[str] = ()) -> tuple[Path, IO[bytes] | None]:
    """An interpreter for the job and, if it was built, the lock that marks it as in use.

    `needs` are packages of ours to add to a built environment, beyond those of an executor.
    """
    # `flame run` has already met these, perhaps from paths that cannot be checked from here.
    met = os.environ.get("FLAME_REQUIREMENTS_MET", "").split("\n")
    unmet = [line for line in job.requirements if met[0] != sys.prefix or line not in met]
    if not job.isolated and not unmet:
        return Path(sys.executable), None
    from flame_runner.provision import installed  # Slow to import, and often not needed.

    if not job.isolated and installed.satisfies(unmet):
        return Path(sys.executable), None
    pins = installed.versions()
    ours = [*EXECUTOR_NEEDS, *needs]
    if job.uses_rl or "flame_rl.envs" in sys.modules:
        ours += COLLECTOR_NEEDS
        if any(name_of(pin) == "mujoco" for pin in pins):
            ours.append("gymnasium[mujoco]")
    # Pickles are not portable between versions of cloudpickle.
    ours += [pin for pin in pins if name_of(pin) == "cloudpickle"]
    return _build(job, [*index_options(), *job.requirements, *sorted(set(ours))], pins)


def _build(job: Job, lines: list[str], pins: list[str]) -> tuple[Path, IO[bytes]]:
    python = os.path.realpath(sys.executable)
    identity = "\n".join([python, sys.version, *lines, *pins, *_local_sources(lines)])
    folder = cache.section("environments") / hashlib.sha256(identity.encode()).hexdigest()[:16]
    lock = cache.use(folder)
    try:
        if not (folder / "flame-ready").exists():
            names = [line for line in job.requirements if not line.startswith("-")]
            shown = re.sub(r"//[^/@\s]+@", "//", ", ".join(names))  # Without credentials.
            log.warning("Installing %s with uv.", shown or "an isolated environment")
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, "requirements.txt"), Path(scratch, "preferred.txt")]
            for file, content in zip(files, (lines, pins), strict=True):
                file.write_text("\n".join(content) + "\n", encoding="utf-8")
            _install([str(folder), python, *map(str, files)], job.project.root)
    except BaseException:
        lock.close()
        raise
    return folder / "bin" / "python", lock


def _install(arguments: list[str], project: Path | None) -> None:
    import uv

    process = KeptProcess(
        ["bash", str(script("install-executor.sh")), *arguments],
        cwd=project,  # Where uv looks for the project's index settings.
        env={"FLAME_UV": uv.find_uv_bin(), **os.environ, **index_variables()},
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


def _local_sources(lines: list[str]) -> list[str]:
    """Digests of the local packages and files named, so that an edit gives a new environment."""
    digests = []
    for line in lines:
        match = re.search(r"(?<!\+)file://([^\s\[#]+)", line)
        if not match or line.startswith(("-f", "--find-links", "-i", "--index", "--extra")):
            continue
        path = Path(urllib.parse.unquote(match[1]))
        if not path.exists():
            raise SetupError(f"The requirement {line!r} names {path}, which does not exist.")
        names = take_snapshot(path).files if path.is_dir() else [""]
        # Building leaves these behind in the source folder.
        for name in sorted(n for n in names if not re.search(r"^build/|\.egg-info/", n)):
            digests.append(f"{name} {hashlib.sha256((path / name).read_bytes()).hexdigest()}")
    return digests
