"""Defaults follow an env's time limit and joints, and give way to what a user chose."""

import functools
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import flame_rl
from flame_rl.algorithms.crossq import CrossQ
from flame_rl.algorithms.dqn import DQN
from flame_rl.algorithms.ppo import PPO
from flame_rl.algorithms.sac import SAC
from flame_rl.storage.migrations import defaults_before_4
from flame_rl.training.config_file import merge_with_file
from recording import train
from toy_envs import Counter

SMALL = {"envs": 2, "groups": 2, "horizon": 8}


class Limbs(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, joints=8):
        self.action_space = gymnasium.spaces.Box(-1, 1, (joints,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), False, False, {}


def gammas(run):
    return [row.get("gamma") for row in run.metrics]


@pytest.mark.parametrize("shards", [0, 2])
def test_gamma_looks_half_of_the_longest_episode_ahead(shards):
    how = {"max_episode_steps": 56, "iterations": 9, "shards": shards}
    run = train("ppo", functools.partial(Limbs, 1), **SMALL, **how)
    assert gammas(run) == pytest.approx([0.95] * 5 + [1 - 2 / 48] + [1 - 2 / 56] * 3)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_resumed_run_remembers_its_longest_episode(algorithm):
    how = {"max_episode_steps": 48, "iterations": 6, "out": "run"}
    train(algorithm, functools.partial(Limbs, 1), **SMALL, **how)
    run = flame_rl.resume("run", env=functools.partial(Limbs, 1), iterations=7, workers=0)
    assert gammas(run)[-1] == pytest.approx(1 - 2 / 48)


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "sac"])
@pytest.mark.parametrize(("ending", "gamma"), [("terminated", 0.99), ("truncated", 0.95)])
def test_only_a_time_limit_lowers_gamma(algorithm, ending, gamma):
    assert gammas(train(algorithm, lambda: Counter(5, ending), envs=4))[-1] == gamma


def test_replayed_steps_are_discounted_by_the_lowered_gamma():
    discounts = set()

    class Watched(SAC):
        def _gradient_step(self, steps, between, lr):
            discounts.update(steps.discounts.tolist())
            return super()._gradient_step(steps, between, lr)

    train(Watched, Limbs, max_episode_steps=6, warm_up=0, intensity=8, **SMALL)
    assert list(discounts) == pytest.approx([0.95])


@pytest.mark.parametrize("given", [{"gamma": 0.995}, {"max_episode_steps": 400}])
def test_a_given_gamma_or_a_long_limit_is_left_alone(given):
    assert not train("ppo", "Pendulum-v1", **SMALL, **given).settings.adapt_gamma


@pytest.mark.parametrize(
    ("joints", "given", "expected"),
    [
        (7, {}, ((64, 64), 0.0, -0.8)),
        (8, {}, ((128, 128), 0.04, -1.5)),
        (7, {"many_joints": True}, ((128, 128), 0.04, -1.5)),
        (8, {"many_joints": False}, ((64, 64), 0.0, -0.8)),
        (8, {"lr": "linear(1e-3, 0)", "hidden": 32}, ((32,), 0.0, -1.5)),
        (8, {"learning_rate": 3e-4, "log_std_init": 0}, ((128, 128), 0.0, -0.8)),
        (8, {"clip": 0.02}, ((128, 128), 0.0, -1.5)),
        (8, {"epochs": 1}, ((128, 128), 0.0, -1.5)),
    ],
)
def test_many_joints_get_their_defaults_where_nothing_was_chosen(joints, given, expected):
    settings = train("ppo", functools.partial(Limbs, joints), **SMALL, **given).settings
    assert (settings.hidden, settings.desired_kl, settings.log_std) == expected


def test_a_subclass_keeps_its_own_defaults_and_gets_the_others():
    class Wide(PPO):
        @dataclass(frozen=True, kw_only=True)
        class Settings(PPO.Settings):
            hidden: tuple[int, ...] = (48,)

            @classmethod
            def defaults(cls, observation_space, action_space):
                return super().defaults(observation_space, action_space) | {"gamma": 0.97}

    settings = train(Wide, Limbs, **SMALL).settings
    assert (settings.hidden, settings.gamma, settings.adapt_gamma) == ((48,), 0.97, False)
    assert settings.lam == 0.9


def test_the_runs_of_an_earlier_sweep_keep_the_defaults_of_then():
    earlier = defaults_before_4(PPO.Settings)
    settings = train("ppo", Limbs, max_episode_steps=20, **SMALL, **earlier).settings
    assert (settings.hidden, settings.gamma, settings.adapt_gamma) == ((64, 64), 0.995, False)


def test_a_subclass_in_an_earlier_sweep_keeps_what_it_inherited_and_what_it_chose():
    @dataclass(frozen=True, kw_only=True)
    class Patient(CrossQ.Settings):
        warm_up: int = 9000

    assert defaults_before_4(Patient) == {"renormalize_actor": False}
    assert defaults_before_4(type("Same", (DQN.Settings,), {})) == {"huber": 1.0}


def test_a_subclass_may_accept_a_space_that_its_base_refuses():
    class Any(PPO):
        @dataclass(frozen=True, kw_only=True)
        class Settings(DQN.Settings, PPO.Settings):
            @classmethod
            def defaults(cls, observation_space, action_space):
                return {"lr": 0.5}

    assert train(Any, functools.partial(Limbs, 1), **SMALL).settings.lr == 0.5


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (True, 0.04, (128, 128))),
        ({"lr": 1e-4}, (True, 0.0, (128, 128))),
        ({"gamma": 0.999}, (False, 0.04, (128, 128))),
        ({"many_joints": False}, (True, 0.0, (64, 64))),
    ],
)
def test_what_is_given_beside_a_runs_file_displaces_what_it_would_without_one(given, expected):
    train("ppo", Limbs, out="run", **SMALL)
    how = {"algorithm": "ppo", "env": Limbs, "out": "again", "workers": 0, "quiet": True}
    settings = flame_rl.train(**merge_with_file(how | given, Path("run/config.toml"))).settings
    assert (settings.adapt_gamma, settings.desired_kl, settings.hidden) == expected
