"""`her=true`: every replayed step is one that the env could have given for its goal."""

import functools

import gymnasium
import numpy as np
import pytest

import flame_rl
from flame_rl import InputError
from flame_rl.algorithms.api import ReplaySettings
from flame_rl.algorithms.replay import _of_like_length
from flame_rl.connectors import ClipRewards, PreviousReward
from recording import train
from toy_envs import Line

SMALL = {"warm_up": 0, "horizon": 5, "envs": 4, "minibatch": 64, "intensity": 16, "hidden": (32,)}


def replayed(env, **settings):
    """Rows of place, goal, next place, next goal, return and discount."""
    rows = []

    class Watcher:
        Settings = ReplaySettings

        def __init__(self, settings, task):
            self.actor, self.replay = task.make_actor(), task.make_replay()

        def update(self, experience, progress):
            for steps in self.replay.minibatches(experience, progress):
                rows.append(np.column_stack([*steps.inputs(), steps.returns, steps.discounts]))
            return {}

    settings = {"normalize_observations": False} | settings
    train(Watcher, env, **SMALL | {"her": True, "gamma": 0.5, "iterations": 12} | settings)
    return np.concatenate(rows)


@pytest.mark.parametrize("capacity", [30, 1000])
@pytest.mark.parametrize("n_step", [1, 3])
def test_relabelled_returns_and_endings_are_the_envs_own(n_step, capacity):
    rows = replayed(functools.partial(Line, pit=0), n_step=n_step, capacity=capacity)
    _, goals, reached, next_goals, returns, discounts = rows.T
    assert (goals == next_goals).all()
    arrived = reached == goals
    assert ((discounts == 0) == (arrived | (reached == 0))).all()
    costs = np.append(0, -np.cumsum(0.5 ** np.arange(n_step)))
    assert set(returns[arrived]) == set(costs[:-1])
    assert set(returns[~arrived]) == set(costs[1:])
    assert (returns == -2 + 2 * discounts)[discounts > 0].all()
    assert arrived.mean() > 1.5 * (replayed(Line, her=False, n_step=n_step)[:, 5] == 0).mean()


def test_an_episode_that_never_ends_is_relabelled_too():
    class Endless(Line):
        def reset(self, **how):
            super().reset(**how)
            self.goal = np.array([-1])
            return self.show(), {}

    rows = replayed(lambda: Endless(limit=None), envs=1, horizon=550, iterations=2, intensity=1)
    assert (rows[:550, 1] == -1).all()
    assert (rows[600:, 1] >= 0).mean() > 0.7


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "crossq"])
@pytest.mark.slow
def test_each_replay_algorithm_reaches_its_goals(algorithm):
    env = functools.partial(Line, continuous=algorithm != "dqn", limit=8)
    how = SMALL | {"iterations": 60, "lr": 5e-3, "intensity": 24}
    how |= {"critic_hidden": (32, 32)} if algorithm == "crossq" else {}
    run = train(algorithm, env, her=True, **how)
    assert flame_rl.evaluate(run.policy, env, 50, workers=0).success_rate > 0.9


def test_a_reward_that_reads_info_needs_info_keys():
    class Paid(Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return (
                super().compute_reward(achieved_goal, desired_goal, info) + 0 * info["is_success"]
            )

        def reset(self, **how):
            return super().reset(**how)[0], {"is_success": False}

    assert len(replayed(Paid, info_keys=["is_success"]))
    Paid.compute_reward = lambda self, achieved_goal, desired_goal, info: info["effort"]
    with pytest.raises(flame_rl.FlameError, match=r"'effort'.*info_keys"):
        replayed(Paid)


def test_a_reward_that_takes_only_batches_is_explained():
    class Batched(Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -abs(achieved_goal - desired_goal).sum(axis=1)

        def step(self, action):
            self.compute_reward = Line.compute_reward.__get__(self)
            result = super().step(action)
            del self.compute_reward
            return result

    with pytest.raises(flame_rl.FlameError, match="one step's goals, and not a batch"):
        replayed(Batched)


def test_a_wrapper_that_changes_rewards_is_refused_by_training_and_by_the_check():
    def scaled():
        return gymnasium.wrappers.TransformReward(Line(), lambda x: 10 * x)

    with pytest.raises(flame_rl.ContractError, match="her would teach another task"):
        replayed(scaled)
    report = flame_rl.check(scaled, "dqn", her=True)
    assert "her would teach another task" in report.breaches[0]


def test_a_goal_that_is_replaced_once_it_is_reached_is_no_disagreement():
    class Errands(gymnasium.Env):
        space = gymnasium.spaces.Discrete(3)
        observation_space = gymnasium.spaces.Dict(achieved_goal=space, desired_goal=space)
        action_space = space

        def reset(self, *, seed=None, options=None):
            self.goal, self.time = 1, 0
            return {"achieved_goal": 0, "desired_goal": 1}, {}

        def step(self, action):
            reward, self.time = self.compute_reward(action, self.goal, {}), self.time + 1
            self.goal = (self.goal + int(reward)) % 3
            seen = {"achieved_goal": action, "desired_goal": self.goal}
            return seen, reward, False, self.time == 5, {}

        def compute_reward(self, achieved_goal, desired_goal, info):
            return float(achieved_goal == desired_goal)

        def compute_terminated(self, achieved_goal, desired_goal, info):
            raise NotImplementedError

    assert replayed(Errands)[:, -2].max() == 1


def test_demos_of_very_different_lengths_are_padded_little():
    lengths = np.array([3] * 3000 + [10_000])
    sets = _of_like_length(lengths)
    assert sorted(np.concatenate(sets)) == list(range(3001))
    assert sum(len(each) * lengths[each].max() for each in sets) == lengths.sum()


def test_with_no_compute_terminated_the_rewards_tell_whether_a_goal_ends_an_episode():
    members = {k: x for k, x in vars(Line).items() if k not in ("compute_terminated", "reset")}

    def reset(env, seed=None, options=None):
        gymnasium.Env.reset(env, seed=seed)
        env.t, env.at, env.goal = 0, np.array([3]), np.array([5])
        return env.show(), {}

    rows = replayed(type("Old", (gymnasium.Env,), members | {"reset": reset}))
    assert ((rows[:, 5] == 0) == (rows[:, 2] == rows[:, 1])).all()
    assert (rows[rows[:, 5] == 0, 2] != 5).any()

    def step(env, action):  # Only the pit ends this one.
        obs, reward, _, truncated, info = Line.step(env, action)
        return obs, reward, bool(env.at == 1), truncated, info

    rows = replayed(type("Pit", (gymnasium.Env,), members | {"reset": reset, "step": step}))
    assert ((rows[:, 5] == 0) == (rows[:, 2] == 1)).all()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "achieved_goal and desired_goal"),
        (type("Env", (Line,), {"compute_reward": None}), {}, "needs the env's compute_reward"),
        (Line, {"memory": "gru"}, "FrameStack in place of memory"),
        (Line, {"connectors": [ClipRewards()]}, "Leave that connector out"),
        (Line, {"connectors": [PreviousReward()]}, "Leave that connector out"),
        (Line, {"algorithm": "ppo"}, "sac, crossq or dqn"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        train(**{"algorithm": "dqn", "env": env, "her": True} | settings)
