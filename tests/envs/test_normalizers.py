"""Runs under wrappers that normalize by running statistics."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import flame_rl
from flame_rl.errors import InputError
from small_runs import outcome, rows, train

BOTH = ["NormalizeObservation", "RecordEpisodeStatistics", "NormalizeReward", "TimeLimit(20)"]


def pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=20)


def wrapped():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(pole()))


def clipped():
    env = wrappers.NormalizeObservation(pole())
    return wrappers.TransformObservation(env, lambda x: x.clip(-10, 10), env.observation_space)


class OwnNormalizer(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.return_rms = None


def returns(policy, env, **settings):
    return flame_rl.evaluate(policy, env, workers=0, **settings).returns.tolist()


@pytest.mark.parametrize(("env", "more"), [(wrapped, {}), (pole, {"wrappers": BOTH})])
def test_the_run_and_its_saved_policy_are_those_of_the_plain_env(env, more, capsys):
    train(env, quiet=False, **more)
    assert "leave that wrapper off" in " ".join(capsys.readouterr().out.split())
    plain = train(pole, out="plain")
    assert outcome("run") == outcome("plain")
    assert returns(flame_rl.load_policy("run"), env, **more) == returns(plain.policy, pole)


def test_the_policy_normalizes_in_the_wrappers_place_whatever_the_setting():
    assert "NormalizeObservations" in repr(
        train(wrapped, normalize_observations=False).policy.connectors
    )


def test_so_it_is_within_a_vector_env():
    for name, single in (("run", wrapped), ("plain", pole)):

        def factory(num_envs, single=single):
            return gymnasium.vector.SyncVectorEnv([single] * num_envs)

        train(factory, engine="vector", out=name)
    assert rows("run") == rows("plain")


@pytest.mark.parametrize("env", [clipped, lambda: OwnNormalizer(pole())])
def test_one_that_cannot_be_taken_off_is_refused_unless_it_is_asked_for(env, caplog):
    with pytest.raises(InputError, match=r"Normalize.* keeps running.*keep_normalizers=true"):
        train(env)
    assert not flame_rl.check(env).ok
    train(env, keep_normalizers=True)
    assert "will score otherwise" in caplog.text


def test_a_function_and_a_policy_that_learned_under_the_wrapper_still_get_its_observations():
    raw = flame_rl.collect(pole, lambda obs: 0, 1, workers=0)[0].observations
    assert abs(raw).max() < 3
    for policy in (lambda obs: 0, train(wrapped, keep_normalizers=True).policy):
        seen = flame_rl.collect(wrapped, policy, 1, workers=0)[0].observations
        assert not np.allclose(seen[0], raw[0], atol=1e-3)
    with pytest.raises(InputError, match="may have learned from the observations of a normalizing"):
        train(wrapped, init="run", out="tuned")


def test_a_reward_normalizer_that_nothing_would_replace_is_refused():
    with pytest.raises(InputError, match="does not normalize rewards in its place"):
        flame_rl.train("dqn", wrapped, keep_reward_units=True, workers=0)


@pytest.mark.parametrize(
    ("env", "wrapper", "words"),
    [
        (
            "Pendulum-v1",
            "RescaleAction(-1, 1)",
            "action has the bounds -1 to 1, and the env's has -2",
        ),
        ("CartPole-v1", "NormalizeReward", "recorded under NormalizeReward"),
    ],
)
def test_a_dataset_in_other_units_is_refused_unless_it_is_given_as_a_list(env, wrapper, words):
    episodes = flame_rl.collect(env, None, 2, wrappers=[wrapper], out="data", workers=0)
    how = {"steps": 1, "eval_every": 0, "hidden": (4,), "workers": 0}
    with pytest.raises(InputError, match=words):
        flame_rl.train("bc", env, data="data", **how)
    assert flame_rl.train("bc", env, data=list(episodes), **how).metrics


def test_data_that_may_have_been_recorded_under_it_is_refused():
    data = flame_rl.collect(wrapped, None, 2, workers=0)
    with pytest.raises(InputError, match="recorded under Normalize"):
        flame_rl.train("bc", wrapped, data=data, workers=0)
