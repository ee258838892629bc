"""What training accepts works everywhere, and what it refuses, `check` refuses too."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import flame_rl
from recording import train
from toy_envs import Line


class Pick(gymnasium.Env):
    observation_space, action_space = Box(0, 1, (1,)), MultiDiscrete([3, 2])

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {"action_mask": [np.int8([0, 0, 1]), np.int8([0, 1])]}

    def step(self, action):
        return np.float32([0]), float(list(action) == [2, 1]), True, False, {}


def test_a_mask_may_be_a_list_of_parts():
    assert train("ppo", Pick, horizon=4).metrics[-1]["return_mean"] == 1


def test_a_deployed_policy_takes_the_list_of_actions_that_training_took():
    class Road(Pick):
        action_space = Discrete(5)

        def get_available_actions(self):
            return [3, 1]

        def reset(self, *, seed=None, options=None):
            return np.float32([0]), {}

        def step(self, action):
            return np.float32([0]), 1.0, True, False, {}

    policy = train("ppo", Road, horizon=4).policy
    with pytest.raises(flame_rl.InputError, match="'get_available_actions': what the env's"):
        policy.act([0])
    assert np.flatnonzero(policy.probs([0], {"get_available_actions": [3, 1]})).tolist() == [1, 3]


@pytest.mark.skipif(not hasattr(gymnasium.wrappers, "vector"), reason="It needs Gymnasium 1.")
def test_a_vector_env_may_give_its_infos_as_a_list():
    how = {
        "engine": "vector",
        "wrappers": ["DictInfoToList"],
        "info_keys": ["x_velocity"],
        "envs": 2,
    }
    assert "info/x_velocity_mean" in train("ppo", "Swimmer-v5", horizon=4, **how).metrics[-1]


def test_check_tries_the_eval_env_and_compute_reward():
    def broken():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: np.nan)

    class Costly(Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -info["cost"] if hasattr(self, "is_asked") else 0.0

        def step(self, action):
            vars(self).pop("is_asked", None)
            return super().step(action)

        def reset(self, **seeding):
            self.is_asked = True
            return super().reset(**seeding)

    assert "reward is NaN" in flame_rl.check("CartPole-v1", eval_env=broken).breaches[0]
    assert "put it in info_keys" in flame_rl.check(Costly, "dqn", her=True).breaches[0]


class Total:
    def __init__(self):
        self.total = 0

    def __call__(self, more):
        self.total += more
        return self.total


class Counting:
    Settings = flame_rl.Settings

    def __init__(self, settings, task):
        self.actor, self.add = task.make_actor(), Total()

    def update(self, experience, progress):
        return {"total": self.add(2)}


def test_an_algorithms_callable_object_keeps_its_state_across_a_resume():
    folder = train(Counting, "CartPole-v1").folder
    run = flame_rl.resume(folder, algorithm=Counting, iterations=2, workers=0)
    assert [row["total"] for row in run.metrics] == [2, 4]
