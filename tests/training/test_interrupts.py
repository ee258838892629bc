"""Ctrl-C and SIGTERM end a run with one line, no survivor, and a checkpoint to continue from."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import flame_rl
from drivers import Driver, drive, wait_until
from faulty_envs import Match, Tripwire, notes
from flame_rl.algorithms.ppo import PPO
from flame_runner.program import plain_endings
from small_runs import after, checkpoints, outcome, resume, signal_after, train

STATUS = {signal.SIGINT: 130, signal.SIGTERM: 143}


def program(**arguments):
    """Trains as `flame run` or `flame train` would, in a function that is pickled whole."""

    def main():
        with plain_endings():
            train(**arguments)

    return main


def signal_when_stuck(number, journal, **arguments):
    """To the driver's process group, as a terminal or a scheduler does."""
    with Driver(program(**arguments)) as driver:
        wait_until(lambda: notes(journal))
        os.killpg(driver.pid, number)
        return driver.wait()


@pytest.fixture
def stuck(tmp_path):
    """Builds an env that hangs once `armed` exists."""
    journal, armed = tmp_path / "journal", tmp_path / "armed"
    return lambda: Tripwire(Match, "hang", journal, armed)


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGINT, 2), (signal.SIGTERM, 1), (signal.SIGTERM, 0)]
)
def test_a_signal_does_not_wait_for_collection(number, workers, stuck):
    arm = after(2, Path("armed").touch)
    driver = signal_when_stuck(number, "journal", env=stuck, workers=workers, callbacks=[arm])
    assert driver.status == STATUS[number]
    (line,) = driver.stderr.splitlines()
    assert "checkpoint at iteration 2" in line
    flame_rl.load_policy("run", 2)
    resume(env=stuck, callbacks=[])
    assert outcome("run") == outcome(train(out="alone").folder)


def count_steps(run, metrics, episodes):
    with open("counted", "a") as file:
        print(sum(map(len, episodes)), file=file)


def test_a_signal_does_not_wait_for_evaluation(stuck):
    Path("armed").touch()
    arguments = {"eval_env": stuck, "eval_every": 3, "eval_episodes": 2}
    driver = signal_when_stuck(signal.SIGTERM, "journal", **arguments)
    assert (driver.status, checkpoints()) == (143, [0, 3])
    arguments["callbacks"] = [count_steps]
    resume(eval_env=stuck, callbacks=[count_steps])
    assert Path("counted").read_text().split() == ["32", "32"]  # Of iterations 3 and 4.
    assert outcome("run") == outcome(train(out="alone", **arguments).folder)


@pytest.mark.parametrize("number", STATUS)
def test_a_signal_during_set_up_leaves_nothing(number, tmp_path):
    def env():
        return Tripwire(Match, "hang", tmp_path / "journal", at=0)

    driver = signal_when_stuck(number, "journal", env=env, workers=1)
    assert driver.status == STATUS[number]
    (line,) = driver.stderr.splitlines()
    assert "during set-up" in line
    assert not Path("run").exists()


@pytest.mark.parametrize(("signals", "saved"), [(1, 3), (2, 2)])
def test_ctrl_c_lets_an_update_finish_and_a_second_one_does_not(signals, saved):
    class Interrupted(PPO):
        def update(self, experience, progress):
            metrics = super().update(experience, progress)
            if progress == 0.5 and not Path("signalled").exists():
                Path("signalled").touch()
                for _ in range(signals):
                    signal.raise_signal(signal.SIGINT)
            return metrics

    driver = drive(program(algorithm=Interrupted, checkpoint_every=2))
    assert driver.status == 130
    (line,) = driver.stderr.splitlines()
    assert f"checkpoint at iteration {saved}" in line
    resume(algorithm=Interrupted)
    assert outcome("run") == outcome(train(out="alone").folder)


def test_a_program_keeps_its_own_handler_and_gets_the_others_back():
    heard = []
    before = signal.getsignal(signal.SIGINT)
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append("term"))
    try:
        run = train(callbacks=[signal_after(2, signal.SIGTERM)])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (heard, len(run.metrics)) == (["term"], 4)
    assert signal.getsignal(signal.SIGINT) is before


def test_ctrl_c_while_torch_loads_ends_the_command_cleanly():
    command = [sys.executable, "-m", "flame_rl", "train", "ppo", "--env=CartPole-v1", "--workers=1"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_until(lambda: any("libtorch" in part.path for part in driver.memory_maps()))
            started = driver.children(recursive=True)
        finally:
            driver.send_signal(signal.SIGINT)
        (line,) = driver.communicate()[1].splitlines()
    assert (driver.returncode, line[:7]) == (130, "Stopped")
    assert started
    assert not any(process.is_running() for process in started)
