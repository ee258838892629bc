"""A run that is plainly not learning says why, once. One that learns says nothing."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from batched_envs import Chase
from flame_rl.algorithms.api import FlatAdam
from flame_rl.training.hints import Hints

HOW = {"steps": 20_000, "envs": 32, "horizon": 16, "epochs": 2, "workers": 0, "quiet": True}


class Unrewarded(Chase):
    params = Chase.params | {"pay": 0.0}

    def step(self, actions):
        return self.zeros() + self.params["pay"], False


class Endless(Chase):
    max_episode_steps = None

    def step(self, actions):
        return super().step(actions)[0], False


class Noise(Chase):
    """Its reward depends on nothing that is seen or done."""

    def step(self, actions):
        return self.normal(), self.zeros() == 0


class Coin(Noise):
    action_space = spaces.Discrete(4)


def hints(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "flame.hints"]


@pytest.mark.parametrize(
    ("env", "changes", "words"),
    [
        (Unrewarded, {}, "No reward has been seen in"),
        (Unrewarded, {"env_kwargs": {"pay": -1.0}}, "every return is -50"),
        (Endless, {}, "No episode has ended in 12,"),
        (Noise, {}, "its explained_variance is"),
        (Noise, {"lr": 0.5, "clip": 1e3, "decay_lr": False}, "of the actions are at their bounds"),
        (Coin, {"lr": 0.5, "entropy": 0, "decay_lr": False}, "entropy has collapsed"),
    ],
)
def test_the_cause_is_said_once(env, changes, words, caplog):
    flame_rl.train("ppo", env, **HOW | changes)
    (hint,) = hints(caplog)
    assert words in hint


@pytest.mark.parametrize("env", [Chase, "CartPole-v1"])
def test_a_run_that_learns_has_no_hint_and_nor_has_one_that_goes_on_from_it(env, caplog):
    run = flame_rl.train("ppo", env, **HOW)
    assert run.metrics[-1]["return_mean"] > flame_rl.evaluate(None, env, 40, workers=0).mean + 15
    flame_rl.train("ppo", env, init=run.folder, **HOW | {"lr": 1e-9})
    assert hints(caplog) == []


def test_episodes_that_have_yet_to_reach_a_known_limit_get_no_hint(caplog):
    flame_rl.train("ppo", Endless, max_episode_steps=1000, **HOW)
    assert hints(caplog) == []


@pytest.mark.parametrize(
    ("is_trained", "columns"),
    [
        (False, {"return_mean": [1.0] * 99, "length_mean": range(107, 8, -1)}),
        (True, {"return_mean": [30.0] * 99, "length_mean": [30] * 99}),
        (False, {"return_mean": [0.5, 0.9] + [0.9, 1.1] * 99, "entropy": [0.7] + [0.0] * 199}),
        (False, {"return_mean": [0.9, 1.1] * 99, "entropy": [0.7] + [-1.0] * 197}),
    ],
    ids=["a goal reached sooner", "a solved task", "learned at once", "differential entropy"],
)
def test_healthy_rows_get_no_hint(is_trained, columns, caplog):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    Hints(is_trained, 0).look([row | {"env_steps": 10**6, "episodes": 999} for row in rows], 1)
    assert hints(caplog) == []


def test_a_sparse_reward_is_not_judged_by_a_few_long_episodes(caplog):
    Hints(False, 0).look([{"env_steps": 10_240, "episodes": 8, "return_mean": 0.0}] * 99, 1)
    assert hints(caplog) == []


def test_the_diagnostics_are_those_of_the_policy_that_acted():
    actions = []
    callbacks = [lambda run, metrics, episodes: actions.extend(x.actions for x in episodes)]
    how = HOW | {"iterations": 1, "steps": None, "callbacks": callbacks}
    (row,) = flame_rl.train("ppo", Chase, log_std=0.0, **how).metrics
    assert row["action_std"] == 1
    assert row["actions_at_bounds"] == pytest.approx((abs(np.concatenate(actions)) >= 0.99).mean())
    assert row["gradient_norm"] > 0
    rows = flame_rl.train("ppo", "Pendulum-v1", gamma=0.9, **HOW | {"epochs": 8}).metrics
    assert rows[0]["explained_variance"] < 0.5 < rows[-1]["explained_variance"]


@pytest.mark.parametrize("max_norm", [0.0, 0.5])
def test_the_gradients_norm_is_that_before_clipping(max_norm):
    weights = torch.zeros(2, requires_grad=True)
    optimizer = FlatAdam([weights], max_norm)
    assert optimizer._gradient_norm() is None
    for _ in range(3):
        optimizer.minimize(weights @ torch.tensor([3.0, 4.0]), 0.1)
    assert optimizer._gradient_norm() == pytest.approx(5, rel=1e-4)
