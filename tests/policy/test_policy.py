import pickle

import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl.connectors import FrameStack
from flame_rl.errors import InputError
from recording import record
from toy_envs import Noise


def make_env():
    return Noise(action_space=spaces.Box(10, 20, (2,)))


@pytest.fixture(scope="module")
def policy():
    return flame_rl.load_policy(record(make_env, connectors=[FrameStack(3)])[0].folder)


def test_raw_observations_give_the_actions_that_collection_takes(policy):
    for player in (policy, pickle.loads(pickle.dumps(policy))):
        for episode in flame_rl.collect(make_env, policy, 4, deterministic=True, workers=0):
            player.reset()
            actions = [player.act(obs, deterministic=True) for obs in episode.observations[:-1]]
            np.testing.assert_allclose(actions, episode.actions, atol=1e-4)


def test_reset_forgets_frames_and_can_seed_the_draws(policy):
    def draws(seed):
        policy.reset(seed)
        return [policy.act([value] * 3).tolist() for value in (1, 2)]

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros((1, 3)), r"shape \(1, 3\), but its space has \(3,\)"),
        ([0, np.nan, 0], r"observation\[1\] is NaN"),
        ((np.zeros(3), {}), "not an array of numbers"),
    ],
)
def test_a_bad_observation_is_refused_and_not_remembered(policy, observation, message):
    policy.reset()
    expected = policy.act([1, 2, 3], deterministic=True)
    policy.reset()
    with pytest.raises(InputError, match=message):
        policy.act(observation)
    assert policy.act([1, 2, 3], deterministic=True).tolist() == expected.tolist()
