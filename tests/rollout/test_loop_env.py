"""The `env` of a `collect_episode` behaves as the real one does."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest

import flame_rl

HOSTS = {"mirrored": {}, "real": {"engine": "gymnasium"}, "subprocess": {"step_timeout": 60}}


def look_ahead(twin):
    return twin.step(1)[0].tolist()


def with_gravity(env):
    env.unwrapped.gravity = 0.0
    return env.unwrapped.gravity


def note(env):
    env.note = 5
    return env.get_wrapper_attr("note")


def within(env):
    with env as same:
        return same.spec.id


USES = [
    lambda env: getattr(env, "np_random_seed", None),
    lambda env: [env.np_random.random(), env.np_random.random()],
    lambda env: [env.has_wrapper_attr(name) for name in ("gravity", "nothing")],
    lambda env: look_ahead(copy.deepcopy(env)),
    lambda env: look_ahead(pickle.loads(pickle.dumps(env))),
    lambda env: gymnasium.wrappers.TimeLimit(env, 5).action_space,
    lambda env: (isinstance(env, gymnasium.Env), hasattr(env, "nothing")),
    with_gravity,
    note,
    within,
]
IN_PROCESS = [
    str,
    lambda env: (isinstance(env, gymnasium.wrappers.TimeLimit), type(env.env)),
    lambda env: (env._elapsed_steps, "_max_episode_steps" in vars(env), dir(env)),
]


@pytest.mark.parametrize("host", HOSTS)
def test_each_use_gives_what_the_real_env_gives(host):
    uses = USES + IN_PROCESS * (host != "subprocess")

    def collect_episode(env, policy, seed):
        real = gymnasium.make("CartPole-v1", disable_env_checker=True)
        real.reset(seed=seed)
        episode = flame_rl.Episode(obs := env.reset(seed=seed)[0])
        for use in [lambda env: None, *uses]:
            assert use(env) == use(real)
            action = policy.act(obs)
            obs, reward, *_ = env.step(action)
            np.testing.assert_array_equal(obs, real.step(action)[0])
            episode.add(action, obs, reward, truncated=len(episode) == len(uses))
        return episode

    (episode,) = flame_rl.collect(
        "CartPole-v1", None, 1, collect=collect_episode, workers=0, **HOSTS[host]
    )
    assert len(episode) == len(uses) + 1
