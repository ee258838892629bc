import contextlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import termios
import tomllib
from pathlib import Path

import pytest

import flame_rl
from drivers import Driver, command, flame
from small_runs import TINY_FLAGS, outcome, rows, train

TRAIN = ["train", "ppo", "--env=faulty_envs:Match", "--iterations=4", *TINY_FLAGS]
A2C = Path(__file__).parents[2] / "examples/a2c/a2c.py"


def succeed(*arguments):
    driver = flame(*arguments)
    assert (driver.status, driver.stderr) == (0, "")
    return driver.stdout


def test_the_command_trains_as_the_function_does_and_prints_plain_lines_to_a_pipe():
    done = subprocess.run(
        [sys.executable, "-m", "flame_rl", *TRAIN, "--seed=2", "--out=flags"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        check=True,
    )
    assert outcome("flags") == outcome(train(seed=2).folder)
    assert not re.search(rb"[\x1b\r]", done.stdout)
    *_, last, ending = done.stdout.decode().splitlines()
    assert re.fullmatch(r"iteration 4  128 steps  [\d,]+ steps/s  return [\d.]+", last)
    assert ending.endswith("The run is in flags")


def test_a_terminal_gets_a_live_line_and_its_cursor_back(monkeypatch):
    Path("slow.py").write_text("import time\ndef pause(*_): time.sleep(0.2)\n")
    monkeypatch.setenv("TERM", "xterm")
    for name in ("COLUMNS", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    terminal, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    main = command(*TRAIN, "--set=callbacks=slow:pause")
    with Driver(main, stdout=os.ttyname(theirs)) as driver, open(terminal, "rb", 0) as screen:
        shown = screen.read(1)
        os.close(theirs)
        with contextlib.suppress(OSError):  # The end of a terminal's output.
            while chunk := screen.read(4096):
                shown += chunk
        assert driver.wait().status == 0
    assert re.search(rb"\d+ steps  [\d,]+ steps/s  return \S+  \d+:\d\d left", shown)
    assert shown.count(b"\x1b[2K") >= 2
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")


def test_a_closed_pipe_does_not_end_the_run():
    run = command(*TRAIN, "--out=run")

    def main():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        run()

    with Driver(main) as driver:
        assert (driver.wait().status, driver.stderr) == (0, "")
    assert len(rows("run")) == 4


def test_a_runs_own_config_repeats_it_and_flags_win_over_the_file():
    train(seed=7, env_kwargs={"length": 5})
    succeed("train", "ppo", "--config=run/config.toml", "--out=again", "--workers=0")
    assert outcome("again") == outcome("run")
    changes = ["--steps=64", "--set", "max-grad-norm=2", "--init=run"]
    succeed("train", "ppo", "--config=run/config.toml", "--out=other", "--workers=0", *changes)
    config = tomllib.loads(Path("other/config.toml").read_text())
    assert (config["seed"], config["init"], config["settings"]["max_grad_norm"]) == (7, "run", 2)
    assert len(rows("other")) == 2


def test_the_same_command_requeues_and_resume_extends():
    succeed(*TRAIN, "--out=run", "--resume")
    assert "has finished" in succeed(*TRAIN, "--out=run", "--resume")
    succeed("resume", "run", "--iterations=6", "--workers=0")
    assert [row["iteration"] for row in rows("run")] == [1, 2, 3, 4, 5, 6]


def test_help_lists_an_algorithms_settings():
    text = succeed("train", "ppo", "--help")
    assert re.search(r"minibatch=\d+ +About the steps", text)
    assert re.search(r"horizon=\d+ +Steps of each env", text)


@pytest.mark.slow
def test_the_a2c_example_learns_and_resumes_exactly():
    source = A2C.read_text()
    assert len(source.splitlines()) < 80
    assert not re.search(r"from flame|import flame_rl\.|\._[a-z]", source)
    shutil.copy(A2C, ".")
    a2c = ["train", "a2c:A2C", "--env=faulty_envs:Match", "--set=gamma=0.5", "--set=lr=0.01"]
    alone = {"gamma": 0.5, "lr": 0.01, "iterations": 30, "out": "alone", "workers": 0}
    flame_rl.train(runpy.run_path(A2C)["A2C"], "faulty_envs:Match", **alone)
    succeed(*a2c, "--iterations=11", "--out=run", "--workers=1")
    succeed("resume", "run", "--iterations=30", "--workers=0")
    assert outcome("run") == outcome("alone")
    assert rows("run")[-1]["return_mean"] > 9


CARTPOLE = ["train", "ppo", "--env=CartPole-v1", "--workers=0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "pop", "--env=CartPole-v1"], "Did you mean 'ppo'"),
        (["train", "ppo"], "--env CartPole-v1"),
        (["train", "ppo", "--env=CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["train", "ppo", "--env=envs/maze.py:Maze"], "write envs.maze"),
        (["train", "faulty_envs:Match", *CARTPOLE[2:]], "is not an algorithm"),
        ([*CARTPOLE[:3], "--workers=1", "--set=gama=0.9"], "Did you mean 'gamma'"),
        ([*CARTPOLE, "--set=gamma"], "KEY=VALUE"),
        ([*CARTPOLE, "--set=workers=2"], "not a setting"),
        ([*CARTPOLE, "--steps=lots"], "steps must be a whole number"),
        ([*CARTPOLE, "--steps=5", "--set=steps=6"], "given twice"),
        ([*CARTPOLE, "--set=device=abacus"], "Cannot use device"),
        ([*CARTPOLE, "--config=missing.toml"], "Cannot read missing.toml"),
        (["resume", "nowhere"], "not a run folder"),
        (["resume", "nowhere", "--set=folder=x"], "not a setting"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_input_gets_one_line_a_failing_status_and_no_folder(arguments, message):
    driver = flame(*arguments)
    (line,) = driver.stderr.splitlines()
    assert driver.status == 1
    assert line.startswith("error: ")
    assert message in line
    assert not Path("runs").exists()


def test_an_error_in_the_users_loop_shows_its_traceback_and_not_the_drivers():
    Path("mine.py").write_text("def loop(env, policy, seed):\n    return 1 / 0\n")
    driver = flame(*CARTPOLE[:3], "--workers=1", "--set=collect=mine:loop")
    assert driver.status == 1
    assert 'mine.py", line 2, in loop' in driver.stderr
    assert "ZeroDivisionError" in driver.stderr
    assert "trainer.py" not in driver.stderr
