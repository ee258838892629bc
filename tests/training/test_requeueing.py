"""With resume=True, one command starts a run, continues it, or finds it finished."""

import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import cloudpickle
import pytest

from drivers import Driver, drive, wait_until
from flame_rl.errors import InputError
from small_runs import after, curriculum, files, outcome, rows, tensors, train

PARTS = ["rollout", "algorithms", "training"]

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Drivers cannot import tests.


def train_until_killed(moment, chance, **arguments):
    """Dies at a random use of the run's files, or at a random call in one part of the package."""

    def die():
        sys.setprofile(None)
        with open("deaths", "a") as deaths:
            print(*(frame.filename for frame in traceback.extract_stack()), file=deaths)
        os.kill(os.getpid(), signal.SIGKILL)

    def die_at_file(uses):
        left = iter(range(uses, -1, -1))

        def watch(event, details):
            touches = event in ("open", "os.rename", "os.remove") and "/run/" in str(details[0])
            if touches and next(left) == 0:
                die()

        sys.addaudithook(watch)

    calls, limit, iterations = 0, None, 0

    def count(frame, *_):
        nonlocal calls
        calls += f"flame_rl/{moment}/" in frame.f_code.co_filename
        if calls == limit:
            die()

    def schedule(run, metrics, episodes):
        nonlocal limit, iterations
        iterations += 1
        if iterations == 1 and moment in PARTS:
            sys.setprofile(count)
        elif iterations == 2 and moment in PARTS:
            limit = calls + 1 + int(chance * calls)
        elif iterations == 3 and moment == "save":
            die_at_file(int(chance * 7))

    if moment == "start":
        die_at_file(int(chance * 12))
    train(**arguments, callbacks=[curriculum, schedule])


@pytest.mark.slow
def test_a_curriculum_run_killed_at_20_random_moments_ends_as_one_left_alone():
    arguments = {"iterations": 70, "checkpoint_every": 2, "eval_every": 7, "eval_episodes": 2}
    train(**arguments, out="alone", callbacks=[curriculum])
    assert rows("alone")[-1]["level"] > 10

    rng, reached = random.Random(0), []
    moments = rng.sample(PARTS * 4 + ["save"] * 5 + ["start"] * 2, 19)
    for attempt, moment in enumerate(["start", *moments]):
        placed = arguments | {"resume": True, "workers": int(attempt % 7 == 6)}
        driver = drive(train_until_killed, moment, rng.random(), **placed)
        assert driver.status == -signal.SIGKILL, driver.stderr
        reached.append(len(rows("run")) if Path("run/metrics.jsonl").exists() else 0)
    train(**arguments, resume=True, callbacks=[curriculum])

    assert outcome("run") == outcome("alone")
    best = "checkpoints/best.safetensors"
    assert tensors("run", best) == tensors("alone", best)
    assert len(set(reached)) >= 10
    for place in ("flame_rl/rollout/", "flame_rl/algorithms/", "flame_rl/storage/"):
        assert Path("deaths").read_text().count(place) >= 4
    assert not list(Path("run").rglob("*.partial"))


def test_a_finished_run_is_left_as_it_is():
    first = train(resume=True)
    before = files("run")
    again = train(resume=True, callbacks=[after(1, pytest.fail)])
    assert files("run") == before
    assert again.metrics == first.metrics
    assert again.policy.act([1, 0, 0], True) == first.policy.act([1, 0, 0], True)


def test_resuming_needs_a_folder():
    with pytest.raises(InputError, match="out="):
        train(resume=True, out=None)


def test_a_folder_is_refused_while_another_process_writes_it_and_free_once_that_is_killed():
    def stall():
        Path("stalled").touch()
        time.sleep(3600)

    with Driver(lambda: train(callbacks=[after(2, stall)])):
        wait_until(Path("stalled").exists)
        before = files("run")
        for resuming in (False, True):
            with pytest.raises(InputError, match="Another process is writing"):
                train(resume=resuming)
        assert files("run") == before
    assert len(train(resume=True, callbacks=[]).metrics) == 4


def test_a_process_forked_by_a_killed_driver_does_not_hold_its_folder():
    def fork_and_die():
        if child := os.fork():
            wait_until(Path("forked").exists)
            Path("child").write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)
        Path("forked").touch()
        time.sleep(60)
        os._exit(0)

    assert drive(train, callbacks=[after(2, fork_and_die)]).status == -signal.SIGKILL
    try:
        assert len(train(resume=True, callbacks=[]).metrics) == 4
    finally:
        os.kill(int(Path("child").read_text()), signal.SIGKILL)
