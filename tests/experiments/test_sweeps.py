"""Sweeps and searches: each trial is the run that `flame train` would give, whatever befalls it."""

import functools
import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium
import pytest

import flame_rl
from drivers import Driver, command, flame, wait_until
from faulty_envs import Match
from flame_rl.experiments import trial
from flame_sdk import Runner
from small_runs import TINY, TINY_FLAGS, outcome, train

SHORT = TINY | {"iterations": 4, "quiet": True}
SEARCH = SHORT | {"iterations": 18, "horizon": 16, "minibatch": 64, "trials": 8, "seeds": 2}
SEARCH |= {
    "vary": {"lr": "log(1e-4, 1e-1)", "activation": ["tanh", "relu"], "epochs": "uniform(1, 3)"}
}


@pytest.fixture(scope="module")
def runner():
    with Runner(workers=3) as three:
        yield three


def summary(result):
    trials = [(x.folder.name, x.settings, x.score, outcome(x.folder)) for x in result.trials]
    return trials, result.winner, result.score


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return flame_rl.sweep(
        "ppo", "CartPole-v1", out=tmp_path_factory.mktemp("a"), workers=0, **SEARCH
    )


def test_an_offline_sweep_sends_its_data_and_notices_a_change(runner):
    flame_rl.collect("CartPole-v1", None, 4, out="data", workers=0)
    how = {"data": "data", "steps": 6, "hidden": (8,), "eval_episodes": 2, "quiet": True}
    sweep = functools.partial(flame_rl.sweep, "bc", "CartPole-v1", **how, out="s", runner=runner)
    [only] = sweep(seeds=1).trials
    flame_rl.train("bc", "CartPole-v1", **how, out="run", workers=0)
    assert outcome(only.folder) == outcome("run")
    shutil.rmtree("data")
    flame_rl.collect("CartPole-v1", None, 4, seed=1, out="data", workers=0)
    with pytest.raises(flame_rl.InputError, match="Put it back"):
        sweep(seeds=2)


def test_a_search_scores_offline_trials_at_every_rung():
    data = flame_rl.collect("CartPole-v1", None, 10, workers=0)
    how = {"steps": 18, "steps_per_iteration": 2, "hidden": (8,), "eval_episodes": 2, "seeds": 1}
    how |= {"vary": {"lr": "log(1e-4, 1e-2)"}, "trials": 3, "quiet": True, "workers": 0}
    found = flame_rl.sweep("bc", "CartPole-v1", data=data, **how, stop_return=1, out="s")
    scores = [json.loads((x.folder / "trial.json").read_text())["scores"] for x in found.trials[:3]]
    # A pause does not meet stop_return, which flame train would first look at in the end.
    assert max(scores, key=len).keys() == {"0.1111", "0.3333", "1"}
    assert max(x.env_steps for x in found.trials[:3]) == 18
    assert None not in [score for each in scores for score in each.values()]


def test_datasets_with_the_same_returns_are_told_apart():
    def logged(action):
        made = flame_rl.Episode([0, 0, 0, 0])
        made.add(action, [0, 0, 0, 0], 1, True, False)
        return [made]

    how = {"steps": 2, "hidden": (8,), "eval_episodes": 1, "seeds": 1, "quiet": True, "workers": 0}
    vary = {"data": [logged(0), logged(1)]}
    first, second = flame_rl.sweep("bc", "CartPole-v1", vary=vary, **how, out="s").trials
    assert outcome(first.folder) != outcome(second.folder)


def test_a_trial_has_the_weights_of_flame_train_with_its_config(runner):
    vary = {"learning_rate": ["linear(1e-2, 0)", 1e-3], "env_kwargs.g": [1.5, 9]}
    result = flame_rl.sweep(
        "ppo", "Pendulum-v1", vary=vary, seeds=2, out="s", runner=runner, **SHORT
    )
    assert len({str(outcome(each.folder)[0]) for each in result.trials}) == 8
    chosen = result.trials[5]
    assert chosen.folder == Path("s/2-lr=linear_0.01,_0.0_,env_kwargs.g=9/seed-1").absolute()
    assert (
        flame(
            "train", "ppo", f"--config={chosen.folder}/config.toml", "--out=run", "--workers=0"
        ).status
        == 0
    )
    assert outcome("run") == outcome(chosen.folder)
    assert len(flame_rl.resume(chosen.folder, iterations=5, workers=0, quiet=True).metrics) == 5


def test_a_search_halves_its_trials_and_scores_the_winner_on_fresh_seeds(searched):
    *trials, first, second = searched.trials
    assert sorted(x.env_steps // 128 for x in trials) == [1] * 5 + [3] * 2 + [9]
    winner = max(trials, key=lambda x: x.env_steps)
    assert (
        (first.settings, second.seed) == (winner.settings, 2) == (searched.winner, first.seed + 1)
    )
    assert searched.score == (first.score + second.score) / 2
    train("CartPole-v1", iterations=18, horizon=16, minibatch=64, **winner.settings)
    assert outcome("run") == outcome(winner.folder)
    assert {type(x.settings["epochs"]) for x in trials} == {int}


def test_a_search_is_the_same_on_three_executors(searched, runner):
    result = flame_rl.sweep("ppo", "CartPole-v1", out="s", runner=runner, **SEARCH)
    assert summary(result) == summary(searched)


def test_a_search_is_the_same_on_one_executor_and_after_sigkill(searched):
    begin = functools.partial(flame_rl.sweep, "ppo", "CartPole-v1", out="s", workers=1, **SEARCH)
    with Driver(begin) as driver:
        wait_until(Path("s/trial-5/config.toml").exists)
        os.kill(driver.pid, signal.SIGKILL)
        assert driver.wait().status == -signal.SIGKILL
    assert not Path("s/winner/seed-2/trial.json").exists()
    assert "The winner is lr=" in flame("resume", "s", "--workers=0").stdout
    assert summary(begin(workers=0)) == summary(searched)


def test_a_trial_whose_executor_dies_goes_on_from_its_checkpoint(runner, tmp_path):
    def die_once(run, metrics, episodes):
        trial._STATUS_SECONDS = 0
        with (tmp_path / "seen").open("a") as file:
            file.write(str(metrics["iteration"]))
        if (tmp_path / "seen").read_text() == "1234":
            os._exit(1)

    how = SHORT | {"callbacks": [die_once], "checkpoint_every": 2}
    (only,) = flame_rl.sweep("ppo", Match, seeds=1, out="s", runner=runner, **how).trials
    assert (tmp_path / "seen").read_text() == "123434"
    assert outcome(only.folder) == outcome(train().folder)


def test_a_failed_trial_is_recorded_and_tried_again_and_seeds_can_be_added(caplog, tmp_path):
    def fail(run, metrics, episodes):
        if run.settings.lr > 0.5 and not (tmp_path / "fixed").exists():
            raise OSError("no licence")

    how = SHORT | {"vary": {"lr": [0.9, 0.1]}, "callbacks": [fail], "out": "s", "workers": 0}
    bad, good = flame_rl.sweep("ppo", Match, seeds=1, **how).trials
    assert (bad.error, bad.score, good.error) == ("OSError: no licence", None, None)
    assert "in fail" in json.loads((bad.folder / "trial.json").read_text())["traceback"]
    assert "1 of 2 runs failed" in caplog.text
    (tmp_path / "fixed").touch()
    before = (good.folder / "metrics.jsonl").stat().st_mtime_ns
    trials = flame_rl.sweep("ppo", Match, seeds=2, **how).trials
    assert [(x.seed, x.error, x.env_steps) for x in trials] == [
        (s, None, 128) for s in (0, 0, 1, 1)
    ]
    assert (good.folder / "metrics.jsonl").stat().st_mtime_ns == before
    with pytest.raises(flame_rl.InputError, match="iterations was 4 and is now 5"):
        flame_rl.sweep("ppo", Match, **how | {"iterations": 5})
    assert "cannot be imported" in flame("resume", "s").stderr


def test_a_sweep_in_which_nothing_trains_leaves_nothing():
    with pytest.raises(flame_rl.InputError, match=r"Every trial failed.*Discrete"):
        flame_rl.sweep("dqn", "Pendulum-v1", out="s", workers=0, quiet=True)
    assert not Path("s").exists()


def test_executors_get_a_registered_env_and_the_run_to_start_from(runner, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", Match, max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
    train("Own-v0", out="start", lr=0.1)
    how = SHORT | {"init": "start", "tensorboard": True}
    (only,) = flame_rl.sweep("ppo", "Own-v0", seeds=1, out="s", runner=runner, **how).trials
    assert outcome(only.folder) == outcome(train("Own-v0", init="start").folder)
    assert 'init = "start"' in (only.folder / "config.toml").read_text()
    assert list(only.folder.glob("tensorboard/*"))


def test_the_command_takes_lists_as_they_are_typed_and_ends_with_a_table():
    vary = "--vary=hidden=[4,4],[8]", "--vary=activation=[tanh, relu]"
    flags = "--env=CartPole-v1", *vary, *TINY_FLAGS, "--iterations=2", "--seeds=1", "--out=s"
    assert "ppo hidden=[4, 4] activation=relu" in flame("sweep", "ppo", *flags).stdout
    assert "8 of 8 runs done" in flame("resume", "s", "--seeds=2", "--workers=0").stdout
    with pytest.raises(flame_rl.InputError, match="is a sweep"):
        flame_rl.resume("s")


def test_ctrl_c_says_how_to_go_on():
    flags = "--env=CartPole-v1", "--steps=1M", "--workers=1", "--out=s"
    with Driver(command("sweep", "ppo", *flags)) as driver:
        wait_until(Path("s/seed-0").exists)
        os.kill(driver.pid, signal.SIGINT)
        assert driver.wait().status == 130
    assert "The same command continues" in driver.stderr


def test_a_stored_search_goes_on_as_it_was_recorded():
    shutil.copytree(Path(__file__).parents[1] / "storage/format3/sweep", "s")
    assert flame("resume", "s", "--workers=0").status == 0
    assert json.loads(Path("s/sweep.json").read_text())["winner"] == {"lr": "0.002"}


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"vary": dict.fromkeys("abcdefghijkl", range(10))}, "5,000,000,000,000 runs"),
        ({"vary": {"lr": range(10**12)}}, "the limit is 10,000"),
        ({"vary": {"lr": "log(1e-4, 1)"}}, "Give trials"),
        ({"vary": {"lr": "log(0, 1)"}, "trials": 4}, "over 0"),
        ({"vary": {"gamma": "uniform(0.5, 2)"}, "trials": 4}, "from 0 to 1"),
        ({"vary": {"lr": [1e-3, "0.001"]}}, "one value twice"),
        ({"vary": {"lr": 1e-3}}, "must vary over a list"),
        ({"vary": {"lrr": [1]}}, "Did you mean 'lr'"),
        ({"vary": {"seed": [1, 2]}}, "--seeds"),
        ({"trials": 4}, "something to vary"),
        ({"vary": {"env": [lambda: Match(), lambda: Match()]}}, "a def of its own"),
    ],
)
def test_what_cannot_run_is_refused(how, words):
    with pytest.raises(flame_rl.InputError, match=words):
        flame_rl.sweep("ppo", Match, out="s", workers=0, **SHORT, **how)
    assert not Path("s").exists()


def test_a_mistyped_objective_is_named_and_can_be_corrected():
    how = SHORT | {"vary": {"lr": [0.1, 0.2]}, "trials": 2, "seeds": 1, "out": "s", "workers": 0}
    with pytest.raises(flame_rl.InputError, match="Did you mean 'entropy'"):
        flame_rl.sweep("ppo", Match, objective="entorpy", **how)
    assert flame_rl.sweep("ppo", Match, objective="entropy", **how).score > 0
    with pytest.raises(flame_rl.InputError, match="objective was 'entropy'"):
        flame_rl.sweep("ppo", Match, **how)


def test_trials_of_an_env_that_asks_for_its_index_run_only_one_at_a_time(runner):
    def connect():
        flame_rl.env_index()
        return Match()

    with pytest.raises(flame_rl.FlameError, match="with workers=1"):
        flame_rl.sweep("ppo", connect, out="beside", seeds=2, runner=runner, **SHORT)
    alone = flame_rl.sweep("ppo", connect, out="alone", seeds=2, workers=1, **SHORT)
    assert [each.env_steps for each in alone.trials] == [128, 128]
