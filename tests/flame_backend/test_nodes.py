"""Nodes that have only Python, flamepy and a folder of wheels, and nodes that lack even those."""

import shutil
import sys
from pathlib import Path

import pytest

from bare_nodes import folder_of_wheels, python_with_only
from cluster_runs import TRAIN, assert_trained_as_locally, finish
from wheelhouse import demo_libraries, write_files, write_source_package

pytestmark = pytest.mark.xdist_group("nodes")

ABS = "Runner(workers=1).service(abs)(-1).get()"


@pytest.fixture(scope="module")
def shared_cluster(kind, tmp_path_factory):
    home = tmp_path_factory.mktemp("node")
    wheels = folder_of_wheels(home / "wheels", "gymnasium[mujoco]", "greenlet", "threadpoolctl")
    variables = {"PIP_FIND_LINKS": str(wheels), "PIP_NO_INDEX": "1"}
    with kind(python=python_with_only(home / "python"), variables=variables) as cluster:
        yield cluster


def test_ppo_trains_on_nodes_without_torch(cluster):
    project = write_files(Path.cwd(), {"train.py": TRAIN, "requirements.txt": "flame-rl"})
    assert_trained_as_locally(cluster.start("train.py"), project)
    assert not list(cluster.home.rglob("torch"))
    output = finish(cluster.start("-m", "flame_rl", "doctor"))
    assert "ok    episode" in output
    assert "torch" not in output


def test_a_node_gets_code_data_libraries_and_local_packages_and_not_flames(cluster):
    program = """
import ctypes, importlib.util, flame_sdk
def look():
    import local_package, sibling
    return (
        sibling.NAME, open("data.txt").read(), ctypes.CDLL("libdemo.so.1").demo(),
        local_package.VERSION, importlib.util.find_spec("flamepy"),
    )
with flame_sdk.Runner(dependencies=["./package"], workers=1) as runner:
    print(runner.service(look)().get())
"""
    files = {"main.py": program, "sibling.py": "NAME = 'sibling'", "data.txt": "data"}
    project = write_files(Path.cwd(), files)
    write_source_package(project / "package", "local_package", "7")
    demo_libraries(project / "native code")
    assert "('sibling', 'data', 42, '7', None)" in finish(cluster.start("main.py"))


def test_a_failed_install_gives_uvs_reason(cluster):
    Path("requirements.txt").write_text("no-such-package")
    output = finish(cluster.drive(ABS), 1)
    assert "could not be set up" in output
    assert "no-such-package was not found" in " ".join(output.split())


def test_another_python_is_refused_before_anything_is_unpickled(kind):
    with kind() as cluster:
        (cluster.packages / "sitecustomize.py").write_text("""
import flamepy, pickle, pyarrow.flight, sys
pickle.loads, sys.version_info = None, (3, 99, 0)
""")
        output = finish(cluster.drive(ABS), 1)
        assert "runs Python 3.99 and the driver Python {}.{},".format(*sys.version_info) in output
        assert cluster.leftovers() == []


def test_a_worker_that_cannot_start_is_reported_and_gives_its_room_back(kind):
    with kind() as cluster:
        shutil.rmtree(cluster.packages / "flamepy")
        (cluster.packages / "flamepy.py").write_text("raise ImportError")
        output = finish(cluster.drive(ABS), 1)
        assert "Flame could not start a worker" in output
        assert "with flamepy 0.6 in $FLAME_HOME/lib/" in output
        assert cluster.leftovers() == []
