"""engine="vector": foreign vector envs give exact episodes, in every autoreset mode."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import flame_rl

each_mode = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)
TINY = {"envs": 6, "groups": 2, "horizon": 7, "epochs": 1, "hidden": [4], "quiet": True}


class Counting(gymnasium.Env):
    """Shows its episode's length and its step. Even lengths terminate, and odd ones truncate."""

    def __init__(self):
        self.metadata = {}
        self.observation_space, self.action_space = spaces.Box(0, 99, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.integers(1, 12), 0], np.float32)
        return self.state, {"count": 0}

    def step(self, action):
        self.state = self.state + np.float32([0, 1])
        length, count = map(int, self.state)
        ends = count == length
        return (
            self.state,
            count + action / 10,
            ends and not length % 2,
            ends and length % 2 == 1,
            {"count": count},
        )


class Unseedable(VectorWrapper):
    """It takes one seed for all, and a mask only where nothing else would reset a slot."""

    def reset(self, *, seed=None, options=None):
        is_disabled = self.env.autoreset_mode == AutoresetMode.DISABLED
        if not isinstance(seed, int | None) or (options and not (is_disabled and seed is None)):
            raise TypeError("not offered")
        return self.env.reset(seed=seed, options=options)


def counting(num_envs, mode, seedable=True):
    env = SyncVectorEnv([Counting] * num_envs, copy=False, autoreset_mode=mode)
    return env if seedable else Unseedable(env)


def assert_exact(episodes):
    for episode in episodes:
        length, counts = episode.observations[0, 0], episode.start + np.arange(len(episode) + 1)
        np.testing.assert_array_equal(episode.observations, [[length, n] for n in counts])
        np.testing.assert_array_equal(episode.get_infos("count"), counts)
        np.testing.assert_allclose(episode.rewards, counts[1:] + episode.actions / 10)
        ends = counts[-1] == length
        assert (episode.terminated, episode.truncated) == (
            ends and length % 2 == 0,
            ends and length % 2 == 1,
        )


def weights(run):
    return run.policy._weights


@each_mode
def test_a_counting_env_gives_the_episodes_and_the_weights_of_the_ordinary_path(mode):
    vector = {"engine": "vector", "env_kwargs": {"mode": mode.value}}
    how = {"episodes": 40, "workers": 0, "info_keys": ["count"]}
    ours, ordinary = flame_rl.collect(counting, **vector, **how), flame_rl.collect(Counting, **how)
    np.testing.assert_equal(ours.to_data(), ordinary.to_data())
    assert_exact(ours)
    how = TINY | {"workers": 0, "decay_lr": False}
    flame_rl.train("ppo", counting, iterations=2, out="run", **vector, **how)
    resumed = flame_rl.train("ppo", counting, iterations=5, out="run", resume=True, **vector, **how)
    np.testing.assert_equal(
        weights(resumed), weights(flame_rl.train("ppo", Counting, iterations=5, **how))
    )


@each_mode
def test_an_env_whose_slots_cannot_be_seeded_has_exact_endings_and_warns_at_a_resume(mode, caplog):
    vector = {
        "engine": "vector",
        "env_kwargs": {"mode": mode.value, "seedable": False},
        "info_keys": ["count"],
    }
    assert_exact(flame_rl.collect(counting, episodes=300, workers=0, **vector))
    seen = []
    how = TINY | vector | {"callbacks": [lambda run, metrics, episodes: seen.extend(episodes)]}
    run = flame_rl.train("ppo", counting, iterations=8, workers=0, out="run", **how)
    assert_exact(seen)
    assert sum(map(len, seen)) == run.metrics[-1]["env_steps"] > 0.75 * 8 * 6 * 7
    assert sum(episode.start > 0 for episode in seen) > 10
    assert not caplog.text
    flame_rl.train("ppo", counting, iterations=10, workers=0, out="run", resume=True, **how)
    assert caplog.text.count("no longer exactly repeatable") == 1


@each_mode
@pytest.mark.parametrize("seedable", [True, False])
def test_a_cap_truncates_episodes(mode, seedable, caplog):
    vector = {"engine": "vector", "env_kwargs": {"mode": mode.value, "seedable": seedable}}
    seen = []
    how = TINY | vector | {"callbacks": [lambda run, metrics, episodes: seen.extend(episodes)]}
    flame_rl.train("ppo", counting, iterations=6, workers=0, max_episode_steps=4, **how)
    for episode in seen:
        assert episode.observations[:, 1].tolist() == [
            *range(episode.start, episode.start + len(episode) + 1)
        ]
    assert max(episode.start + len(episode) for episode in seen) == 4
    assert ("fewer steps" in caplog.text) != seedable


def pool(num_envs, seed):
    import envpool

    return envpool.make("CartPole-v1", "gymnasium", num_envs=num_envs, seed=seed, num_threads=1)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("env", [pool, "CartPole-v1"], ids=["EnvPool", "vector entry point"])
def test_cartpoles_that_reset_themselves_end_where_they_fall_on_any_executors(env):
    if env is pool:
        pytest.importorskip("envpool")
    seen = []
    how = TINY | {"engine": "vector", "iterations": 12}
    run = flame_rl.train("ppo", env, workers=0, callbacks=[lambda *x: seen.extend(x[2])], **how)
    np.testing.assert_equal(weights(run), weights(flame_rl.train("ppo", env, workers=2, **how)))
    firsts = [episode.observations[0].tobytes() for episode in seen if not episode.start]
    assert len(set(firsts)) == len(firsts) > 12
    for episode in seen:
        has_fallen = abs(episode.observations[:, 2]) > 0.2095
        assert has_fallen.tolist() == [False] * len(episode) + [episode.terminated]
        assert (episode.rewards == 1).all()
    scores = [flame_rl.evaluate(run.policy, env, 20, engine="vector", workers=n) for n in (0, 2)]
    np.testing.assert_equal(scores[0].returns, scores[1].returns)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_pys_vector_env_plays_as_the_atari_env_does(mode):
    pytest.importorskip("ale_py")
    kwargs = {"autoreset_mode": mode, "stack_num": 1, "max_num_frames_per_episode": 60}
    rules = {"repeat_action_probability": 0.25, "noop_max": 0}
    how = {"episodes": 3, "workers": 0}
    ours = flame_rl.collect("ale_py:ALE/Pong-v5", engine="vector", env_kwargs=kwargs | rules, **how)
    rules["protocol"] = "ale-py"
    single = flame_rl.collect("atari:pong", env_kwargs=rules, max_episode_steps=15, **how)
    for one, other in zip(ours, single, strict=True):
        # At its own time limit, ale-py stops before it has pooled the step's frames.
        np.testing.assert_equal(one.observations[:-1, 0], other.observations[:-1])
        assert (one.observations[-1, 0] != other.observations[-1]).mean() < 0.01
        assert (one.observations[-1] != one.observations[0]).mean() > 0.1
    assert ours.truncated.all()


def test_an_async_vector_env_is_seeded_slot_by_slot():
    def make(num_envs):
        return gymnasium.make_vec("Acrobot-v1", num_envs, "async")

    how = {"episodes": 9, "workers": 0, "max_episode_steps": 20}
    ours, ordinary = (
        flame_rl.collect(make, engine="vector", **how),
        flame_rl.collect("Acrobot-v1", **how),
    )
    np.testing.assert_equal(ours.to_data(), ordinary.to_data())


class Masked(Counting):
    def action_masks(self):
        return [True, False, True]


def test_a_mask_in_a_method_is_refused_and_wrappers_are_those_for_vector_envs():
    how = TINY | {"engine": "vector", "iterations": 1, "workers": 0}
    with pytest.raises(flame_rl.InputError, match="action_masks cannot be obeyed"):
        flame_rl.train("ppo", lambda num_envs: SyncVectorEnv([Masked] * num_envs), **how)
    clipped = {"engine": "vector", "wrappers": ["ClipReward(0, 0.5)"], "workers": 0}
    result = flame_rl.evaluate(None, "CartPole-v1", **clipped)
    np.testing.assert_equal(result.returns, result.lengths / 2)


def silent(num_envs):
    env = counting(num_envs, "NextStep")
    env.metadata, env.autoreset_mode = {}, None
    return env


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (lambda num_envs: Counting(), {"engine": "vector"}, "must give a Gymnasium VectorEnv"),
        (Counting, {"engine": "vector"}, "takes num_envs"),
        (silent, {}, 'goes with engine="vector"'),
        (silent, {"engine": "vector"}, "does not say when it resets"),
        ("CartPole-v1", {"engine": "vector", "step_timeout": 1}, "does not go with step_timeout"),
        ("CartPole-v1", {"engine": "vector", "collect": lambda *_: None}, "needs single envs"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, words):
    with pytest.raises(flame_rl.InputError, match=words):
        flame_rl.train("ppo", env, iterations=1, workers=0, **TINY, **settings)
