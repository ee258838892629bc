"""Packs a job for nodes that have nothing of it: this project's code, the user's, and a recipe."""

import dataclasses
import io
import os
import sys
import tarfile
import uuid
import zipfile
from pathlib import Path
from typing import Any

from flame_runner.provision import environments
from flame_runner.provision.building import fingerprint, script
from flame_runner.provision.indexes import pip_settings
from flame_runner.provision.job import Job
from flame_runner.provision.launch import layout_of
from flame_runner.provision.references import files_of
from flame_runner.provision.workspace import own_packages

_INDEX_SETTINGS = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")


def pack(job: Job) -> dict[str, Any]:
    """Plain data, which a node can unpickle before it has our code. `Node` reads it."""
    references, files = job.requirements.references, {}
    if snapshot := job.snapshot:
        names = [*snapshot.folders, *snapshot.files]
        files = {f"code/{name}": snapshot.root / name for name in names}
    # These keep their places relative to each other, so that relative paths hold.
    packaged = [package / name for package in references.packages for name in files_of(package)]
    files |= {f"sources{path}": path for path in [*references.files, *packaged]}
    ours = {name: value for name, value in os.environ.items() if name.startswith(_INDEX_SETTINGS)}
    return {
        "id": uuid.uuid4().hex[:16],
        "own_code": _zip_own_code(),
        "files": _tar(files),
        "layout": dataclasses.asdict(layout_of(job.snapshot)),
        "recipe": dataclasses.asdict(environments.recipe_of(job)),
        "declarations": list(map(str, references.files)),
        "packages": list(map(str, references.packages)),
        "pip_settings": pip_settings(),
        "variables": references.variables | ours,
        "driver_prefix": sys.prefix if environments.is_met(job) else None,
        "driver_packages": fingerprint(),
    }


def _zip_own_code() -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, folder in own_packages().items():
            for path in sorted(folder.rglob("*.py")):
                if path.parent.name != "scripts":
                    _add(archive, path, Path(name, path.relative_to(folder)))
        for name in ("flame-env.sh", "install-executor.sh", "link_libraries.py"):
            _add(archive, script(name), Path("flame_runner", "scripts", name))
    return data.getvalue()


def _add(archive: zipfile.ZipFile, path: Path, name: Path) -> None:
    archive.writestr(str(name), path.read_bytes())  # `write` refuses files dated before 1980.


def _tar(files: dict[str, Path]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", dereference=True) as archive:
        for name, path in files.items():
            if path.exists():  # Else removed since it was listed.
                archive.add(path, name, recursive=False, filter=_disowned)
    return data.getvalue()


def _disowned(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member
