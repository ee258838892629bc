"""A search decides only on evidence, and a sweep stays what it was when it began."""

import errno
import json
import os
import shutil
import signal
import weakref
from pathlib import Path

import pytest

import flame_rl
from drivers import flame
from faulty_envs import Match
from flame_rl.experiments import trial
from small_runs import TINY, files, outcome, train

SHORT = TINY | {"iterations": 2, "seeds": 1, "out": "s", "workers": 0, "quiet": True}


def sweep(env=Match, **changes):
    return flame_rl.sweep("ppo", env, **SHORT | changes)


def scoring(score):
    """A callback that gives the metric "mine", as a function of the learning rate and iteration."""

    def callback(run, metrics, episodes):
        metrics["mine"] = score(run.settings.lr, metrics["iteration"])

    return callback


def search(score, rates=(0.1, 0.2, 0.3), **changes):
    how = {"vary": {"lr": list(rates)}, "trials": len(rates), "iterations": 18, "objective": "mine"}
    return sweep(**how | {"callbacks": [scoring(score)]} | changes)


def iterations(result):
    return {x.settings["lr"]: x.env_steps // 32 for x in result.trials if "trial" in x.folder.name}


def test_each_point_is_tried_once_and_the_lowest_wins_with_minimize():
    found = search(lambda lr, _: lr, trials=8, minimize=True)
    assert (iterations(found), found.winner, found.score) == (
        {0.1: 18, 0.2: 2, 0.3: 2},
        {"lr": 0.1},
        0.1,
    )
    assert len(found.trials) == 4


def test_no_trial_is_dropped_on_a_tie():
    found = search(lambda lr, iteration: lr if iteration > 2 else 0)
    assert iterations(found) == {0.1: 6, 0.2: 6, 0.3: 18}


def test_no_trial_is_dropped_before_it_has_learned():
    found = search(lambda lr, iteration: lr if iteration > 1 else -lr, iterations=9)
    assert iterations(found) == {0.1: 3, 0.2: 3, 0.3: 9}


@pytest.mark.parametrize("last_number", [1, 7])
def test_a_nan_never_wins(last_number):
    found = search(lambda lr, i: float("nan") if lr == 0.3 and i > last_number else lr)
    assert found.winner == {"lr": 0.2}


def test_a_search_scores_the_policy_where_it_stands_on_whole_episodes():
    found = sweep("CartPole-v1", vary={"lr": [0.01, 0.02]}, trials=2)
    record = json.loads((found.trials[0].folder / "trial.json").read_text())["details"]["1"]
    assert (record["oldest"], record["newest"], record["episodes"]) == (2, 2, 20)


def test_a_full_disk_stops_a_search_and_decides_nothing(tmp_path):
    def score(lr, iteration):
        if lr == 0.3 and not (tmp_path / "room").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return lr

    with pytest.raises(flame_rl.FlameError, match=r"fault of its machine.*No space left"):
        search(score)
    (tmp_path / "room").touch()
    assert search(score).winner == {"lr": 0.3}


def test_a_sweep_has_five_seeds_and_takes_nested_keys():
    def build(arm):
        assert arm["length"] == 2
        assert arm["mass"] in (3, 4)
        return Match()

    how = {"env_kwargs": {"arm": {"length": 2, "mass": 0}}, "vary": {"env_kwargs.arm.mass": [3, 4]}}
    trials = sweep(build, **how, seeds=None, iterations=1).trials
    assert [(x.seed, x.error) for x in trials] == [(seed // 2, None) for seed in range(10)]


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_run_that_the_sweep_did_not_start_is_left_alone(has_begun):
    if has_begun:
        sweep()
    before = files(train(out="s/seed-1", seed=1).folder)
    with pytest.raises(flame_rl.InputError, match="did not start"):
        sweep(seeds=2)
    assert files(Path("s/seed-1").absolute()) == before


def test_a_continued_sweep_keeps_its_trials_names():
    sweep("CartPole-v1", vary={"connectors": [[], ["FrameStack(2)"]]})
    before = sorted(Path("s").iterdir())
    assert flame("resume", "s", "--workers=0").status == 0
    assert sorted(Path("s").iterdir()) == before


def test_a_sweep_refuses_another_start_under_the_same_name():
    train(out="start")
    sweep(init="start")
    flame_rl.resume("start", iterations=5, workers=0, quiet=True)
    with pytest.raises(flame_rl.InputError, match="init=start had the fingerprint"):
        sweep(init="start", seeds=2)


def test_a_trial_that_failed_in_its_last_evaluation_ends_whole(tmp_path):
    class Licensed(Match):
        def step(self, action):
            assert (tmp_path / "licence").exists()
            return super().step(action)

    with pytest.raises(flame_rl.InputError, match="Every trial failed"):
        sweep(eval_env=Licensed)
    (tmp_path / "licence").touch()
    (only,) = sweep(eval_env=Licensed).trials
    assert outcome(only.folder) == outcome(train(eval_env=Licensed, iterations=2).folder)


def test_a_trial_gives_its_memory_back():
    def count(run, metrics, episodes):
        alive = vars(trial).setdefault("_learners", weakref.WeakSet())
        alive.add(run._learner)
        metrics["alive"] = len(alive)

    found = sweep(seeds=3, callbacks=[count], objective="alive", workers=1)
    assert [x.score for x in found.trials] == [1, 1, 1]


def test_a_killed_executor_leaves_no_scratch_folder(monkeypatch, tmp_path):
    def die_once(run, metrics, episodes):
        if not (tmp_path / "folder").exists():
            (tmp_path / "folder").write_text(str(run.folder))
            os.kill(os.getpid(), signal.SIGKILL)

    assert sweep(callbacks=[die_once], workers=1).trials[0].error is None
    assert not Path((tmp_path / "folder").read_text()).parent.exists()


@pytest.mark.parametrize("name", ["grid", "search", "sac-sweep"])
def test_a_sweep_of_format_3_goes_on_with_more_seeds(name):
    shutil.copytree(Path(__file__).parents[1] / f"storage/format3/{name}", "s")
    before = json.loads(Path("s/sweep.json").read_text())
    records = {path: path.read_text() for path in Path("s").glob("**/trial.json")}
    assert flame("resume", "s", "--seeds=2", "--workers=0").status == 0
    assert json.loads(Path("s/sweep.json").read_text()).get("winner") == before.get("winner")
    assert {path: path.read_text() for path in records} == records
    assert {
        group["seeds"] for group in flame_rl.compare("s/winner" if name == "search" else "s").groups
    } == {2}
    for path in Path("s").glob("**/config.toml"):
        assert "adapt_gamma = true" not in path.read_text()
