import os

import pytest

from flame_sdk import ResourceRequirement, SetupError
from process_watch import until


def devices(gate):
    return gate.hold(os.environ["CUDA_VISIBLE_DEVICES"])


@pytest.mark.parametrize(
    ("share", "keys", "distinct"), [(1, [None, None], ["0", "1"]), (0.5, ["a", "b"], ["0"])]
)
def test_calls_spread_over_gpu_shares_and_see_their_devices(
    equipped_runner, gate, backend, share, keys, distinct
):
    if backend["backend"] == "flame":  # It reserves whole GPUs.
        distinct = ["0", "1"]
    service = equipped_runner.service(devices, resreq=ResourceRequirement(gpu=share))
    futures = [equipped_runner.submit(service, [gate], affinity=key) for key in keys]
    until(lambda: len(gate.arrivals()) == 2)
    gate.open()
    assert sorted(set(equipped_runner.get(futures))) == distinct


def test_one_licence_runs_one_call_at_a_time_across_services(equipped_runner, tmp_path):
    def licensed(n):
        (tmp_path / "taken").mkdir()
        sum(range(100_000))
        (tmp_path / "taken").rmdir()
        return n

    services = [
        equipped_runner.service(licensed, resreq=r) for r in ("licence=1", "licence=1,gpu=1")
    ]
    assert equipped_runner.get([services[n % 2](n) for n in range(12)]) == list(range(12))


@pytest.mark.parametrize("need", ["cpu=100000", "mem=9000t", "gpu=3", "licence=2", "dongle=1"])
def test_a_need_that_can_never_be_met_is_refused_at_once(equipped_runner, need):
    with pytest.raises(SetupError, match=rf"abs needs {need.partition('=')[0]}.* in all"):
        equipped_runner.service(abs, resreq=need)


def test_an_instance_holds_its_resource_until_it_closes(equipped_runner):
    earlier = equipped_runner.service(abs, resreq="licence=1")
    assert earlier(-1).get() == 1
    holder = equipped_runner.service([], resreq="licence=1")
    assert holder.copy().get() == []
    with pytest.raises(SetupError, match="fixed services hold 1"):
        earlier(-2).get()
    holder.close()
    assert earlier(-3).get() == 3


@pytest.mark.parametrize(
    ("setting", "resreq", "expected"), [(None, None, "1"), ("3", None, "3"), ("3", "cpu=1", "3")]
)
def test_executors_use_one_thread_unless_told(open_runner, monkeypatch, setting, resreq, expected):
    names = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    if setting:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
    read = open_runner().service(lambda: [os.environ[name] for name in names], resreq=resreq)
    assert read().get() == [expected] * 3
    assert [os.environ.get(name) for name in names] == [setting, None, None]
