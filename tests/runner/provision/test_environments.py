import ctypes
import errno
import fcntl
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flame_runner.provision import inventory
from flame_runner.provision.cache import cache_folder
from flame_sdk import Runner, SetupError
from wheelhouse import build_wheel, demo_libraries, write_files, write_source_package

pytestmark = pytest.mark.slow


def on_executor(function, **options):
    with Runner(workers=1, **options) as runner:
        return runner.service(function)().get()


def versions(*names, **options):
    return on_executor(lambda: [importlib.import_module(n).VERSION for n in names], **options)


def test_this_interpreter_is_used_if_it_will_do_unless_isolated():
    def where():
        return sys.prefix, sys.version, bool(importlib.util.find_spec("pytest"))

    assert on_executor(where, dependencies=["numpy"]) == (sys.prefix, sys.version, True)
    prefix, version, has_pytest = on_executor(where, isolated=True)
    assert Path(prefix).is_relative_to(cache_folder())
    assert (version, has_pytest) == (sys.version, False)
    assert cache_folder().stat().st_mode & 0o077 == 0


def test_dependencies_add_to_the_projects_and_a_second_run_installs_nothing(wheels, monkeypatch):
    build_wheel(wheels, "first", requires=["indirect"])
    build_wheel(wheels, "indirect", "2")
    build_wheel(wheels, "second", "3")
    write_files(".", {"pyproject.toml": '[project]\ndependencies = ["first"]'})
    assert versions("first", "indirect", "second", dependencies=["second"]) == ["1", "2", "3"]
    write_files(".", {"edited.py": "VERSION = 4"})
    monkeypatch.setenv("FLAME_UV", "false")
    assert versions("second", "edited", dependencies=["second"]) == ["3", 4]


@pytest.mark.parametrize(("offered", "expected"), [("2 2+cpu 3", "2+cpu"), ("1 2 3", "2")])
def test_the_drivers_build_is_preferred_and_then_its_release(
    wheels, monkeypatch, offered, expected
):
    about = "Metadata-Version: 2.1\nName: heavy\nVersion: 2+cpu\n"
    site = write_files("site-packages", {"heavy-2+cpu.dist-info/METADATA": about})
    monkeypatch.syspath_prepend(site)
    for version in offered.split():
        build_wheel(wheels, "heavy", version)
    assert versions("heavy", dependencies=["heavy"], isolated=True) == [expected]


def test_pips_index_is_used_unless_pip_is_told_to_use_none(monkeypatch, tmp_path):
    wheel = build_wheel("index/indexed", "indexed", "6")
    write_files("index/indexed", {"index.html": f'<a href="{wheel.name}">{wheel.name}</a>'})
    monkeypatch.setenv("UV_CONFIG_FILE", str(write_files(".", {"none.toml": ""}) / "none.toml"))
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    monkeypatch.setenv("PIP_NO_INDEX", "true")
    with pytest.raises(SetupError, match="No solution found"):
        Runner(workers=1, dependencies=["indexed"])
    monkeypatch.delenv("PIP_NO_INDEX")
    assert versions("indexed", dependencies=["indexed"]) == ["6"]


def test_a_failed_resolution_is_in_uvs_words():
    with pytest.raises(SetupError, match=r"(?s)No solution found.*absent-package"):
        Runner(workers=1, dependencies=["absent-package"])


def test_a_missing_local_path_is_named():
    with pytest.raises(SetupError, match="no lib, which does not exist"):
        Runner(workers=1, dependencies=["./no lib"])


def test_an_edit_to_a_local_package_reaches_the_next_run():
    for version in ("old", "new"):
        write_source_package("my lib", "local", version)
        assert versions("local", dependencies=["./my lib"]) == [version]


def test_a_wheel_by_path_and_find_links_in_a_requirements_file_work():
    direct = build_wheel("some wheels", "direct", "2")
    build_wheel("some wheels", "found", "3")
    write_files(".", {"requirements.txt": f'--find-links "some wheels"\nfound\n{direct}\n'})
    assert versions("direct", "found") == ["2", "3"]


def test_the_projects_own_uv_settings_are_used(wheels, monkeypatch):
    build_wheel("private", "secret", "5")
    shutil.copytree(wheels, "private", dirs_exist_ok=True)
    monkeypatch.delenv("UV_CONFIG_FILE")
    monkeypatch.delenv("PIP_FIND_LINKS")
    settings = '[tool.uv]\nno-index = true\nfind-links = ["private"]'
    write_files(".", {"pyproject.toml": settings})
    assert versions("secret", dependencies=["secret"]) == ["5"]


def test_a_git_url_gives_the_revision_that_it_names(tmp_path):
    git = ["git", "-C", "repo", "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for version in ("v1", "v2"):
        write_source_package("repo", "tracked", version)
        for command in ("init -q", "add .", f"commit -qm {version}", f"tag {version}"):
            subprocess.run([*git, *command.split()], check=True)
    requirement = f"tracked @ git+{(tmp_path / 'repo').as_uri()}@v1"
    assert versions("tracked", dependencies=[requirement]) == ["v1"]


def test_a_package_that_loads_its_library_at_import_works(wheels, tmp_path):
    files = {f"native/my libs/{name}": data for name, data in demo_libraries(tmp_path).items()}
    files["native/__init__.py"] = "import ctypes\nVERSION = ctypes.CDLL('libdemo.so.1').demo()"
    build_wheel(wheels, "native", files=files)
    assert versions("native", dependencies=["native"]) == [42]


def test_a_library_in_the_project_loads(tmp_path):
    write_files(".", {".flameignore": ""})
    demo_libraries(tmp_path / "my libs")
    assert on_executor(lambda: ctypes.CDLL("libdemo.so.1").demo()) == 42


def test_an_unwritable_cache_gives_way_to_a_private_one(tmp_path, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("FLAME_CACHE_DIR", str(tmp_path / "file/cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert on_executor(lambda: os.environ["FLAME_CACHE_DIR"]) == f"{tmp_path}/flame-{os.getuid()}"


def test_the_cache_works_where_locks_follow_the_rules_of_nfs(monkeypatch):
    real = fcntl.flock

    def flock(file, operation):
        mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if mode == (os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY):
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    with Runner(workers=1, isolated=True):
        assert [entry.in_use for entry in inventory.entries()] == [True, True]
        assert inventory.prune(0)[0] == []
    assert len(inventory.prune(0)[0]) == 1


def test_a_user_without_a_home_gets_a_private_cache(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "FLAME_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(write_files("project", {".flameignore": "", "sibling.py": "VERSION = 5"}))
    assert versions("sibling", isolated=True) == [5]
    assert sorted(os.listdir()) == [".flameignore", "sibling.py"]
    assert cache_folder() == tmp_path / f"flame-{os.getuid()}"


def test_a_cache_that_cannot_be_locked_is_named(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(SetupError, match=r"cannot lock files.*FLAME_CACHE_DIR"):
        Runner(workers=1)
