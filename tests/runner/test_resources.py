import os

import pytest

from flame_runner.backends.ledger import ResourceLedger
from flame_runner.resources import usable_cores, usable_memory
from flame_sdk import FlameError, ResourceRequirement
from wheelhouse import write_files


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_usable_cores_follow_affinity_and_the_control_group(files, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cores(write_files("cgroup", files)) == cores


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_usable_memory_follows_the_control_group(name):
    assert usable_memory(write_files("cgroup", {name: "1048576\n"})) == 1 << 20


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cpu=1,mem=1g,gpu=0", ResourceRequirement(1, 1 << 30)),
        (" GPU = .5, memory=1.5Mi,", ResourceRequirement(memory=3 << 19, gpu=0.5)),
        ("licence=2", ResourceRequirement(resources={"licence": 2})),
        ("", ResourceRequirement()),
    ],
)
def test_a_requirement_is_read_from_text(text, expected):
    assert ResourceRequirement.from_string(text) == expected


@pytest.mark.parametrize("text", ["cpu", "cpu=-1", "cpu=1g", "cpu=1,cpu=2", "gpu=1.5", "mem=1x"])
def test_a_bad_requirement_is_refused(text):
    with pytest.raises(FlameError):
        ResourceRequirement.from_string(text)


def test_gpu_shares_are_packed_and_keep_the_users_numbering(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    ledger, tenth = ResourceLedger({}), {"gpu": 0.1}
    assert [ledger.take(tenth) for _ in range(10)] == [["5"]] * 10
    assert ledger.take({"gpu": 1}) == ["7"]
    assert ledger.take(tenth) is None
    ledger.give_back(tenth, ["5"])
    assert ledger.take(tenth) == ["5"]
