"""Finding a cluster, sharing it, and leaving it clean."""

import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cluster_runs import finish, read_to
from flame_clusters import RealFlame, StandIn, needs_flame
from flame_sdk import Runner, SetupError
from namespaces import free_port
from process_watch import is_gone, until

pytestmark = pytest.mark.xdist_group("connection")

ABS = "with Runner(workers=1) as runner:\n    print('got', runner.service(abs)(-1).get())"
HOLD = """
with Runner() as runner:
    pid = runner.service(os.getpid)
    both = lambda: len(set(runner.get([runner.submit(pid, affinity=key) for key in "ab"])))
    while both() < 2:
        pass
    print("holding")
    input()
    print("still", both())
"""


@pytest.mark.parametrize("address", ["ray://127.0.0.1:1", "127.0.0.1:port", "127.0.0.1:1/x", " "])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(SetupError, match="HOST:PORT of the session manager"):
        Runner(backend="flame", address=address)


def test_no_cluster_at_the_address_is_said():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(SetupError, match=f"no Flame cluster at http://{address} .*--address"):
        Runner(backend="flame", address=address)


def test_a_server_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(SetupError, match=r"no Flame cluster at .*Deadline"):
            Runner(backend="flame", address=address)


def test_a_bad_lease_is_refused(monkeypatch):
    monkeypatch.setenv("FLAME_LEASE_SECONDS", "1m")
    with pytest.raises(SetupError, match="FLAME_LEASE_SECONDS must be a whole number"):
        Runner(backend="flame", address="127.0.0.1:1")


def test_the_cluster_is_found_in_flamepys_file_unless_an_address_is_given(cluster, tmp_path):
    forget = "del os.environ['FLAME_ENDPOINT'], os.environ['FLAME_CACHE_ENDPOINT']\n"
    (tmp_path / ".flame").mkdir()
    (tmp_path / ".flame/flame.yaml").write_text(f"""
current-context: ours
contexts:
  - name: ours
    cluster: {{endpoint: "{cluster.variables["FLAME_ENDPOINT"]}"}}
    cache: {{endpoint: "{cluster.variables["FLAME_CACHE_ENDPOINT"]}"}}
""")
    assert "got 1" in finish(cluster.drive(forget + ABS, HOME=str(tmp_path)))
    elsewhere = {"FLAME_ENDPOINT": "http://127.0.0.1:1", "FLAME_ADDRESS": cluster.address}
    assert "got 1" in finish(cluster.drive(ABS, **elsewhere))


def test_an_unreachable_cache_is_named(cluster):
    output = finish(cluster.drive(ABS, FLAME_CACHE_ENDPOINT="grpc://127.0.0.1:1"), 1)
    assert "object cache at grpc://127.0.0.1:1 failed" in output
    assert "FLAME_CACHE_ENDPOINT" in output


def test_a_newer_cluster_is_refused_before_anything_is_put_on_it():
    with StandIn(is_newer=True) as cluster:
        error = finish(cluster.drive(ABS), 1).splitlines()[-1]
        assert "SetupError: The object cache at" in error
        assert "Flame 0.7 and later" in error
        assert "works only with Flame 0.6: use a cluster of that version" in error
        assert cluster.leftovers() == []


def test_a_newer_flamepy_is_refused():
    Path("flamepy.py").write_text("__version__ = '0.7.0'")
    program = "import flame_sdk; flame_sdk.Runner(backend='flame')"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "SetupError: flamepy 0.7.0 is installed" in error.splitlines()[-1]
    assert 'pip install "flamepy>=0.6,<0.7"' in error.splitlines()[-1]


@pytest.mark.slow
def test_a_full_cluster_is_said_and_an_idle_driver_keeps_its_workers(cluster):
    read_to(holder := cluster.drive(HOLD), "holding")
    executors = {process.pid for process in cluster.executors()}
    output = finish(cluster.drive(ABS, FLAME_WAIT_SECONDS="10"), 1)  # Longer than the lease.
    assert "no room for an executor (cpu=1) for 10 s" in output
    read_to(waiter := cluster.drive(ABS), "no room for an executor (cpu=1). Waiting 300 s")
    assert {process.pid for process in cluster.executors()} == executors
    assert "still 2" in finish(holder)
    assert "got 1" in finish(waiter)


def test_a_share_of_a_cpu_is_said_to_take_a_whole_one(cluster):
    program = "Runner(workers=1).service(abs, resreq='cpu=0.5')(1).get()"
    assert "Flame reserves whole CPUs" in finish(cluster.drive(program))


def test_what_no_node_has_is_refused_at_once(cluster):
    output = finish(cluster.drive("Runner().service(abs, resreq='cpu=64')(1).get()"), 1)
    assert "cpu=64" in output.splitlines()[-1]


@pytest.mark.parametrize("cleaner", ["run", "doctor"])
def test_a_killed_drivers_executors_end_and_its_remains_are_removed(cluster, cleaner):
    program = """
runner = Runner(workers=1)
runner.service(lambda data: (print("busy", os.getppid()), time.sleep(600)))(bytes(10**5)).get()
"""
    read_to(driver := cluster.drive(program), "busy")
    (executor,) = cluster.executors()
    ([*psutil.Process(driver.pid).children()] if cluster.host else [driver])[0].kill()
    until(lambda: is_gone(executor.pid) and not cluster.survey()["executors"])
    (application,) = cluster.survey()["applications"]
    doctor = "-m", "flame_rl", "doctor"
    output = finish(cluster.drive(ABS) if cleaner == "run" else cluster.start(*doctor))
    assert f"Removed {application} from the Flame cluster" in output
    assert cluster.survey()["sessions"] == []


def test_the_session_of_a_replaced_worker_is_deleted_while_the_run_goes_on(cluster):
    program = """
with Runner(workers=1) as runner:
    for _ in range(2):
        print("got", runner.service(abs)(-1).get())
        input()
"""
    read_to(driver := cluster.drive(program), "got 1")
    (first,) = cluster.survey()["sessions"]
    cluster.workers()[0].kill()
    print(file=driver.stdin, flush=True)
    read_to(driver, "got 1")
    until(lambda: first not in cluster.survey()["sessions"])
    finish(driver)


def test_a_run_deletes_our_sessions_whose_application_is_gone_and_nobody_elses():
    program = """
import flamepy
for name in ("flame-rl-0123456789abcdef", "flame-rl-of-a-colleague"):
    flamepy.register_application(name, flamepy.ApplicationAttributes(command="true"))
    flamepy.create_session(name, session_id=f"{name}-1").close()
    flamepy.unregister_application(name)
Runner(workers=1).close()
"""
    with StandIn() as cluster:
        finish(cluster.drive(program))
        assert cluster.leftovers() == ["flame-rl-of-a-colleague-1"]


def test_code_that_is_edited_between_runs_of_one_name_is_run_as_edited(cluster):
    Path("main.py").write_text("""
import flame_sdk
with flame_sdk.Runner("same", workers=1) as runner:
    print(runner.service(lambda: __import__("sibling").WORD)().get())
""")
    for word in ("first", "other"):
        Path("sibling.py").write_text(f"WORD = {word!r}")
        assert word in finish(cluster.start("main.py"))


STACKS = """
with Runner(workers=1) as runner:
    stacks = [runner.service(list(range(20))) for _ in range(3)]
    pop = lambda: runner.get([stack.pop() for stack in stacks])
    print("first", pop())
    input()
    print("last", [pop() for _ in range(19)][-1])
"""


@needs_flame
def test_executors_keep_their_state_under_a_policy_that_binds_surplus_workers():
    with RealFlame(cpus=6, policies=["drf", "gang"]) as cluster:
        assert "last [0, 0, 0]" in finish(cluster.drive(STACKS))
        assert cluster.leftovers() == []


def test_a_worker_that_flame_releases_but_never_ends_ends_itself():
    with StandIn() as cluster:
        read_to(driver := cluster.drive(ABS + "\n    input()"), "got 1")
        cluster.restart_session_manager()
        finish(driver)
        until(lambda: not cluster.workers())


def test_a_socket_left_by_a_dead_worker_fails_only_one_binding():
    with StandIn() as cluster:
        with socket.socket(socket.AF_UNIX) as left:
            left.bind(str(cluster.home / "worker1.sock"))
        read_to(driver := cluster.drive(ABS + "\n    input()"), "got 1")
        (failure,) = cluster.survey()["events"]
        assert "transport error" in failure
        finish(driver)
        until(lambda: not cluster.workers())


def test_a_run_outlives_more_failed_bindings_than_flame_allows_a_session(cluster):
    (hook := cluster.packages / "sitecustomize.py").write_text(f"""
import os
with open({str(Path("starts").resolve())!r}, "a") as starts:
    starts.write("x")
    is_early = starts.tell() <= 7
if is_early:
    os._exit(1)
""")
    try:
        assert "got 1" in finish(cluster.drive(ABS))
    finally:
        hook.unlink()
    assert len(Path("starts").read_text()) > 7


def test_a_surplus_worker_leaves_without_taking_a_task():
    with StandIn(cpus=4) as cluster:
        read_to(process := cluster.drive(STACKS), "first")
        before = cluster.survey()["executors"]
        cluster.add_surplus_workers()
        until(lambda: len(cluster.survey()["events"]) == len(before))
        until(lambda: cluster.survey()["executors"] == before)
        assert "last [0, 0, 0]" in finish(process)


def test_a_session_that_is_given_a_worker_without_its_gpu_takes_another():
    program = """
with Runner(workers=1) as runner:
    print("got", runner.service(os.getenv, resreq="gpu=1")("CUDA_VISIBLE_DEVICES").get())
"""
    with StandIn(cpus=4, gpus=1) as cluster:
        for number in range(10):  # As many as the Runner's own attempts to start an executor.
            (cluster.home / f"small worker {number}").touch()
        assert "got 0" in finish(cluster.drive(program))
        assert not list(cluster.home.glob("small worker *"))
