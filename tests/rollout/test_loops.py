"""The user's own `collect_episode`, and its contract."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl import Episode
from flame_rl.errors import ContractError, InputError
from flame_sdk import TaskError
from recording import record
from toy_envs import Counter, Noise, collect_episode


def play(loop, env=Counter, episodes=20, **settings):
    return flame_rl.collect(env, episodes=episodes, collect=loop, workers=0, **settings)


def test_a_loop_gives_the_episodes_that_the_built_in_collector_does():
    ours, theirs = (play(loop, Noise, 40) for loop in (None, collect_episode))
    assert len({episode.seed for episode in theirs}) == 40
    for a, b in zip(ours, theirs, strict=True):
        assert (a.seed, a.terminated, a.rewards.tolist()) == (b.seed, True, b.rewards.tolist())
        assert a.observations.tolist() == b.observations.tolist()
        np.testing.assert_allclose(b.get_extras("log_prob"), -np.log(3), rtol=1e-6)


def test_a_loop_may_change_rewards_keep_more_and_stop_early():
    def loop(env, policy, seed):
        obs, info = env.reset(seed=seed)
        episode = Episode(obs, info, info_keys=["t"])
        extras = {"mine": 5} if seed % 4 == 1 else {}
        for _ in range(2):
            action = policy.act(obs)
            obs, reward, terminated, truncated, info = env.step(action)
            episode.add(action, obs, -reward, terminated, truncated, info, extras=extras)
        return episode

    for episode in play(loop):
        assert (episode.rewards.tolist(), episode.done) == ([-1, -2], False)
        assert episode.get_infos("t").tolist() == [0, 1, 2]
        assert episode.get_extras("mine").tolist() == [5 * (episode.seed % 4 == 1)] * 2


def test_a_loop_may_wrap_inspect_and_close_its_env():
    def loop(env, policy, seed):
        assert env.unwrapped.length == env.length == 3
        assert policy.action_space == env.action_space
        policy.reset()
        with gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward) as wrapped:
            return collect_episode(wrapped, policy, seed)

    assert play(loop).returns().tolist() == [12] * 20


def test_a_loop_that_forgets_the_seed_is_still_seeded():
    forgetful = play(lambda env, policy, seed: collect_episode(env, policy, None), Noise)
    assert forgetful.returns().tolist() == play(collect_episode, Noise).returns().tolist()


@pytest.mark.parametrize("loop", [None, collect_episode])
def test_an_endless_episode_is_truncated_at_the_cap(loop):
    [episode] = play(loop, lambda: Counter(10**9), 1, max_episode_steps=5)
    assert (len(episode), episode.terminated, episode.truncated) == (5, False, True)


def straying(fault):
    """The plain loop, with one fault at step 2."""

    def loop(env, policy, seed):
        obs, _ = env.reset(seed=seed)
        episode, step = Episode(obs), 0
        while not episode.done:
            step += 1
            now = fault if step == 2 else None
            if now == "acts twice":
                policy.act(obs)
            given = {"changes obs": obs + 1, "batches obs": obs[None]}.get(now, obs)
            if now == "skips act":
                action = env.action_space.sample()
            else:
                action = policy.act(given, deterministic=now == "deterministic")
            if now == "changes action":
                action *= 0.5
            obs, reward, terminated, truncated, _ = env.step(action)
            if now == "raises":
                raise KeyError("my own mistake")
            if now == "swaps":
                episode.add(obs, action, reward, terminated, truncated)
            elif now != "skips add":
                episode.add(action, obs, reward, terminated, truncated and fault != "never ends")
        return None if fault == "returns nothing" else episode

    return loop


def continuous_counter():
    env = Counter(9)
    env.action_space = spaces.Box(-1, 1, (2,))
    return env


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("acts twice", r"step 2 of the episode with seed \d+: the policy chose"),
        ("changes obs", "step 2 .* did not act on the observation"),
        ("changes action", "step 2 .* the policy chose .* but the episode recorded"),
        ("skips act", "step 2 .* did not act on the observation"),
        ("skips add", "step 2 .* the policy chose"),
        ("swaps", r"step 2 .*observation has shape \(2,\).*episode.add\(action, obs"),
        ("batches obs", r"step 1 .* policy.act was given .* shape \(1, 1\)"),
        ("deterministic", r"deterministic=True"),
        ("returns nothing", "returned None .* `return episode`"),
    ],
)
def test_a_loop_that_breaks_its_contract_is_told_where(fault, message):
    with pytest.raises(ContractError, match=message):
        play(straying(fault), continuous_counter)


def test_a_loop_that_ignores_truncation_is_stopped():
    with pytest.raises(ContractError, match=r"step 5 .* past the step cap"):
        play(straying("never ends"), continuous_counter, max_episode_steps=4)


def test_a_loop_that_never_acts_is_refused():
    with pytest.raises(ContractError, match=r"without calling policy\.act"):
        play(lambda env, policy, seed: Episode(env.reset()[0]))


def test_a_loop_that_drops_its_last_step_is_refused():
    with pytest.raises(ContractError, match=r"step 3 .* 3 act\(s\) and 2 add\(s\)"):
        play(lambda *arguments: collect_episode(*arguments)[:2])


def test_an_episode_started_with_the_whole_result_of_reset_is_refused():
    def loop(env, policy, seed):
        first = env.reset(seed=seed)
        episode, action = Episode(first), policy.act(first[0])
        episode.add(action, *env.step(action))
        return episode

    with pytest.raises(ContractError, match=r"obs, info = env\.reset"):
        play(loop)


def test_a_loop_with_other_parameters_is_refused():
    with pytest.raises(InputError, match=r"function of \(env, policy, seed\)"):
        play(lambda env, policy: None)


def test_an_exception_in_the_loop_comes_with_its_traceback_and_seed():
    with pytest.raises(TaskError, match="my own mistake") as caught:
        play(straying("raises"))
    assert "In the episode with seed" in str(caught.value)
    assert 'raise KeyError("my own mistake")' in caught.value.remote_traceback


def test_when_one_call_fails_the_others_are_unwound(tmp_path):
    def loop(env, policy, seed):
        (mark := tmp_path / f"{seed}.open").touch()
        try:
            return straying("raises")(env, policy, seed)
        finally:
            mark.rename(mark.with_suffix(".closed"))

    with pytest.raises(TaskError, match="my own mistake"):
        record(Counter, collect=loop, envs=5)
    assert (len(list(tmp_path.glob("*.open"))), len(list(tmp_path.glob("*.closed")))) == (0, 5)


def test_a_loop_that_drops_the_envs_termination_is_refused():
    def loop(env, policy, seed):
        obs, terminated = env.reset(seed=seed)[0], False
        episode = flame_rl.Episode(obs)
        while not terminated:
            action = policy.act(obs)
            obs, reward, terminated, _, _ = env.step(action)
            episode.add(action, obs, reward)
        return episode

    with pytest.raises(ContractError, match=r"terminated at step 3 .* recorded no ending"):
        flame_rl.collect(Counter, collect=loop, workers=0)
