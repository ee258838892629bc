"""A head and two nodes in namespaces. The nodes have only Python, Ray and a folder of wheels."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bare_nodes import folder_of_wheels, python_with_only
from cluster_runs import TRAIN, assert_trained_as_locally, finish, read_to
from namespaces import why_no_namespaces
from process_watch import until
from ray_clusters import Cluster
from wheelhouse import demo_libraries, write_files, write_source_package

pytestmark = [
    pytest.mark.skipif(bool(why_no_namespaces()), reason=why_no_namespaces()),
    pytest.mark.xdist_group("nodes"),
]

ROOT = Path(__file__).parents[2]
FLAME = [sys.executable, "-m", "flame_rl"]


class BareCluster(Cluster):
    def __init__(self, home):
        super().__init__(0, nodes=True)
        self.home, self.nodes = home, []
        self._python = python_with_only(home / "python", "ray")
        needs = ("gymnasium[mujoco]", "greenlet", "threadpoolctl", "matplotlib")
        self._wheels = folder_of_wheels(home / "wheels", *needs)
        (home / "driver").mkdir()

    def grow(self, **changes):
        """Nodes share one cache folder, which saves building the same environment again."""
        variables = {
            "PIP_FIND_LINKS": str(self._wheels),
            "PIP_NO_INDEX": "1",
            "UV_CACHE_DIR": str(self.home / "uv"),
            "FLAME_CACHE_DIR": str(self.home / "cache"),
        }
        hidden = [self.home / "driver", sys.prefix, ROOT]
        self.nodes.append(self.add_node(self._python, 1, hidden, variables | changes))

    def lose(self):
        self.nodes.pop().kill()

    def start(self, folder, *command, **variables):
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE) | {"stderr": subprocess.STDOUT}
        variables |= {"FLAME_BACKEND": "ray"}
        return self.popen(*command, cwd=folder, variables=variables, text=True, **pipes)

    def run(self, folder, *command, status=0):
        return finish(self.start(folder, *command), status)


@pytest.fixture(scope="module")
def whole_cluster(tmp_path_factory):
    with BareCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(whole_cluster):
    while len(whole_cluster.nodes) < 2:
        whole_cluster.grow()
    return whole_cluster


@pytest.fixture
def project(whole_cluster, request):
    folder = whole_cluster.home / "driver" / request.node.name
    return write_files(folder, {"train.py": TRAIN, "requirements.txt": "flame-rl"})


def test_the_example_trains_on_bare_nodes(cluster, project):
    shutil.copytree(ROOT / "examples" / "rl", project / "rl")
    output = cluster.run(project, *FLAME, "run", "rl", "--backend", "ray", "--iterations", "6")
    assert "on 2 executors" in output
    rows = next(project.glob("runs/*/metrics.jsonl")).read_text().splitlines()
    first, *_, last = (json.loads(row)["return_mean"] for row in rows)
    assert last > 2 * first
    assert not list((cluster.home / "cache" / "work").iterdir())


def test_a_node_gets_code_data_libraries_and_local_packages_and_no_torch(cluster, project):
    program = f"""
import ctypes, importlib.util, os, socket, flame_sdk
def look():
    import local_package, sibling
    return (
        socket.gethostname().rstrip("0123456789"), sibling.NAME, open("data.txt").read(),
        ctypes.CDLL("libdemo.so.1").demo(), local_package.VERSION,
        importlib.util.find_spec("torch"), os.path.exists({str(project)!r}),
    )
with flame_sdk.Runner(dependencies=["./package"]) as runner:
    print(runner.service(look)().get())
    runner.service(lambda: __import__("sibling").fail())().get()
"""
    sibling = "NAME = 'sibling'\ndef fail():\n    raise ValueError('from a node')"
    write_files(project, {"main.py": program, "sibling.py": sibling, "data.txt": "data"})
    write_files(project, {"requirements.txt": ""})
    write_source_package(project / "package", "local_package", "7")
    demo_libraries(project / "native code")
    output = cluster.run(project, sys.executable, "main.py", status=1)
    assert "('node', 'sibling', 'data', 42, '7', None, False)" in output
    assert f'File "{project}/sibling.py", line 3' in output


def test_a_head_without_cpus_gets_no_executor(cluster, project):
    program = """
import socket, flame_sdk
class Where:
    host = staticmethod(socket.gethostname)
with flame_sdk.Runner(workers=1) as runner:
    services = [runner.service(Where()) for _ in range(4)]
    print({service.host().get().rstrip("0123456789") for service in services})
"""
    write_files(project, {"main.py": program})
    assert "{'node'}" in cluster.run(project, sys.executable, "main.py")


def test_a_node_gets_a_member_of_the_projects_workspace(cluster, project):
    pyproject = """
project = {name = "app", version = "0", dependencies = ["member"]}
tool.uv = {workspace = {members = ["../member"]}, sources = {member = {workspace = true}}}
"""
    program = """
import flame_sdk
print("version", flame_sdk.Runner().service(lambda: __import__("member").VERSION)().get())
"""
    write_files(project / "app", {"pyproject.toml": pyproject, "main.py": program})
    write_source_package(project / "member", "member", "3")
    assert "version 3" in cluster.run(project, sys.executable, "app/main.py")


def test_the_drivers_choice_of_kernels_holds_on_nodes(cluster, project):
    program = "import os, flame_sdk\nprint(flame_sdk.Runner().service(os.getenv)('MKL_CBWR').get())"
    write_files(project, {"main.py": program})
    process = cluster.start(project, sys.executable, "main.py", MKL_CBWR="COMPATIBLE")
    assert "COMPATIBLE" in process.communicate()[0]


def test_doctor_reports_on_each_node(cluster, project):
    output = cluster.run(project, *FLAME, "doctor")
    assert [host.name for host in cluster.nodes if f"{host.name}\n  ok" not in output] == []
    assert "torch" not in output


def test_weights_cross_the_network_once_for_a_node(whole_cluster, project):
    program = """
import os, flame_sdk
def received():
    return int(open("/proc/net/dev").read().partition("eth0:")[2].split()[0])
with flame_sdk.Runner(workers=2) as runner:
    ask = runner.service(lambda x: (os.getpid(), received()), resreq="cpu=0.5", warmup=2)
    on_both = lambda x: dict(runner.get([runner.submit(ask, [x], affinity=k) for k in "abab"]))
    while len(before := on_both(0)) < 2:
        pass
    after = on_both(runner.put_object(os.urandom(10**7)))
    print("copies", round((max(after.values()) - min(before.values())) / 10**7), len(after))
"""
    while len(whole_cluster.nodes) != 1:
        whole_cluster.lose() if whole_cluster.nodes else whole_cluster.grow()
    write_files(project, {"main.py": program})
    assert "copies 1 2" in whole_cluster.run(project, sys.executable, "main.py")


@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_ppo_loses_a_node_and_ends_with_the_local_weights(cluster, project, fault):
    process = cluster.start(project, sys.executable, "train.py", PAUSES="4")
    read_to(process, "paused")
    until(lambda: all(map(has_executor, cluster.nodes)))
    victim = cluster.nodes.pop()
    victim.kill() if fault == "killed" else cluster.cut_off(victim)
    assert_trained_as_locally(process, project)
    victim.kill()


def has_executor(host):
    listing = subprocess.run(host.command("sh", "-c", "cat /proc/*/cmdline"), capture_output=True)
    return b"flame_runner.executor" in listing.stdout


def test_with_no_node_left_a_run_waits_then_stops_and_a_new_node_carries_on(cluster, project):
    process = cluster.start(project, sys.executable, "train.py", PAUSES="4", FLAME_WAIT_SECONDS="1")
    read_to(process, "paused")
    cluster.lose()
    cluster.lose()
    output = process.communicate("\n")[0]
    assert "no room for an executor (cpu=1). Waiting 1 s" in output
    assert "checkpoint at iteration 4" in output
    assert "FLAME_WAIT_SECONDS" in output

    process = cluster.start(project, sys.executable, "train.py", PAUSES="")
    read_to(process, "no room for an executor (cpu=1). Waiting 300 s")
    cluster.grow()
    assert_trained_as_locally(process, project)


def test_a_node_that_joins_takes_a_share_of_the_work(whole_cluster, project):
    program = """
import socket, flame_sdk
from collections import Counter
with flame_sdk.Runner() as runner:
    host = runner.service(socket.gethostname)
    spread = lambda: Counter(runner.get([runner.submit(host, affinity=k) for k in "abcd"]))
    print("before", runner.workers, list(spread().values()), flush=True)
    while len(spread()) < 2:
        pass
    print("after", runner.workers, list(spread().values()))
"""
    while len(whole_cluster.nodes) != 1:
        whole_cluster.lose() if whole_cluster.nodes else whole_cluster.grow()
    write_files(project, {"main.py": program})
    process = whole_cluster.start(project, sys.executable, "main.py")
    assert "before 1 [4]" in read_to(process, "before")
    whole_cluster.grow()
    assert "after 2 [2, 2]" in process.communicate()[0]


def test_a_failed_set_up_names_the_node_and_gives_uvs_reason(cluster, project):
    write_files(project, {"main.py": "import flame_sdk\nflame_sdk.Runner().service(abs)(1).get()"})
    write_files(project, {"requirements.txt": "no-such-package"})
    output = cluster.run(project, sys.executable, "main.py", status=1)
    assert any(f"on {host.name} (10.77.0." in output for host in cluster.nodes)
    assert "could not be set up" in output
    assert "no-such-package was not found" in " ".join(output.split())
