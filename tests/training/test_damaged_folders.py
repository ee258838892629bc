"""Run folders that were edited, copied in part, or lie on a cluster's file system."""

import errno
import fcntl
import math
import os
import shutil
import stat
from pathlib import Path

import pytest

import flame_rl
from flame_rl.errors import InputError
from small_runs import after, files, outcome, resume, tensors, train

DQN = {"algorithm": "dqn", "env": "CartPole-v1", "warm_up": 8, "capacity": 100, "iterations": 2}


def edit(name, old, new):
    text = Path("run", name).read_text()
    assert old in text
    Path("run", name).write_text(text.replace(old, new, 1))


def test_a_policy_without_checkpoints_is_not_trained_over():
    train()
    shutil.rmtree("run/checkpoints")
    os.unlink("run/metrics.jsonl")
    before = files("run")
    with pytest.raises(InputError, match=r"no checkpoints.*--init"):
        resume(iterations=8)
    assert files("run") == before


def test_a_missing_config_is_named():
    train()
    os.unlink("run/config.toml")
    with pytest.raises(InputError, match=r"no config.toml.*--init"):
        train(resume=True)


def test_a_policy_newer_than_the_last_checkpoint_is_kept_aside(caplog):
    train()
    trained = tensors("run")
    os.unlink("run/checkpoints/00000004.safetensors")
    with pytest.raises(ZeroDivisionError):
        resume(callbacks=[after(1, lambda: 1 / 0)])
    assert tensors("run", "policy-before-resume-1.safetensors") == trained != tensors("run")
    assert Path("run/best-before-resume-1.safetensors").exists()
    assert "policy-before-resume-1" in caplog.text


def test_a_policy_in_a_checkpoints_place_counts_as_damaged():
    expected = outcome(train(checkpoint_every=1).folder)
    shutil.copy("run/policy.safetensors", "run/checkpoints/00000004.safetensors")
    assert outcome(resume().folder) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("envs = 8", "envs = 16", "config.toml: it has other envs or groups. Undo"),
        ("groups = 2", "groups = 1", "other envs or groups"),
        ("capacity = 100", "capacity = 50", "does not fit the settings in its config.toml"),
        ('"dqn"', "33", "config.toml, algorithm is 33. It must be text"),
        ('"CartPole-v1"', "[]", "config.toml, env is"),
        ("[versions]", "[[versions]]", "versions is .* It must be a table"),
        ("seed = 0", "seed = " + "[" * 2000 + "]" * 2000, "config.toml is damaged"),
    ],
    ids=lambda text: text[:12],
)
def test_an_edited_config_is_named_and_nothing_is_lost(old, new, message):
    flame_rl.train(**DQN, out="run", workers=0, quiet=True)
    edit("config.toml", old, new)
    trained = tensors("run")
    with pytest.raises(InputError, match=message):
        resume(iterations=4)
    edit("config.toml", new, old)
    assert tensors("run") == trained
    assert resume(iterations=4).metrics[-1]["iteration"] == 4


@pytest.mark.parametrize("value", ["null", '"1"', "[" * 2000], ids=["null", "text", "deep"])
def test_a_row_of_metrics_that_cannot_be_read_is_passed_over(value):
    train()
    edit("metrics.jsonl", '"iteration": 1', f'"iteration": {value}')
    assert [row["iteration"] for row in resume(iterations=5).metrics] == [2, 3, 4, 5]


def test_layers_too_large_for_memory_are_refused_before_they_are_built():
    with pytest.raises(InputError, match=r"GB to train.*Lower hidden"):
        train(hidden=(65_536,) * 100)


def test_endless_time_limits_are_none():
    train(envs=1, iterations=1, step_timeout=math.inf, checkpoint_seconds="inf")
    assert resume(iterations=2, step_timeout=1e12).settings.checkpoint_seconds == math.inf


def test_a_file_system_without_locks_or_folder_syncs_holds_a_run(monkeypatch, caplog):
    def refuse(number):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", lambda *_: refuse(errno.ENOSYS))
    monkeypatch.setattr(
        os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and refuse(errno.EINVAL)
    )
    assert len(train().metrics) == 4
    assert "Cannot lock" in caplog.text


def test_a_folder_that_ray_will_delete_is_refused():
    with pytest.raises(InputError, match="Ray deletes"):
        train(out="session/runtime_resources/working_dir_files/_ray_pkg_1/run")
