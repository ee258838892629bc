"""Whatever a loop does with its env, the batched engine behind it cannot be told from it."""

import gymnasium
import numpy as np
import pytest

import flame_rl
from flame_rl.errors import ContractError


def loop_with(begin=None, before_step=None):
    def collect_episode(env, policy, seed):
        obs = begin(env, seed) if begin else env.reset(seed=seed)[0]
        episode = flame_rl.Episode(obs)
        while not episode.done:
            action = policy.act(obs)
            if before_step:
                before_step(env, seed, len(episode))
            obs, reward, terminated, truncated, info = env.step(action)
            extras = {f"{place} {key}": info[key] for place, key in enumerate(info)}
            extras["reward is NumPy's"] = isinstance(reward, np.generic)
            episode.add(action, obs, reward, terminated, truncated, extras=extras)
        return episode

    return collect_episode


def warm_up(env, seed):
    env.reset(seed=seed)
    return env.step(env.action_space.sample())[0]


def reset_twice(env, seed):
    env.reset()
    return env.reset()[0]


def nudge(env, seed, step):
    if step == 3:
        env.unwrapped.state = env.unwrapped.state + 0.01


def change_for_good(env, seed, step):
    if step == 5 and seed % 3 == 0:
        env.unwrapped.gravity += 1


LOOPS = {
    "plain": loop_with(),
    "no seed": loop_with(lambda env, seed: env.reset()[0]),
    "another seed": loop_with(lambda env, seed: env.reset(seed=seed + 1)[0]),
    "options": loop_with(lambda env, seed: env.reset(options={"low": 0.1, "high": 0.1})[0]),
    "warm-up": loop_with(warm_up),
    "two resets": loop_with(reset_twice),
    "nudge": loop_with(before_step=nudge),
    "lasting change": loop_with(before_step=change_for_good),
}


@pytest.mark.parametrize("cap", [0, 12])
@pytest.mark.parametrize("name", LOOPS)
def test_the_episodes_are_those_of_the_real_env(name, cap):
    how = {"collect": LOOPS[name], "max_episode_steps": cap, "workers": 0}
    shadowed, real = (
        flame_rl.collect("CartPole-v1", episodes=40, engine=engine, **how)
        for engine in ("auto", "gymnasium")
    )
    np.testing.assert_equal(shadowed.to_data(), real.to_data())


def kick(env, seed, step):
    if step == 4 and seed % 3 == 0:
        env.unwrapped.data.qvel[0] += 1
        env.unwrapped.model.opt.gravity[2] -= 1


def start_with_info(env, seed):
    obs, info = env.reset(seed=seed)
    return obs + sum(place * value for place, value in enumerate(info.values(), 1))


def halve_in_secret(env, policy, seed):
    episode = flame_rl.Episode(obs := env.reset(seed=seed)[0])
    while not episode.done:
        recorded = (action := policy.act(obs)).copy()
        action /= 2
        obs, *outcome = env.step(action)
        episode.add(recorded, obs, *outcome)
    return episode


@pytest.mark.parametrize(
    "loop", [loop_with(start_with_info), loop_with(before_step=kick), halve_in_secret]
)
@pytest.mark.parametrize("env", ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"])
def test_mujoco_gives_a_loop_the_same_bits_and_infos(env, loop):
    seen = []
    how = {"envs": 3, "groups": 1, "episodes_per_iteration": 7, "max_episode_steps": 30}
    how |= {
        "iterations": 2,
        "workers": 0,
        "callbacks": [lambda *args: seen.append(args[2].to_data())],
    }
    for engine in ("auto", "gymnasium"):
        flame_rl.train("reinforce", env, collect=loop, engine=engine, baseline=False, **how)
    np.testing.assert_equal(seen[:2], seen[2:])


@pytest.mark.parametrize("env", ["CartPole-v1", "Hopper-v5"])
def test_a_plain_loop_never_steps_the_real_env(monkeypatch, env):
    kind, steps, counts = type(gymnasium.make(env).unwrapped), [], []
    step = kind.step
    monkeypatch.setattr(kind, "step", lambda *given: steps.append(1) or step(*given))
    for episodes in (1, 80, 8):
        steps.clear()
        flame_rl.collect(env, collect=LOOPS["plain"], episodes=episodes, workers=0)
        counts.append(len(steps))
    assert counts[1] == counts[2]  # Those of the trial that compares the engine with it.


def test_a_loop_that_acts_twice_for_one_step_is_still_refused():
    def collect_episode(env, policy, seed):
        twice = type("Twice", (), {"act": lambda _, obs: [policy.act(obs), policy.act(obs)][1]})
        return LOOPS["plain"](env, twice(), seed)

    with pytest.raises(ContractError, match="broke its contract"):
        flame_rl.collect("CartPole-v1", collect=collect_episode, workers=0)
