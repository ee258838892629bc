import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import uv

from process_watch import until
from wheelhouse import build_wheel

SCRIPT = Path(__file__).parents[2] / "scripts" / "install-executor.sh"
FOLDER = Path("the cache/an environment")


@pytest.fixture(autouse=True)
def index(wheels, monkeypatch):
    build_wheel(wheels, "demo")
    monkeypatch.setenv("UV_FIND_LINKS", str(wheels))
    monkeypatch.setenv("FLAME_UV", uv.find_uv_bin())
    Path("my needs.txt").write_text("demo\n")


def start(*more, python=sys.executable, before=()):
    command = [*before, "bash", SCRIPT, FOLDER, python, "my needs.txt", *more]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0)


def finish(process, status=0):
    errors = process.communicate()[1]
    assert process.returncode == status, errors
    return errors


def installed(expression="demo.VERSION"):
    command = [FOLDER / "bin/python", "-c", f"import demo, sys; print({expression})"]
    return subprocess.check_output(command, text=True).strip()


def test_a_ready_environment_needs_no_uv_and_other_requirements_rebuild_it(wheels, monkeypatch):
    finish(start())
    with monkeypatch.context() as patch:
        patch.setenv("FLAME_UV", "false")
        finish(start())
    assert installed() == "1"
    build_wheel(wheels, "demo", "2")
    Path("my needs.txt").write_text("demo>1\n")
    finish(start())
    assert installed() == "2"


def test_of_eight_at_once_one_installs_and_all_succeed(wheels, tmp_path):
    count = f"open({str(tmp_path / 'imports')!r}, 'a').write('x')"
    build_wheel(wheels, "demo", files={"demo.py": count})
    for process in [start() for _ in range(8)]:
        finish(process)
    assert Path("imports").read_text() == "x"


def test_an_install_killed_midway_is_not_ready_and_the_next_repairs_it(wheels, tmp_path):
    mark = str(tmp_path / "importing")
    hang_once = (
        f"import os, time\nif not os.path.exists({mark!r}):\n os.mkdir({mark!r})\n time.sleep(600)"
    )
    build_wheel(wheels, "demo", files={"demo.py": f"{hang_once}\nVERSION = 1"})
    process = start()
    until(Path(mark).exists)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert not (FOLDER / "flame-ready").exists()
    (FOLDER / "bin/python").unlink()
    finish(start())
    assert installed() == "1"


@pytest.mark.parametrize(
    ("needs", "words"), [("demo>5", "No solution found"), ("broken", "ZeroDivisionError")]
)
def test_what_does_not_resolve_or_import_is_explained_and_not_ready(wheels, needs, words):
    build_wheel(wheels, "broken", files={"broken.py": "1 / 0"})
    Path("my needs.txt").write_text(needs)
    assert words in finish(start(), 1)
    assert not (FOLDER / "flame-ready").exists()


@pytest.mark.parametrize(("needs", "expected"), [("demo", "2"), ("demo>2", "3")])
def test_preferred_versions_hold_unless_a_requirement_forbids(wheels, needs, expected):
    for version in "23":
        build_wheel(wheels, "demo", version)
    Path("my needs.txt").write_text(needs)
    Path("my pins.txt").write_text("demo==2\nunrelated==1\n")
    finish(start("my pins.txt"))
    assert installed() == expected


def test_no_requirements_and_a_bare_python_version_will_do(monkeypatch):
    ours = Path(sys.executable)  # uv passes over a virtual environment's Python, so add its base.
    monkeypatch.setenv("PATH", f"{ours.parent}:{ours.resolve().parent}:{os.environ['PATH']}")
    Path("my needs.txt").write_text("")
    finish(start(python="{}.{}".format(*sys.version_info)))
    version = subprocess.check_output([FOLDER / "bin/python", "-V"], text=True)
    assert version.startswith("Python {}.{}.".format(*sys.version_info))


def test_it_builds_from_uvs_cache_when_the_index_has_gone(wheels, monkeypatch):
    command = [sys.executable, "-u", "-m", "http.server", "-b", "127.0.0.1", "-d", wheels, "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().split()[5]
            monkeypatch.setenv("UV_FIND_LINKS", f"http://127.0.0.1:{port}/")
            monkeypatch.setenv("NO_PROXY", "127.0.0.1")
            finish(start())
        finally:
            server.kill()
    shutil.rmtree(FOLDER)
    finish(start())
    assert installed() == "1"


def test_uvs_cache_may_be_on_another_file_system(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        monkeypatch.setenv("UV_CACHE_DIR", elsewhere)
        finish(start())
    assert installed() == "1"


def test_uvs_cache_may_be_unwritable(monkeypatch, tmp_path):
    Path("file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "file/cache"))
    assert "going on without it" in finish(start())
    assert installed() == "1"


def test_a_missing_uv_is_fetched_with_pip(wheels, monkeypatch):
    launcher = f'#!/bin/sh\nexec "{uv.find_uv_bin()}" "$@"\n'
    build_wheel(wheels, "uv", "2", {"uv-2.data/scripts/uv": launcher})
    tools = Path("tools").absolute()
    tools.mkdir()
    for name in ("bash", "cat", "cksum", "dirname", "find", "grep", "ls", "mkdir", "mv", "rm"):
        (tools / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tools))  # Nor is there a flock.
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("FLAME_UV")
    assert "getting it with pip" in finish(start(python=os.path.realpath(sys.executable)))
    assert installed() == "1"


def test_a_folder_of_the_users_own_is_refused_untouched():
    FOLDER.mkdir(parents=True)
    (FOLDER / "thesis.tex").write_text("years")
    assert "did not put there" in finish(start(), 1)
    assert os.listdir(FOLDER) == ["thesis.tex"]


def test_bad_arguments_are_explained():
    assert "usage" in finish(start("one", "too many"), 2)
    assert "cannot read the preferred" in finish(start("absent.txt"), 1)
    FOLDER.parent.touch()
    assert "Choose a writable folder" in finish(start(), 1)
