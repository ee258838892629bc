"""Training outlives its output, and the limits of the machine are named in one line."""

import contextlib
import os
import resource
import sys

import pytest

from drivers import Driver, command, drive
from small_runs import TINY_FLAGS, after, rows, train

TRAIN = ["train", "ppo", "--env=faulty_envs:Match", "--iterations=4", "--out=run", *TINY_FLAGS]


def test_a_full_disk_under_the_log_does_not_end_the_run():
    with Driver(command(*TRAIN), stdout="/dev/full") as driver:
        assert (driver.wait().status, driver.stderr, len(rows("run"))) == (0, "", 4)
    with Driver(command("eval", "run", "--env=faulty_envs:Match"), stdout="/dev/full") as driver:
        assert driver.wait().status == 1
        assert driver.stderr == "error: No space left on device. Make room on that disk.\n"


def test_a_closed_output_does_not_end_the_run():
    def main():
        sys.stdout.close()
        sys.stdout = None
        command(*TRAIN)()

    driver = drive(main)
    assert (driver.status, driver.stderr, len(rows("run"))) == (0, "", 4)


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_terminal_that_goes_away_does_not_end_the_run(term):
    def main():
        os.environ["TERM"] = term
        terminal, ours = os.openpty()
        os.dup2(ours, 1)
        train(quiet=False, callbacks=[after(2, lambda: os.close(terminal))])

    driver = drive(main)
    assert (driver.status, driver.stderr, len(rows("run"))) == (0, "", 4)


@pytest.mark.parametrize("text", ["saved to [/data] ", "loss[actor]=1 [red]x :smile: ", "a [b]\n"])
def test_what_a_callback_prints_on_a_terminal_stays_text(text, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal, theirs = os.openpty()
    callback = after(2, lambda: print(text, end="", flush=True))
    with Driver(lambda: train(quiet=False, callbacks=[callback]), stdout=os.ttyname(theirs)) as run:
        assert run.wait().status == 0, run.stderr
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(terminal, "rb", buffering=0) as screen:
        while data := screen.read(4096):
            shown += data
    assert text.strip() in shown.decode()


@pytest.mark.parametrize(
    ("limit", "settings", "remedy"),
    [
        (resource.RLIMIT_NOFILE, ["--set=step_timeout=5", "--set=envs=64"], "ulimit -n"),
        (resource.RLIMIT_DATA, ["--set=hidden=9000,9000"], "Lower hidden"),
    ],
)
def test_a_limit_of_the_process_is_named_with_its_remedy(limit, settings, remedy):
    def main():
        resource.setrlimit(limit, (32, 32) if limit == resource.RLIMIT_NOFILE else (1 << 30,) * 2)
        command(*TRAIN[:5], "--workers=0", *settings)()

    (line,) = drive(main).stderr.splitlines()
    assert remedy in line


def test_a_settings_file_that_nests_too_deeply_is_named(tmp_path):
    (tmp_path / "deep.toml").write_text("env_kwargs = " + "[" * 2000 + "]" * 2000)
    (line,) = drive(command(*TRAIN, "--config=deep.toml")).stderr.splitlines()
    assert "deep.toml nests its values too deeply" in line
