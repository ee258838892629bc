"""A mistake in a BatchedEnv is named, with what was returned and what was expected."""

import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import flame_rl
from batched_envs import Chase, Gusty
from flame_rl import ContractError, InputError
from recording import train


def chase_with(**members):
    return type("Bad", (Chase,), members)


def stepping(change):
    """`change` takes the summed rewards and `terminated`, and gives what `step` returns."""

    def step(self, actions):
        terms, terminated = Chase.step(self, actions)
        return change(terms["near"], terminated)

    return chase_with(step=step)


def observing(change, **members):
    return chase_with(observe=lambda self: change(self.offset), **members)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (stepping(lambda r, t: (r[:, None], t)), r"rewards, Bad.step .* \(7, 1\)\. .* \(7,\)"),
        (stepping(lambda r, t: ({"a": r.sum()}, t)), r"term 'a', Bad.step returned np.float64"),
        (stepping(lambda r, t: (r, t * 1.0)), "terminated, Bad.step .* float64 .* booleans"),
        (stepping(lambda r, t: (r, t.any())), "terminated, Bad.step returned np.False_"),
        (stepping(lambda r, t: (r, r, t, t, {})), r"tuple of 5 values, .*\(rewards, terminated\)"),
        (stepping(lambda r, t: None), "Bad.step returned None"),
        (stepping(lambda r, t: ({"a": r, "b": r * np.nan}, t)), "Bad.step .* term 'b' is NaN"),
        (stepping(lambda r, t: (r * np.inf, t)), "Bad.step .* step 1 .* reward is infinite"),
        (observing(lambda x: x.T), r"Bad.observe .* shape \(2, 7\), not float32 .* \(7, 2\)"),
        (observing(lambda x: x[0]), r"Bad.observe .* shape \(2,\), not"),
        (observing(lambda x: None), "Bad.observe .* observation is None"),
        (observing(lambda x: x * np.nan), r"Bad.observe .* observation\[0\] is NaN"),
        (observing(lambda x: x[:, 0], observation_space=Discrete(3)), "float64 .*, not int64"),
        (observing(lambda x: x.T, observation_space=None), "Bad.observe .* a row for each"),
    ],
)
def test_what_a_method_returns_is_checked(env, message):
    with pytest.raises(ContractError, match=message):
        train("ppo", env, envs=7)
    assert not flame_rl.check(env).ok


@pytest.mark.parametrize(
    ("env", "how", "message"),
    [
        (Chase, {"env_kwargs": {"radios": 2}}, "no parameter 'radios'. Did you mean .*radius"),
        (Chase, {"env_kwargs": {"radius": "wide"}}, "radius takes a value like 1.0, not 'wide'"),
        (Chase, {"engine": "vector"}, "is a BatchedEnv, so leave out"),
        (chase_with(action_space=None), {}, "Bad has no action_space"),
        (chase_with(observe=flame_rl.BatchedEnv.observe), {}, "Bad has no method observe"),
        (chase_with(max_episode_steps=2.5), {}, "max_episode_steps is 2.5"),
    ],
)
def test_what_it_declares_and_is_given_is_checked(env, how, message):
    with pytest.raises(InputError, match=message):
        train("ppo", env, **how)


def reset_all(self, mask):
    self.offset = self.uniform(-1, 1, 2)


def reset_hidden_age(self, mask):
    Chase.reset(self, mask)
    self.age = self.zeros()


def grow_older(self, actions):
    self.age = self.age + 1
    return Chase.step(self, actions)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (chase_with(reset=reset_all), "offset"),
        (chase_with(reset=reset_hidden_age, step=grow_older), "age"),
    ],
)
def test_a_reset_that_ignores_its_mask_is_refused(env, name):
    message = f"Bad.reset changed self.{name} in envs outside its mask"
    assert message in flame_rl.check(env).breaches[0]
    with pytest.raises(ContractError, match=message):
        train("ppo", env)


def noisy(draw, **members):
    def step(self, actions):
        return Chase.step(self, actions + 0.01 * draw(self))

    return chase_with(step=step, **members)


def count(self):
    self.steps = getattr(self, "steps", 0) + 1
    return 0


def remember(self):
    vars(self).setdefault("past", []).append(self.offset)
    return 0


def own_generator(self):
    return vars(self).setdefault("rng", np.random.default_rng(0)).random()


MODULE_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (count, "would miss Bad's attribute steps"),
        (remember, "would miss Bad's attribute past"),
        (own_generator, "would miss Bad's attribute rng"),
        (lambda _: np.random.rand(), "global generator of np.random"),
        (lambda _: random.random(), "global generator of random"),
        (lambda _: torch.rand(1).item(), "global generator of torch"),
        (lambda _: MODULE_GENERATOR.random(), "does not go on as that one does"),
    ],
)
def test_what_would_not_recover_fails_the_check_and_training_says_so(draw, message, caplog):
    (breach,) = flame_rl.check(noisy(draw)).breaches
    assert message in breach
    train("ppo", noisy(draw), horizon=2)
    assert message in caplog.text


def test_state_of_every_allowed_kind_passes_the_check():
    report = flame_rl.check(Gusty)
    assert (report.breaches, report.warnings, report.is_repeatable) == ([], [], True)
