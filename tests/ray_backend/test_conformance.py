"""Runs the Runner's own tests again, on Ray."""

import pytest

from conformance import assert_conforms, each_module
from ray_clusters import Cluster

pytestmark = pytest.mark.xdist_group("conformance")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(8, gpus=2, resources={"licence": 1}) as cluster:
        yield cluster


@each_module
def test_the_ray_back_end_conforms(cluster, module, tmp_path):
    assert_conforms("ray", cluster, module, tmp_path)
