"""Runs the Runner's own tests again, on Flame and on its stand-in."""

import pytest

from conformance import assert_conforms, each_module
from process_watch import until

pytestmark = [pytest.mark.xdist_group("conformance"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def shared_cluster(kind):
    with kind(cpus=8, gpus=2) as cluster:
        yield cluster


@each_module
def test_the_flame_back_end_conforms(cluster, module, tmp_path):
    assert_conforms("flame", cluster, module, tmp_path)
    if module.stem in ("test_drivers", "test_failures"):  # A later run removes a killed driver's.
        until(lambda: cluster.drive("Runner(workers=1).close()").wait() or not cluster.leftovers())
