import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from wheelhouse import build_library, demo_libraries, write_files

SCRIPT = Path(__file__).parents[2] / "scripts" / "flame-env.sh"
LOAD_DEMO = 'import ctypes; print(ctypes.CDLL("libdemo.so.1").demo())'


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return demo_libraries(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """The site-packages of a bare environment, which is FLAME_PYTHON's."""
    prefix = tmp_path / "bare environment"
    venv.create(prefix, symlinks=True)
    monkeypatch.setenv("FLAME_PYTHON", str(prefix / "bin/python"))
    monkeypatch.setenv("FLAME_CACHE_DIR", str(tmp_path / "the cache"))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    return Path(sysconfig.get_path("purelib", vars={"base": prefix}))


def sourced(code='import os; print(os.environ["LD_LIBRARY_PATH"])', times=1):
    shell = "set -euo pipefail; " + 'source "$0"; ' * times + '"$FLAME_PYTHON" -c "$1"'
    return subprocess.check_output(["bash", "-c", shell, SCRIPT, code], text=True).strip()


def linked():
    return sorted(link.name for entry in sourced().split(":") for link in Path(entry).glob("lib*"))


@pytest.mark.parametrize("place", ["environment", "project"])
def test_a_library_loads_with_what_it_needs_and_overrides_no_system_one(
    packages, libraries, place, monkeypatch
):
    if place == "project":
        monkeypatch.setenv("FLAME_CODE", "my project")
    write_files(Path("my project" if place == "project" else packages, "native libs"), libraries)
    assert sourced(LOAD_DEMO) == "42"
    assert linked() == ["libbase.so.2", "libdemo.so.1"]


@pytest.mark.parametrize(
    ("own", "kept"), [(None, []), ("", []), (":/a b::/c:/a b:", ["/a b", "/c"])]
)
def test_sourcing_again_changes_nothing_and_no_entry_is_empty(packages, monkeypatch, own, kept):
    if own is not None:
        monkeypatch.setenv("LD_LIBRARY_PATH", own)
    path = sourced()
    *users, ours = path.split(":")
    assert users == kept
    assert Path(ours).is_dir()
    assert sourced(times=3) == path


def test_the_users_own_library_wins(packages, libraries, tmp_path, monkeypatch):
    write_files(packages / "native", libraries)
    build_library(tmp_path / "own/libdemo.so.1", "int demo(void) { return 7; }")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "own"))
    assert sourced(LOAD_DEMO) == "7"


def test_only_what_the_loader_would_not_find_is_linked(packages):
    private = packages / "tool.libs/libprivate.so.3"
    build_library(private, "int hidden(void) { return 1; }")
    extension = packages / "tool/core.abi3.so"
    source = "int hidden(void); int use(void) { return hidden(); }"
    build_library(extension, source, private, "-Wl,-rpath,$ORIGIN/../tool.libs")
    names = ["liba.so", "libb.so.1.2", "libc.dylib", "libd.so.txt", "stubs/libcuda.so"]
    write_files(packages / "other", dict.fromkeys(names, ""))
    assert linked() == ["liba.so", "libb.so.1.2", "libc.dylib"]


def test_an_environment_inside_the_project_is_not_searched(packages, monkeypatch):
    files = ["libown.so", "venv/pyvenv.cfg", "venv/lib/libstale.so", ".git/libhidden.so"]
    monkeypatch.setenv("FLAME_CODE", str(write_files("project", dict.fromkeys(files, ""))))
    assert linked() == ["libown.so"]


def test_discovery_is_cached_until_a_package_comes_or_goes(packages):
    write_files(packages, {"first/libfirst.so": ""})
    assert linked() == ["libfirst.so"]
    (packages / "first/libunseen.so").touch()
    assert linked() == ["libfirst.so"]
    (packages / "first").rename(packages / "second")
    os.utime(Path(sourced(), ".searched"), (0, 0))  # Where times are in whole seconds.
    assert linked() == ["libfirst.so", "libunseen.so"]
    assert Path(sourced(), "libfirst.so").resolve().parent.name == "second"


@pytest.mark.parametrize("cache", ["file/cache", "with:colon"])
def test_an_unusable_cache_gives_way_to_a_private_folder(
    packages, libraries, cache, tmp_path, monkeypatch
):
    Path("file").touch()
    write_files(packages, libraries)
    monkeypatch.setenv("FLAME_CACHE_DIR", cache)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert sourced(LOAD_DEMO) == "42"
    assert (tmp_path / f"flame-{os.getuid()}").stat().st_mode & 0o077 == 0


def test_a_missing_interpreter_is_explained(monkeypatch):
    monkeypatch.setenv("FLAME_PYTHON", f"{sys.executable}-absent")
    done = subprocess.run(["bash", "-c", 'source "$0"', SCRIPT], capture_output=True, text=True)
    assert (done.returncode, "Set FLAME_PYTHON" in done.stderr) == (1, True)
