"""With shards too, one seed gives one result, whatever runs it and whatever befalls it."""

import functools
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

import small_runs
from batched_envs import Gusty, widen
from drivers import Driver, drive, wait_until
from faulty_envs import Match, notes
from flame_rl.connectors import FrameStack
from flame_sdk import Runner, TaskError
from process_watch import open_files
from sharded import PolicyGradient, Stricken
from small_runs import after, collect_episode, curriculum, outcome, signal_after
from toy_envs import NestedCue

pytestmark = pytest.mark.xdist_group("shards")


def with_batch_norm(observation_space, output_space):
    layers = torch.nn.Linear(observation_space.shape[0], 4), torch.nn.BatchNorm1d(4)
    return torch.nn.Sequential(*layers, torch.nn.Linear(4, output_space.shape[0]))


NOT_PPO = {"epochs": None, "minibatch": None}
CASES = {
    "ppo": {"env": "Hopper-v5", "eval_every": 2, "eval_episodes": 2, "target_kl": 1e-4},
    "a memory": {"memory": "lstm", "memory_size": 4, "sequence": 4},
    "a batched env's curriculum": {"env": Gusty, "callbacks": [widen]},
    "a curriculum that reads episodes": {"callbacks": [curriculum]},
    "a privileged critic": {"env": NestedCue, "critic_keys": ["noise"]},
    "buffers": {"network": with_batch_norm},
    "stacked frames": {"connectors": [FrameStack(2)]},
    "an own loop": NOT_PPO | {"algorithm": "reinforce", "collect": collect_episode},
    "distill": {"algorithm": "distill", "teacher": "teacher"},
    "an own algorithm": NOT_PPO | {"algorithm": PolicyGradient, "env": "CartPole-v1", "horizon": 0},
}


def train(**changes):
    arguments = small_runs.arguments(Match, shards=4, envs=8, groups=4, episodes_per_iteration=8)
    arguments |= ({"workers": None} if "runner" in changes else {}) | changes
    return small_runs.flame_rl.train(**{k: v for k, v in arguments.items() if v is not None})


@pytest.fixture(scope="module")
def runner():
    with Runner(workers=2) as runner:
        yield runner


@pytest.mark.parametrize("name", CASES)
def test_executors_and_a_resume_change_nothing(name, runner):
    case = CASES[name]
    if "teacher" in case:
        small_runs.train(memory="gru", out="teacher")
    train(**case, out="alone")
    callbacks = [*case.get("callbacks", ()), signal_after(2, signal.SIGINT)]
    with pytest.raises(KeyboardInterrupt):
        train(**case | {"callbacks": callbacks}, runner=runner)
    assert len(small_runs.rows("run")) == 2
    train(**case | {"callbacks": callbacks[:-1]}, resume=True)
    assert outcome("run") == outcome("alone")
    first = small_runs.tensors("run", "checkpoints/00000000.safetensors")
    assert any(first[k] != x for k, x in small_runs.tensors("run").items() if ".actor." in k)


@pytest.mark.parametrize("workers", [1, 4])
def test_any_number_of_executors_changes_nothing(workers):
    train(out="alone")
    train(workers=workers)
    assert outcome("run") == outcome("alone")


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "trying it again"), (signal.SIGSTOP, "s late")]
)
def test_an_executor_that_dies_or_hangs_in_an_exchange_changes_nothing(
    number, words, runner, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("FLAME_SHARD_SECONDS", "4")
    armed = tmp_path / "armed"
    how = {"algorithm": Stricken, "armed": str(armed), "signal": int(number), "epochs": 8}
    train(**how, out="alone")
    train(**how, runner=runner, callbacks=[after(2, armed.touch)])
    assert len(notes(f"{armed}.journal")) == 1
    assert words in caplog.text
    assert outcome("run") == outcome("alone")


@pytest.mark.parametrize("is_alone", [True, False])
def test_an_error_in_one_shard_ends_the_run_at_its_last_whole_iteration(is_alone, runner, tmp_path):
    armed = tmp_path / "armed"
    how = {"algorithm": Stricken, "armed": str(armed), "signal": 0}
    where = {} if is_alone else {"runner": runner}
    with pytest.raises(TaskError, match="in the last shard"):
        train(**how, **where, callbacks=[after(2, armed.touch)])
    assert small_runs.checkpoints()[-1] == 2
    train(**how, resume=True, callbacks=[])
    train(**how, out="alone")
    assert outcome("run") == outcome("alone")


def test_a_killed_driver_leaves_nothing_and_resumes_on_other_executors(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    named = set(os.listdir("/dev/shm"))

    def wait(run, metrics, episodes):
        if metrics["iteration"] == 3:
            Path("waiting").touch()
            signal.pause()

    with Driver(
        functools.partial(train, workers=2, checkpoint_every=2, callbacks=[wait])
    ) as driver:
        wait_until(Path("waiting").exists)
        processes = driver.descendants()
        sharing = [x for x in processes if sum("memfd" in y for y in open_files(x.pid)) >= 4]
        assert len(sharing) == 2
        assert not any(psutil.Process.net_connections(x, "inet") for x in processes)
        assert len(list(scratch.glob("flame-scratch-*/shards"))) == 2
    assert not list(scratch.glob("flame-scratch-*"))
    assert {x for x in os.listdir("/dev/shm") if "flame" in x or "torch" in x} <= named
    assert drive(train, workers=1, resume=True, callbacks=[]).status == 0
    train(out="alone")
    assert outcome("run") == outcome("alone")
