"""`scale`: a recipe is chosen once, shown, saved, and gives way to what is given."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

import flame_rl
from drivers import flame
from flame_rl import InputError
from flame_rl.algorithms import ALGORITHMS
from flame_rl.connectors import LearnerConnector
from flame_rl.launch import assembly, start
from recording import train
from small_runs import outcome
from toy_envs import Counter


class Untouched(LearnerConnector):
    def __call__(self, episodes):
        pass


def saved(folder="run"):
    return tomllib.loads(Path(folder, "config.toml").read_text())["settings"]


@pytest.mark.parametrize("algorithm", [x for x in ALGORITHMS if x not in ("bc", "iql", "distill")])
def test_every_algorithm_has_a_group_of_work_for_each_executor(algorithm, capsys):
    how = {"scale": 24, "compile": False, "out": "run", "iterations": 1, "workers": 0}
    needs_boxes = algorithm in ("crossq", "flashsac")
    flame_rl.train(algorithm, "Pendulum-v1" if needs_boxes else Counter, **how)
    assert " in 24 groups" in capsys.readouterr().out


def test_cheap_steps_get_a_wider_batch_and_other_envs_a_thinner_one():
    runs = [train("ppo", env, scale=32, compile=False) for env in ("CartPole-v1", Counter)]
    cheap, other = (run.settings.envs * run.settings.horizon for run in runs)
    assert (cheap >= 2 * other, other) == (True, 16 * 64)


def test_the_recipe_follows_what_is_given():
    how = {"scale": 4, "envs": 2, "shards": 0}
    cheap, other = (train("ppo", env, **how).settings for env in ("CartPole-v1", Counter))
    assert (cheap.envs * cheap.horizon, cheap.minibatch, other.horizon) == (2048, 512, 64)


@pytest.mark.parametrize(
    ("env", "given", "shards", "minibatch"),
    [
        ("CartPole-v1", {"scale": 2}, 2, 256),
        ("CartPole-v1", {"scale": 8}, 8, 512),
        ("CartPole-v1", {"scale": 4, "envs": 2}, 2, 256),
        ("CartPole-v1", {"scale": 2, "overlap": True}, 0, 512),
        ("CartPole-v1", {"scale": 2, "connectors": ["FrameStack(2)"]}, 2, 256),
        ("CartPole-v1", {"scale": 2, "connectors": [Untouched()]}, 0, 512),
        (Counter, {"scale": 2}, 0, 256),
    ],
)
def test_only_cheap_steps_and_our_own_code_get_shards(env, given, shards, minibatch):
    flame_rl.train("ppo", env, **given, compile=False, iterations=1, workers=0, out="run")
    assert (saved()["shards"], saved()["minibatch"]) == (shards, minibatch)


def test_it_starts_its_executors_shows_its_choices_and_repeats_on_any_number():
    flags = ["train", "ppo", "--env=CartPole-v1", "--iterations=2"]
    done = flame(*flags, "--scale=3", "--set=minibatch=300", "--set=overlap=false", "--out=run")
    assert "on 3 executors" in done.stdout
    assert all(
        x in done.stdout for x in ("scale=3: ", "groups=3", "minibatch=300", "overlap=false")
    )
    flame(*flags, "--config=run/config.toml", "--workers=0", "--out=again")
    assert outcome("again") == outcome("run")


def test_a_resume_keeps_what_auto_first_chose(monkeypatch):
    how = {"scale": "auto", "out": "run", "resume": True, "quiet": True}
    monkeypatch.setattr(assembly, "usable_cores", lambda: 1)
    flame_rl.train("ppo", Counter, **how, iterations=1)
    first = saved()
    flame_rl.train("ppo", Counter, **how, iterations=2, workers=2)
    assert (saved(), first["scale"], first["overlap"]) == (first, 1, True)
    with pytest.raises(InputError, match="scale was 1 and is now 2"):
        flame_rl.resume("run", scale=2)


def test_idle_cores_are_pointed_out_once(monkeypatch, capsys):
    monkeypatch.setattr(start, "usable_cores", lambda: 16)
    for scale in (None, 1):
        train("ppo", Counter, quiet=False, iterations=2, **{"scale": scale} if scale else {})
    assert capsys.readouterr().out.count("--scale auto") == 1


@pytest.mark.parametrize("scale", [0, 1.5, "all", 10**6])
def test_a_bad_scale_is_named(scale):
    with pytest.raises(InputError, match=r'scale must be a whole number from 1 to 1024.*"auto"'):
        train("ppo", Counter, scale=scale)


def test_an_algorithms_own_settings_keep_these_names():
    class Own:
        @dataclass(frozen=True, kw_only=True)
        class Settings(flame_rl.Settings):
            scale: float
            overlap: int = 0
            precision: str = ""

        def __init__(self, settings, task):
            task.make_actor()

        def update(self, experience, progress):
            pass

    given = {"scale": 500.0, "overlap": 3, "precision": "high"}
    run = flame_rl.train(Own, Counter, **given, iterations=1, out="run")
    assert given.items() <= vars(run.settings).items()
    assert flame_rl.resume("run", algorithm=Own, iterations=2, workers=0).settings.groups == 4


def test_no_more_executors_start_than_there_are_envs(capsys):
    flame_rl.train("ppo", "Acrobot-v1", scale=16, envs=2, iterations=1)
    assert "on 2 executors" in capsys.readouterr().out
