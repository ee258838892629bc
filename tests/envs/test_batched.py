"""A BatchedEnv works wherever an env does."""

import functools
import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from typer.testing import CliRunner

import flame_rl
from batched_envs import Chase, Count
from flame_rl.cli import app
from flame_rl.connectors import FrameStack
from recording import record, train
from small_runs import collect_episode, tensors


def check_counts(episodes):
    """Of Count: every step, ending and final observation is exact."""
    assert len(episodes) > 0
    for episode in episodes:
        times, lengths = episode.observations.T
        assert times.tolist() == list(range(episode.start, episode.start + len(episode) + 1))
        assert len(set(lengths)) == 1
        assert episode.rewards.tolist() == times[1:].tolist()
        assert episode.terminated == (times[-1] == lengths[-1])
        assert episode.truncated == (times[-1] == 4)


def test_chase_trains_as_it_is_written():
    run = train("ppo", Chase, iterations=15, groups=2)
    before, after = (flame_rl.evaluate(x, Chase, 50, workers=0).mean for x in (None, run.policy))
    assert before < -30
    assert after > -6


@pytest.mark.parametrize("how", [{}, {"engine": "gymnasium"}, {"horizon": 0}])
def test_steps_and_endings_are_exact(how):
    _, seen = record(Count, envs=9, iterations=3, **{"horizon": 5} | how)
    episodes = [episode for each in seen for episode in each.episodes]
    check_counts(episodes)
    assert {(x.terminated, x.truncated) for x in episodes} >= {(True, False), (False, True)}


@pytest.mark.parametrize("loop", [None, collect_episode])
def test_a_whole_episode_follows_from_its_seed_alone(loop):
    episodes = flame_rl.collect(Chase, episodes=30, collect=loop, workers=0)
    env = flame_rl.make_env(Chase)
    for episode in episodes:
        seen = [env.reset(seed=episode.seed)[0], *(env.step(x)[0] for x in episode.actions)]
        np.testing.assert_array_equal(seen, episode.observations)


def test_envs_that_have_no_episode_left_are_not_stepped_past_their_ends():
    check_counts(flame_rl.collect(Count, episodes=60, workers=0))
    check_counts(flame_rl.collect(Count, episodes=60, collect=collect_episode, workers=0))


def test_a_loops_steps_are_batched():
    class Watched(Count):
        def step(self, actions):
            return {"size": self.zeros() + self.num_envs}, super().step(actions)[1]

    run = train("ppo", Watched, collect=collect_episode, envs=8, episodes_per_iteration=20)
    assert run.metrics[-1]["reward/size"] == 8


class Picks(flame_rl.BatchedEnv):
    """Each of four things can be picked once, and the last one ends the episode."""

    action_space = Discrete(4)

    def setup(self):
        self.used = self.zeros(4, dtype=bool)

    def reset(self, mask):
        self.used[mask] = False

    def observe(self):
        return {"used": self.used.astype(float), "action_mask": ~self.used}

    def step(self, actions):
        rows = np.arange(self.num_envs)
        assert not self.used[rows, actions].any()
        self.used[rows, actions] = True
        return actions, actions == 3


def test_envs_that_have_no_episode_left_get_actions_that_their_mask_allows():
    result = flame_rl.evaluate(None, Picks, 40, workers=0)
    assert {*result.lengths} == {1, 2, 3, 4}


def test_an_observation_that_its_space_cannot_hold_is_refused():
    class Wide(Count):
        observation_space = Box(0, 100, (2,), np.int8)

        def observe(self):
            return super().observe() + 256

    with pytest.raises(flame_rl.ContractError, match="int8 cannot hold"):
        flame_rl.evaluate(None, Wide, workers=0)


@pytest.mark.parametrize(
    "how", [{}, {"wrappers": ["OrderEnforcing"]}, {"collect": collect_episode}, {"horizon": 0}]
)
def test_reward_terms_are_metrics(how):
    def expect(run, metrics, episodes):
        rewards = np.concatenate([episode.rewards for episode in episodes])
        actions = np.concatenate([episode.actions for episode in episodes])
        effort = -0.01 * np.square(actions).sum(axis=1).mean()
        assert metrics["reward/effort"] == pytest.approx(effort, rel=1e-5)
        assert metrics["reward/near"] == pytest.approx(rewards.mean() - effort, rel=1e-5)

    run = train("ppo", Chase, groups=2, envs=4, epochs=1, iterations=2, callbacks=[expect], **how)
    assert len(run.metrics) == 2


TINY = {"hidden": (4,), "envs": 4}
REPLAY = TINY | {"warm_up": 0, "minibatch": 32, "intensity": 1}


@pytest.mark.parametrize(
    ("algorithm", "env", "how"),
    [
        ("reinforce", Chase, TINY),
        ("ppo", Count, TINY | {"memory": "gru"}),
        ("ppo", Chase, TINY | {"connectors": [FrameStack(3)]}),
        ("ppo", Chase, TINY | {"envs": 1, "step_timeout": 60}),
        ("dqn", Count, REPLAY),
        ("r2d2", Count, REPLAY),
        ("sac", Chase, REPLAY),
        ("rnnsac", Chase, REPLAY),
        ("crossq", Chase, REPLAY | {"critic_hidden": (4,)}),
        ("bc", Count, {"data": None, "steps_per_iteration": 2}),
        ("iql", Chase, {"data": None, "steps_per_iteration": 2}),
        *((name, Chase, {"population": 8}) for name in ("es", "ars", "pgpe")),
    ],
)
def test_every_algorithm_trains_and_evaluates(algorithm, env, how):
    if "data" in how:
        how = how | {"data": flame_rl.collect(env, episodes=20, workers=0)}
    run = train(algorithm, env, iterations=2, eval_every=2, eval_episodes=2, **how)
    assert np.isfinite(run.metrics[-1]["eval_return_mean"])
    first, last = tensors(run.folder, "checkpoints/00000000.safetensors"), tensors(run.folder)
    assert any(first[name] != last[name] for name in last if ".actor." in name)


class Masked(flame_rl.BatchedEnv):
    action_space = Discrete(3)
    max_episode_steps = 3

    def reset(self, mask):
        pass

    def observe(self):
        self.allowed = np.arange(3) == self.uniform(0, 3, 1).astype(int)
        return {"action_mask": self.allowed, "noise": self.normal(2)}

    def step(self, actions):
        return self.allowed[np.arange(self.num_envs), actions], False


def test_the_observation_space_is_read_from_observe():
    endless = functools.partial(Box, -np.inf, np.inf)
    assert flame_rl.make_env(Count).observation_space == endless((2,))
    expected = Dict({"action_mask": endless((3,)), "noise": endless((2,))})
    assert flame_rl.make_env(Masked).observation_space == expected


def test_an_action_mask_is_obeyed():
    class Steady(Masked):
        def setup(self):
            self.choice = self.zeros(1, dtype=int)

        def reset(self, mask):
            self.choice = np.where(mask[:, None], self.uniform(0, 3, 1).astype(int), self.choice)

        def observe(self):
            return {"action_mask": np.arange(3) == self.choice, "noise": self.normal(2)}

        def step(self, actions):
            return actions == self.choice[:, 0], False

    assert train("ppo", Steady, envs=4, horizon=9).metrics[0]["return_mean"] == 3


def test_the_vector_env_steps_one():
    with flame_rl.VectorEnv(Count, 5, episodes=2, env_kwargs={"pay": 2}) as envs:
        envs.reset(seed=0)
        assert envs.active.any()
        while envs.active.any():
            step = envs.step(np.zeros(5, int))
            assert step.stepped.any()
            times = step.final_observations[step.stepped, 0]
            assert step.rewards[step.stepped].tolist() == (2 * times).tolist()


def test_the_commands_take_module_and_class():
    def flame(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "one BatchedEnv for each group" in flame("check --env batched_envs:Chase")
    flame("train ppo --env batched_envs:Chase --iterations 1 --workers 0 --out run")
    assert len(json.loads(flame("eval run --allow-imports --json --workers 0"))["returns"]) == 10


def test_a_function_that_builds_one_is_told_why_it_is_slower():
    report = flame_rl.check(lambda: Chase(radius=2))
    assert report.ok
    assert "give the BatchedEnv's class itself" in str(report)
    assert "BatchedEnv" in flame_rl.check(functools.partial(Chase, radius=2)).path


@pytest.mark.parametrize(
    ("how", "layout"),
    [
        ({"steps": 1_000_000}, (256, 16)),
        ({"steps": 20_000}, (16, 16)),
        ({"steps": 1_000_000, "envs": 10, "horizon": 7}, (10, 7)),
    ],
)
def test_the_defaults_have_as_many_envs_as_the_budget_allows(how, layout):
    settings = train("ppo", Chase, callbacks=[lambda run, *_: run.stop()], **how).settings
    assert (settings.envs, settings.horizon) == layout


class Endless(Chase):
    max_episode_steps = 40

    def step(self, actions):
        return self.zeros() + 1, False


def test_episodes_end_evenly_spread_and_the_first_ones_have_no_return():
    ends = []
    count = [lambda run, metrics, episodes: ends.append(sum(x.truncated for x in episodes))]
    run = train("ppo", Endless, envs=8, horizon=10, iterations=8, epochs=1, callbacks=count)
    assert ends[4:] == [2, 2, 2, 2]
    assert {row["return_mean"] for row in run.metrics} == {None, 40}
    ends.clear()
    how = {"envs": 8, "horizon": 10, "iterations": 4, "stagger_episodes": False}
    train("ppo", Endless, epochs=1, callbacks=count, **how)
    assert ends == [0, 0, 0, 8]
