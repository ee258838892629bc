"""Each test runs on Flame's real servers, where FLAME_HOME names them, and on their stand-in."""

import pytest

from flame_clusters import KINDS


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def shared_cluster(kind):
    with kind() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """It has 2 CPUs, and the test must leave nothing on it."""
    yield shared_cluster
    assert shared_cluster.leftovers() == []
