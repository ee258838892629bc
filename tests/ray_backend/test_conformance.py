"""Runs the Runner's own tests again, on Ray."""

import subprocess
import sys
from pathlib import Path

import pytest

from ray_clusters import Cluster

pytestmark = pytest.mark.xdist_group("conformance")

SUITE = sorted(Path(__file__).parents[1].glob("sdk/test_*.py"))


@pytest.fixture(scope="module")
def cluster():
    with Cluster(8, gpus=2, resources={"licence": 1}) as cluster:
        yield cluster


@pytest.mark.parametrize("module", SUITE, ids=lambda path: path.stem)
def test_the_ray_back_end_conforms(cluster, module, tmp_path):
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "-pno:cacheprovider", "--tb=short"]
    process = cluster.popen(
        *(*command, "--durations=4", f"--basetemp={tmp_path}/inner", module),
        cwd=tmp_path,
        variables={"TEST_BACKEND": "ray"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(process.communicate()[0])
    assert process.returncode == 0
