"""Training on Flame gives the local weights, whatever happens to the cluster."""

import json
import shutil
from pathlib import Path

import pytest

from cluster_runs import BATCHED, SHARDED, TRAIN, assert_trained_as_locally, finish, read_to
from flame_clusters import RealFlame, StandIn, needs_flame
from process_watch import until
from small_runs import outcome

pytestmark = pytest.mark.xdist_group("training")


@pytest.fixture
def project():
    Path("train.py").write_text(TRAIN)
    return Path.cwd()


def paused(cluster, **variables):
    process = cluster.start("train.py", PAUSES="4", **variables)
    read_to(process, "paused")
    until(cluster.executors)
    return process


def test_the_example_solves_cartpole(cluster):
    shutil.copytree(Path(__file__).parents[2] / "examples" / "rl", "rl")
    process = cluster.start("-m", "flame_rl", "run", "rl", "--backend", "flame", FLAME_BACKEND="")
    assert "on 2 executors" in finish(process)
    rows = next(Path().glob("runs/*/metrics.jsonl")).read_text().splitlines()
    assert json.loads(rows[-1])["return_mean"] >= 475


@pytest.mark.parametrize("overlap", [{}, {"OVERLAP": "1"}], ids=["plain", "overlap"])
@pytest.mark.parametrize("fault", ["none", "killed worker"])
def test_ppo_has_the_local_weights(cluster, project, overlap, fault):
    process = paused(cluster, **overlap)
    if fault != "none":
        cluster.workers()[0].kill()
    assert_trained_as_locally(process, project, bool(overlap))


def test_a_batched_env_with_a_curriculum_has_the_local_weights(cluster):
    finish(cluster.drive(BATCHED.replace("BACKEND", "'flame'")))
    assert outcome("cluster") == outcome("local")


def test_shards_on_one_machine_have_the_local_weights(cluster):
    finish(cluster.drive(SHARDED.replace("BACKEND", "'flame'")))
    assert outcome("cluster") == outcome("local")


def test_a_local_run_resumes_on_flame_and_is_evaluated_there(cluster, project):
    finish(cluster.start("train.py", PAUSES="4", FLAME_BACKEND="local"), answer="stop\n")
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 3
    assert_trained_as_locally(cluster.start("train.py"), project)
    program = """
import flame_rl
policy = flame_rl.load_policy("run")
for backend in ("local", "flame"):
    how = dict(episodes=4, backend=backend, workers=1)
    lengths = [*map(len, flame_rl.collect("Hopper-v5", policy, **how))]
    print(flame_rl.evaluate(policy, "Hopper-v5", **how).mean, lengths)
"""
    *_, local, remote = finish(cluster.drive(program)).splitlines()
    assert local == remote


def test_ppo_outlives_the_executor_manager(kind, project):
    with kind() as cluster:
        process = paused(cluster)
        cluster.restart_managers()
        assert_trained_as_locally(process, project)
        assert cluster.leftovers() == []


@pytest.mark.parametrize(
    ("make_cluster", "server"),
    [
        pytest.param(StandIn, "executor manager", id="stand-in-executor manager"),
        pytest.param(StandIn, "whole node", id="stand-in-whole node", marks=pytest.mark.slow),
        *(
            pytest.param(RealFlame, server, id=server, marks=needs_flame)
            for server in ["executor manager", "whole node", "session manager", "cache"]
        ),
    ],
)
def test_ppo_outlives_a_quick_restart_of_a_server(project, make_cluster, server):
    """The run fills the cluster, so it can go on only if its lost workers give their room back."""
    with make_cluster(cpus=2) as cluster:
        process = paused(cluster, FLAME_WORKERS="2")
        if server == "cache":
            cluster.restart_cache()
        elif server == "session manager":
            cluster.restart_session_manager()
        else:
            if server == "whole node":
                cluster.kill_workers()
            cluster.restart_managers(after_draining=False)
        assert_trained_as_locally(process, project)
        assert cluster.leftovers() == []
        until(lambda: not cluster.workers())
