"""A Python that has only a cluster's client, and a folder of wheels, from installed packages."""

import ensurepip
import os
import shutil
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import uv
from packaging.requirements import Requirement


def closure(*lines):
    """The installed distributions that these requirements need."""
    found, seen, pending = {}, set(), [Requirement(line) for line in lines]
    while pending:
        wanted = pending.pop()
        if (key := (wanted.name, *wanted.extras)) in seen:
            continue
        seen.add(key)
        distribution = metadata.distribution(wanted.name)
        found[distribution.name] = distribution
        for need in map(Requirement, distribution.requires or ()):
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            if not need.marker or any(map(need.marker.evaluate, extras)):
                pending.append(need)
    return list(found.values())


def python_with_only(folder, *lines):
    # Unpacking pip's wheel takes seconds less than installing it.
    bundle = sysconfig.get_config_var("WHEEL_PKG_DIR") or Path(ensurepip.__path__[0], "_bundled")
    pip = next(Path(bundle).glob("pip-*.whl"), None)
    venv.create(folder, with_pip=not pip, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    if pip:
        shutil.unpack_archive(pip, packages, "zip")
    copy_packages(packages, *lines)
    return str(folder / "bin" / "python")


def copy_packages(packages, *lines):
    for distribution in closure(*lines):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            source = distribution.locate_file(top)
            if source.is_dir():
                shutil.copytree(source, packages / top, copy_function=_link, dirs_exist_ok=True)
            else:
                _link(source, packages / top)


def folder_of_wheels(folder, *lines):
    folder.mkdir()
    for distribution in closure("uv", *lines):
        name, version = distribution.name.replace("-", "_"), distribution.version
        kept = [f for f in distribution.files if f.parts[0] != ".." and f.suffix != ".pyc"]
        files = {str(f): f.locate() for f in kept if "tests" not in f.parts and f.name != "RECORD"}
        if name == "uv":
            files[f"uv-{version}.data/scripts/uv"] = uv.find_uv_bin()
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for inner, path in files.items():
                wheel.writestr(
                    zipfile.ZipInfo.from_file(path, inner, strict_timestamps=False),
                    Path(path).read_bytes(),
                )
            record = next(str(f) for f in kept if f.match("*.dist-info/RECORD"))
            wheel.writestr(record, "".join(f"{inner},,\n" for inner in [*files, record]))
    return folder


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
