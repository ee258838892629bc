"""`check` reports what training would meet, and trains nothing."""

import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import flame_rl
from drivers import flame
from faulty_envs import Match, Tripwire, Unseeded
from recording import train
from toy_envs import FAULTS, Counter, Faulty, FewLegal, ImageCue, Noise, collect_episode
from toy_games import FailingNim, Timetable


def test_the_command_reports_the_path_the_speed_and_the_guesses():
    done = flame("check", "--env=Taxi", "--set=connectors=FrameStack(2)")
    assert done.status == 0, done.stdout + done.stderr
    for words in (
        "its own step",
        "masked by info['action_mask']",
        "FrameStack(2)",
        "a second",
        "yes",
    ):
        assert words in done.stdout
    assert not Path("runs").exists()


def test_the_command_fails_on_a_breach():
    wrapped = "g.wrappers.TransformReward(g.make('CartPole-v1'), str)"
    Path("bad.py").write_text(f"import gymnasium as g\nmake = lambda: {wrapped}")
    done = flame("check", "--env=bad:make", "--workers=1")
    assert (done.status, done.stdout.count("BREACH")) == (1, 1)
    assert "not one number" in done.stdout


BROKEN = {message: {"env": Faulty, "env_kwargs": {"spoil": x}} for message, x in FAULTS.items()} | {
    "the solver diverged": {"env": lambda: Tripwire(Match, "raise", "journal")},
    "took more than 0.5 s": {
        "env": lambda: Tripwire(Match, "hang", "journal"),
        "step_timeout": 0.5,
    },
    "allows no action": {"env": lambda: FewLegal(stuck_after=2)},
    "is not supported": {"env": lambda: Noise(spaces.Text(3))},
    "not five dicts": {"env": lambda: Timetable(spoil=lambda *result: result[:4])},
    "ZeroDivisionError": {"env": lambda: FailingNim("raise")},
    "without calling policy.act": {"env": Counter, "collect": lambda e, p, s: flame_rl.Episode(0)},
    r"Expected \(2, 2\)": {"env": Counter, "network": lambda seen, out: nn.Linear(1, 7)},
    "cannot be multiplied": {"env": Counter, "network": lambda seen, out: nn.Linear(7, 2)},
}


@pytest.mark.parametrize("message", BROKEN)
def test_it_names_the_fault_that_training_would(message):
    report = flame_rl.check(**BROKEN[message])
    assert not report.ok
    assert re.search(message, str(report))
    with pytest.raises(Exception, match=message):
        train("ppo", **BROKEN[message])


def test_each_kind_of_breach_is_reported_once():
    class Twofold(Counter):
        def step(self, action):
            observation, *rest = super().step(action)
            is_heads = self.np_random.random() < 0.5
            return (observation * np.nan, *rest) if is_heads else (observation, None, *rest[1:])

    assert len(flame_rl.check(Twofold).breaches) == 2


def test_warnings_are_no_breaches():
    report = flame_rl.check(Unseeded, info_keys=["typo"])
    assert (report.ok, report.is_repeatable, len(report.warnings)) == (True, False, 2)


@pytest.mark.parametrize(
    ("env", "how", "words"),
    [
        ("CartPole-v1", {}, "the CartPole engine"),
        ("CartPole-v1", {"collect": collect_episode, "algorithm": "dqn"}, "your loop"),
        (ImageCue, {}, "an image of 12 by 12"),
        (Timetable, {}, "PettingZoo"),
        ("Pendulum-v1", {"algorithm": "ars"}, "the MLP"),
    ],
)
def test_it_takes_the_path_that_training_would(env, how, words):
    report = flame_rl.check(env, **how)
    assert (report.ok, report.is_repeatable, report.warnings) == (True, True, [])
    assert words in str(report)


def test_a_mistake_in_the_call_is_raised():
    with pytest.raises(flame_rl.InputError, match="Did you mean 'hidden'"):
        flame_rl.check(Counter, hiden=3)
