"""Wheels, source packages and C libraries made on the spot, so that uv needs no index."""

import os
import subprocess
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import uv

# A build back end that needs nothing from an index: it hands over a wheel of the folder's module.
_BACKEND = """
import pathlib, zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    name = "{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(pathlib.Path(folder, name), "w") as wheel:
        wheel.write("{name}.py")
        for path, text in {records!r}.items():
            wheel.writestr(path, text)
    return name
build_editable = build_wheel
"""


def _records(name, version, requires=()):
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    return {
        f"{name}-{version}.dist-info/{file}": text
        for file, text in {
            "METADATA": about + "".join(f"Requires-Dist: {line}\n" for line in requires),
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items()
    }


def build_wheel(folder, name, version="1", files=None, requires=()):
    """Without `files`, it holds one module, whose VERSION is the wheel's."""
    files = files or {f"{name}.py": f"VERSION = {version!r}"}
    files = files | _records(name, version, requires)
    files[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for inner, content in files.items():
            entry = zipfile.ZipInfo(inner)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, content)
    return path


def write_source_package(folder, name, version, more=""):
    """A folder that uv can build, into a module whose VERSION is `version`."""
    system = 'requires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    project = f'name = "{name}"\nversion = "1"'
    write_files(
        folder,
        {
            "pyproject.toml": f"[project]\n{project}\n{more}\n[build-system]\n{system}",
            "backend.py": _BACKEND.format(name=name, records=_records(name, "1")),
            f"{name}.py": f"VERSION = {version!r}",
        },
    )


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder).absolute()


def build_library(path, source, *flags):
    """Compiles a shared library whose soname is its file name, and returns its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run([*command, "-xnone", *flags], input=source.encode(), check=True)
    return path.read_bytes()


def demo_libraries(folder):
    """libdemo, whose demo() is 42; a library that it needs; and a useless libstdc++."""
    base = Path(folder, "libbase.so.2")
    build_library(base, "int base(void) { return 40; }")
    demo = "int base(void); int demo(void) { return base() + 2; }"
    build_library(base.with_name("libdemo.so.1"), demo, base)
    build_library(base.with_name("libstdc++.so.6"), "int impostor;")
    return {path.name: path.read_bytes() for path in base.parent.glob("lib*")}


@pytest.fixture
def wheels(tmp_path_factory, monkeypatch):
    """A folder of wheels, named in pip's find-links, that is uv's only source.

    It starts with what a Runner needs. Its numpy is empty and its uv points to the installed
    one, which keeps each environment small.
    """
    home = tmp_path_factory.mktemp("index")
    folder = home / "wheels"
    for name in ("cloudpickle", "pathspec"):
        paths = [path for path in metadata.files(name) if path.suffix == ".py"]
        build_wheel(folder, name, metadata.version(name), {str(p): p.read_binary() for p in paths})
    build_wheel(folder, "numpy")
    build_wheel(folder, "uv", files={"uv.py": f"find_uv_bin = lambda: {uv.find_uv_bin()!r}"})
    (home / "uv.toml").write_text("no-index = true\n")
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("UV_CONFIG_FILE", str(home / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(home / "uv"))
    monkeypatch.setenv("FLAME_CACHE_DIR", str(home / "flame cache"))
    return folder
