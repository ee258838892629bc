"""Attaching to a cluster of one node, sharing it, and leaving it clean."""

import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import uv

import toy_games
from cluster_runs import BATCHED, ROBOT, finish
from flame_sdk import Runner, SetupError
from process_watch import is_gone, until
from ray_clusters import Cluster
from small_runs import outcome

pytestmark = pytest.mark.xdist_group("connection")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as cluster:
        yield cluster


@pytest.fixture
def start(cluster, tmp_path):
    started = []

    def start(source):
        program = "import os, ray, time\nfrom flame_sdk import *\n" + textwrap.dedent(source)
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE) | {"stderr": subprocess.STDOUT}
        command = [sys.executable, "-uc", program]
        started.append(cluster.popen(*command, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.stdin.close()  # One that waits for input must not keep its CPUs.


FREE_CPUS = """
while ray.available_resources().get("CPU") != 2:
    time.sleep(0.05)
print("all free")
"""


def test_a_program_keeps_its_own_connection_and_gets_its_cpus_back(start):
    program = """
from flame_runner.backends import cluster
cluster._PLACING_SECONDS = 999  # Room that we hold ourselves is made without that wait.
ray.init("auto")
with Runner(backend="ray") as runner:
    print(runner.workers, runner.service(abs)(-1).get())
    # These need a CPU that the shared executors hold, or none at all.
    print(runner.service(abs, resreq="cpu=2")(-2).get(), runner.service([3]).pop().get())
    try:
        runner.service(abs, resreq="cpu=0.00001")(0).get()
    except SetupError as error:
        print(str(error).partition(" {")[0])
    # The shared executors come back, even for calls that have an affinity.
    pid = runner.service(lambda: time.sleep(0.05) or os.getpid())
    print(type(pid().get()))
    while len(set(runner.get([runner.submit(pid, affinity=key) for key in "ab"]))) < 2:
        pass
try:
    Runner(backend="ray", address="127.0.0.1:1")
except SetupError as error:
    print(error)
"""
    output = start(program + FREE_CPUS).communicate()[0]
    assert "2 1\n2 3\nRay cannot reserve\n<class 'int'>\nThis program is connected to" in output
    assert output.endswith("all free\n")


def test_objects_leave_rays_store_with_their_last_ref(start):
    program = """
def wait_for(condition):
    deadline, name = time.monotonic() + 60, "object_store_memory"
    while not condition(used := ray.cluster_resources()[name] - ray.available_resources()[name]):
        assert time.monotonic() < deadline, used
        time.sleep(0.05)

with Runner(backend="ray", workers=1) as runner:
    size = runner.service(len)
    refs = [runner.put_object(bytes(1_000_000)) for _ in range(60)]
    print({size(ref).get() for ref in refs})
    wait_for(lambda used: used > 55e6)
    refs.clear()
    wait_for(lambda used: used < 10e6)
"""
    assert start(program).communicate()[0] == "{1000000}\n"


def test_two_runs_share_a_cluster_and_leave_no_connection(start):
    program = """
with Runner("same name", True, backend="ray", workers=1) as runner:
    state = runner.service([])
    state.append(os.getpid())
    print(runner.service(abs)(-1).get())
    input()
    print(state.copy().get() == [os.getpid()])
print(ray.is_initialized())
"""
    drivers = [start(program), start(program)]
    assert [driver.stdout.readline() for driver in drivers] == ["1\n"] * 2
    assert [driver.communicate("\n")[0] for driver in drivers] == ["True\nFalse\n"] * 2


def test_shutting_ray_down_ends_the_calls_and_does_not_connect_again(start):
    program = """
with Runner(backend="ray", workers=1) as runner:
    sleep = runner.service(time.sleep)
    sleep(0).get()
    future = sleep(999)
    ray.shutdown()
    try:
        future.get()
    except SetupError as error:
        print(error)
print(ray.is_initialized())
"""
    assert start(program).communicate()[0].endswith("Close the Runner first.\nFalse\n")


def test_a_fault_in_a_link_ends_its_calls_and_lets_the_runner_close(start):
    program = """
from flame_runner.backends.ray.link import ExecutorActor
ExecutorActor.call = lambda *_: 1 / 0
with Runner(backend="ray", workers=1) as runner:
    runner.service(abs)(1).get()
"""
    assert "failed with ZeroDivisionError" in start(program).communicate()[0]


def test_a_killed_driver_frees_its_cpus_and_even_a_daemon(start, tmp_path):
    mark = f"daemon of {tmp_path}"
    program = f"""
import subprocess
def daemon():
    subprocess.Popen(["bash", "-c", 'exec -a "$0" sleep 999', {mark!r}], start_new_session=True)
runner = Runner(backend="ray")
runner.service(daemon)().get()
input()
os.kill(os.getpid(), 9)
"""
    driver = start(program)
    (daemon,) = until(
        lambda: [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
    )
    driver.communicate("\n")
    until(lambda: is_gone(daemon.pid))
    assert start('ray.init("auto")' + FREE_CPUS).communicate()[0].endswith("all free\n")


@pytest.mark.parametrize(
    ("change", "shown"),
    [("ray.__version__ = '2.0.0'", "Ray: 2.0.0"), ("sys.version_info = (3, 99, 1)", "3.99.1")],
)
def test_another_version_is_refused_with_both_named(start, change, shown):
    program = f"""
import sys
from flame_runner.backends.ray import connection
{change}
connection.attach(None)
"""
    last = start(program).communicate()[0].splitlines()[-1]
    assert "SetupError: Cannot join the Ray cluster" in last
    assert "The cluster was started with" in last
    assert shown in last


def test_no_cluster_at_the_address_is_said_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address, start = f"127.0.0.1:{unused.getsockname()[1]}", time.monotonic()
        with pytest.raises(SetupError, match=f"no Ray cluster at {address}.*ray start --head"):
            Runner(backend="ray", address=address)
    assert time.monotonic() - start < 20


def test_a_server_that_is_not_ray_is_given_up_on(start):
    program = """
import socket
from flame_runner.backends.ray import connection
connection.CONNECT_SECONDS = 1
server = socket.create_server(("127.0.0.1", 0))
Runner(backend="ray", address="127.0.0.1:%d" % server.getsockname()[1])
"""
    assert "took this driver within 1 s" in start(program).communicate()[0]


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "127.0.0.1"])
def test_an_address_that_is_no_head_is_refused_and_starts_no_cluster(address):
    with pytest.raises(SetupError, match="HOST:PORT of the head"):
        Runner(backend="ray", address=address)


def test_a_league_with_its_learners_on_ray_has_the_local_weights(start, tmp_path):
    program = f"""
import shutil
shutil.copy({toy_games.__file__!r}, ".")
open("requirements.txt", "w").write("flame-rl[multiagent]\\ntorch\\n")
import flame_rl
how = dict(league=dict(patience=2), iterations=3, envs=4, horizon=8, hidden=[8], quiet=True)
flame_rl.train("ppo", "toy_games:Nim", **how, out="local", workers=0)
flame_rl.train("ppo", "toy_games:Nim", **how, out="ray", backend="ray", workers=1, learners=1)
"""
    process = start(program)
    output = process.stdout.read()
    assert process.wait() == 0, output
    assert outcome(tmp_path / "ray") == outcome(tmp_path / "local")


@pytest.mark.parametrize("program", [BATCHED, ROBOT], ids=["BatchedEnv", "MujocoTask"])
def test_a_batched_env_with_a_curriculum_has_the_local_weights(program, start, tmp_path):
    finish(start(program.replace("BACKEND", "'ray'")))
    assert outcome(tmp_path / "cluster") == outcome(tmp_path / "local")


@pytest.mark.slow
def test_overlap_compile_precision_and_scale_give_the_local_weights(start, tmp_path):
    program = """
import flame_rl
how = dict(scale=3, overlap=True, compile=True, precision="bf16", iterations=4, hidden=[8])
flame_rl.train("ppo", "Acrobot-v1", **how, out="local", workers=0)
flame_rl.train("ppo", "Acrobot-v1", **how, out="ray", backend="ray", workers=2)
"""
    process = start(program)
    output = process.stdout.read()
    assert process.wait() == 0, output
    assert outcome(tmp_path / "ray") == outcome(tmp_path / "local")


def test_a_wrong_token_is_named(start):
    program = """
import subprocess, sys
wrong = os.environ | {"RAY_AUTH_TOKEN": "0" * 64}
program = "import flame_sdk; flame_sdk.Runner(backend='ray')"
subprocess.run([sys.executable, "-c", program], env=wrong)
"""
    assert "wants an authentication token" in start(program).communicate()[0].splitlines()[-1]


def test_under_uv_run_ray_sets_up_no_environment_of_its_own(cluster, tmp_path):
    (tmp_path / "main.py").write_text("""
import ray, flame_sdk
with flame_sdk.Runner(backend="ray", workers=1) as runner:
    print(runner.service(abs)(-1).get(), dict(ray.get_runtime_context().runtime_env))
""")
    command = [uv.find_uv_bin(), "run", "--no-project", "--python", sys.executable, "main.py"]
    process = cluster.popen(*command, cwd=tmp_path, text=True, stdout=subprocess.PIPE)
    assert process.communicate()[0] == "1 {}\n"


def test_learners_wait_for_a_gpu_that_an_autoscaler_could_add(start):
    program = f"""
import shutil, flame_rl
shutil.copy({toy_games.__file__!r}, ".")
os.environ["FLAME_WAIT_SECONDS"] = "1"
flame_rl.train("ppo", "toy_games:Nim", backend="ray", workers=1, learners=1, learner_gpu=0.5)
"""
    last = start(program).communicate()[0].splitlines()[-1]
    assert "no room for an executor (gpu=0.5) for 1 s" in last


@pytest.mark.slow
def test_a_search_is_the_one_that_runs_locally(start, tmp_path):
    program = """
import flame_rl
how = dict(vary={"lr": "log(1e-4, 1e-1)"}, trials=8, seeds=1, iterations=9, envs=4, epochs=1)
for backend, workers in (("ray", 2), ("local", 0)):
    where = dict(out=backend, backend=backend, workers=workers, quiet=True)
    result = flame_rl.sweep("ppo", "CartPole-v1", **how, **where)
    print([(x.settings, x.score, x.env_steps) for x in result.trials], result.winner)
"""
    output = (process := start(program)).communicate()[0]
    assert process.returncode == 0, output
    assert output.splitlines()[-2] == output.splitlines()[-1]
    assert outcome(tmp_path / "ray/winner/seed-1") == outcome(tmp_path / "local/winner/seed-1")
