"""What goes through the object cache arrives whole, and does not stay there."""

import pytest

from cluster_runs import finish, read_to

pytestmark = pytest.mark.xdist_group("transfer")


def test_100_mb_arrive_whole_both_ways_through_a_smaller_cache(kind):
    program = """
import numpy as np
sent = np.random.default_rng(0).integers(2, size=10**8, dtype=bool)
def flip(array):
    return np.logical_not(array), array.dtype
with Runner(workers=1) as runner:
    flipped, dtype = runner.service(flip)(sent).get()
    print(dtype, flipped.dtype, np.array_equal(flipped, ~sent))
"""
    with kind(cache_megabytes=48) as cluster:
        assert "bool bool True" in finish(cluster.drive(program))
        assert cluster.leftovers() == []


def test_the_cache_stays_flat_over_1000_iterations(cluster):
    program = """
import flame_rl
def pause(run, metrics, episodes):
    if metrics["iteration"] in (100, 1000):
        print("paused")
        input()
how = dict(iterations=1000, envs=16, groups=1, horizon=16, epochs=1, minibatch=256, workers=1)
flame_rl.train("ppo", "CartPole-v1", **how, callbacks=[pause], quiet=True)
"""
    read_to(process := cluster.drive(program), "paused")
    early = cluster.survey()["objects"]
    print(file=process.stdin, flush=True)
    read_to(process, "paused")
    assert len(early) == 3  # The job, the last request and the last reply.
    assert sorted(cluster.survey()["objects"]) == sorted(early)
    finish(process)


def test_a_worker_that_starts_after_the_cache_has_dropped_the_job_still_gets_it(cluster):
    program = """
import flamepy, pyarrow.flight as flight
with Runner(workers=1) as runner:
    print("got", runner.service(abs)(-1).get())
    cache = flight.connect(os.environ["FLAME_CACHE_ENDPOINT"])
    (name,) = (each.name for each in flamepy.list_applications() if "flame-rl" in each.labels)
    list(cache.do_action(flight.Action("DELETE", f"{name}/job".encode())))
    print("got", runner.service([2]).pop().get())
"""
    assert "got 2" in finish(cluster.drive(program))
