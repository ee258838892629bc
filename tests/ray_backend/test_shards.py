"""Shards on two nodes in namespaces, which reach each other through `torch.distributed`."""

import shutil
import subprocess
import sys

import pytest

import faulty_envs
import sharded
from cluster_runs import PPO, finish, read_to
from namespaces import why_no_namespaces
from ray_clusters import Cluster
from small_runs import outcome

pytestmark = pytest.mark.skipif(bool(why_no_namespaces()), reason=why_no_namespaces())

PROGRAM = f"""
import os, pathlib, flame_rl, flame_sdk, psutil
from sharded import Stricken

def connections():
    return sum(x.status == "ESTABLISHED" for x in psutil.Process().net_connections("tcp"))

def strike(run, metrics, episodes):
    if metrics["iteration"] == 2:
        ask = runner.service(connections)
        print("connected", all(runner.submit(ask, affinity=k).get() for k in "ab"), flush=True)
        pathlib.Path("armed").touch()
    if metrics["iteration"] == 6:
        print("paused", flush=True)
        input()

how = dict({PPO}, shards=4, iterations=8, armed=os.path.abspath("armed"), quiet=True)
flame_rl.train(Stricken, "Hopper-v5", **how, out="local", workers=0)
with flame_sdk.Runner(backend="ray", workers=2) as runner:
    flame_rl.train(Stricken, "Hopper-v5", **how, out="cluster", runner=runner, callbacks=[strike])
"""


@pytest.mark.slow
def test_they_have_the_local_weights_after_an_executor_and_then_a_node_is_lost(tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    for module in (faulty_envs, sharded):
        shutil.copy(module.__file__, tmp_path)
    with Cluster(0, nodes=True) as cluster:
        nodes = [cluster.add_node(sys.executable) for _ in range(2)]
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE) | {"stderr": subprocess.STDOUT}
        process = cluster.popen(sys.executable, "main.py", cwd=tmp_path, text=True, **pipes)
        output = read_to(process, "paused")
        assert "connected True" in output
        assert "In iteration 3 of the shards" in output
        nodes[0].kill()
        finish(process)
    assert outcome(tmp_path / "cluster") == outcome(tmp_path / "local")
