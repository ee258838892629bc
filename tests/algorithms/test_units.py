"""The unit of a reward, a feature or an action does not decide what is learned.

A power of two changes no digit of a float, so with such units the weights must be the very same.
"""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from flame_rl.algorithms import ALGORITHMS
from flame_rl.nn.normalizers import RewardNormalizer
from toy_envs import Line

HERE = {"workers": 0, "quiet": True}
REPLAY = {"envs": 4, "horizon": 8, "warm_up": 32, "minibatch": 16, "intensity": 2, "capacity": 200}
MEMORY = {"memory_size": 4, "sequence": 4}
OFFLINE = {"steps_per_iteration": 3, "minibatch": 16, "eval_every": 0}
SETTINGS = {
    "ppo": {"envs": 4, "horizon": 8, "epochs": 2},
    "reinforce": {"envs": 4, "episodes_per_iteration": 4},
    "dqn": REPLAY | {"prioritized": True},
    "r2d2": REPLAY | MEMORY,
    "sac": REPLAY,
    "rnnsac": REPLAY | MEMORY,
    "crossq": REPLAY | {"critic_hidden": (8,)},
    "flashsac": REPLAY | {"hidden": (8,), "critic_hidden": (8,)},
    "bc": OFFLINE,
    "iql": OFFLINE,
    "distill": {"envs": 4, "horizon": 8},
    "es": {"population": 8},
    "ars": {"population": 8},
    "pgpe": {"population": 8},
}
OFF_POLICY = ["dqn", "r2d2", "sac", "rnnsac", "crossq", "flashsac", "bc", "iql"]


class Aim(gymnasium.Env):
    """The best action is half of the first feature. The second feature never changes.

    Each of `reward`, `feature` and `action` is a unit, and each offset is in that unit.
    """

    def __init__(
        self, reward=1.0, feature=1.0, action=1.0, offset=0.0, choices=False, bounded=True
    ):
        self.units, self.offset, self.has_choices = (reward, feature, action), offset, choices
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        low, high = (action * (offset + side * (1 if bounded else np.inf)) for side in (-1, 1))
        self.action_space = spaces.Box(low, high, (1,), np.float64)
        if choices:
            self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        value = (action - 1) / 2 if self.has_choices else action[0] / self.units[2] - self.offset
        reward, self.steps = -abs(value - self.x / 2), self.steps + 1
        return self._draw(), self.units[0] * reward, self.steps == 5, False, {}

    def _draw(self):
        self.x = self.np_random.uniform(-1, 1)
        return self.units[1] * (np.array([self.x, 0.3]) + self.offset)

    def best_action(self, obs):
        return self.units[2] * ((obs[:1] / self.units[1] - self.offset) / 2 + self.offset)


def train(algorithm, units, **changes):
    env = partial(Aim, choices=algorithm in ("dqn", "r2d2"), **units)
    settings = {"iterations": 3, "hidden": (8,), "groups": 1} | SETTINGS[algorithm] | changes
    if algorithm in ("bc", "iql") or changes.get("demos"):
        name = "demos" if "demos" in changes else "data"
        settings[name] = flame_rl.collect(env, None, 12, workers=0)
    if algorithm == "distill":
        settings["teacher"] = train("ppo", units).policy
    return flame_rl.train(algorithm, env, **settings, **HERE)


def actor(run):
    return {k: x.tolist() for k, x in run.policy._weights.items() if k.startswith("actor.")}


def power_of_two(algorithm, least, most):
    rng = np.random.default_rng(list(algorithm.encode()))
    return 2.0 ** (rng.choice([-1, 1]) * rng.integers(least, most))


def score(policy, **units):
    """About -0.5 at random, -0.25 for a blind policy, and 0 at best."""
    evaluation = flame_rl.evaluate(policy, partial(Aim, **units), 20, workers=0)
    return evaluation.mean / 5 / units.get("reward", 1)


def test_every_algorithm_is_tried():
    assert SETTINGS.keys() == ALGORITHMS.keys()


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_other_units_give_the_same_weights(algorithm):
    """An on-policy run's first iteration comes before its normalizer has seen any feature."""
    units = {name: power_of_two(algorithm + name, 8, 24) for name in ("reward", "action")}
    if algorithm in OFF_POLICY:
        units["feature"] = power_of_two(algorithm, 8, 24)
    if "memory_size" in SETTINGS[algorithm]:  # Its first stored states are of raw features.
        del units["feature"]
    assert actor(train(algorithm, units)) == actor(train(algorithm, {}))


def test_without_the_normalizer_the_unit_shows():
    runs = [train("sac", {"reward": unit}, keep_reward_units=True) for unit in (1, 1024)]
    assert actor(runs[0]) != actor(runs[1])


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_so_do_they_with_demos(algorithm):
    units = {"reward": 2.0**-14, "feature": 2.0**12, "action": 2.0**9}
    assert actor(train(algorithm, units, demos=True)) == actor(train(algorithm, {}, demos=True))


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "dqn", "sac", "crossq", "iql"])
def test_a_run_may_start_from_one_with_another_unit_of_reward(algorithm):
    source = train(algorithm, {}).folder
    small, large = (train(algorithm, {"reward": x}, init=source) for x in (2.0**-12, 2.0**12))
    assert actor(small) == actor(large)


def test_so_do_they_with_hindsight():
    class Paid(Line):
        def __init__(self, unit):
            super().__init__()
            self.unit = unit

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, self.unit * (reward + 1), *rest

        def compute_reward(self, achieved_goal, desired_goal, info):
            return self.unit * (super().compute_reward(achieved_goal, desired_goal, info) + 1)

    how = REPLAY | HERE | {"her": True, "iterations": 5, "hidden": (8,)}
    small, large = (flame_rl.train("dqn", partial(Paid, x), **how) for x in (2.0**-14, 2.0**14))
    assert actor(small) == actor(large)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"envs": 16, "horizon": 16, "iterations": 12, "epochs": 6, "lr": 3e-3}),
        ("ars", {"population": 16, "iterations": 30, "hidden": (), "lr": 0.03}),
    ],
)
@pytest.mark.parametrize("feature", [1e-7, 1e5])
def test_on_policy_runs_learn_with_any_unit_and_offset(algorithm, settings, feature):
    units = {"reward": 1 / feature, "feature": feature, "action": 3 * feature, "offset": 700.0}
    assert score(train(algorithm, units, **{"hidden": (32,)} | settings).policy, **units) > -0.12


@pytest.mark.parametrize("action", [1e-4, 1e4])
def test_a_clone_takes_the_range_of_unbounded_actions_from_its_data(action):
    units = {"action": action, "offset": 50.0, "bounded": False}
    env = partial(Aim, **units)
    data = flame_rl.collect(env, env().best_action, 40, workers=0)
    how = {"hidden": (32,), "minibatch": 64, "lr": 1e-2, "eval_every": 0} | HERE
    clone = flame_rl.train("bc", env, data=data, steps=150, **how)
    assert score(flame_rl.load_policy(clone.folder), **units) > -0.03
    tuned = flame_rl.train("ppo", env, init=clone.folder, lr=0, iterations=1, horizon=4, **HERE)
    assert score(tuned.policy, **units) > -0.05


def test_a_feature_that_never_varied_is_ignored():
    policy = train("bc", {}).policy
    parked, moved = (policy.act(np.array([0.5, x]), deterministic=True) for x in (0.3, 0.301))
    assert parked == moved
    assert parked != policy.act(np.array([0.4, 0.3]), deterministic=True)


def test_the_unit_follows_rewards_that_outgrow_it_and_values_keep_their_meaning():
    factors = []
    normalizer = RewardNormalizer(factors.append, is_on=True)
    units = []
    for rewards in ([0, 0], [0, -2, 2], [6], [0, 100]):
        normalizer._observe(np.array(rewards))
        units.append(normalizer._settle())
    size = np.sqrt(np.mean(np.square([2, 2, 6, 100])))
    assert units == pytest.approx([1, 2, 2, size])
    assert factors == pytest.approx([2 / size])


def test_the_small_costs_of_a_policy_that_has_learned_are_no_other_unit():
    source, units = RewardNormalizer(None, is_on=True), []
    for cost in (-2.0, -0.01):
        source._observe(np.array([cost]))
        source._settle()
    for cost in (-0.02, -3.0, -0.01 / 1000):
        tuned = RewardNormalizer(None, is_on=True)
        tuned._inherit(source.state_dict())
        tuned._observe(np.array([cost]))
        units.append(tuned._settle())
    assert units == pytest.approx([2, 2, 2 / 1000])


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "crossq", "iql"])
def test_critics_are_rescaled_with_their_unit(algorithm):
    more = {"compress_values": False} if algorithm == "dqn" else {}
    learner = train(algorithm, {}, **more)._learner._algorithm
    inputs, actions = torch.randn(4, 2), torch.rand(4, 1)

    def values():
        if algorithm == "dqn":
            return learner.target(inputs)
        more = {"use_batch": False} if algorithm == "crossq" else {}
        return learner.critics(inputs, actions, **more)

    before = values() * learner.reward_scale.value
    learner.reward_scale._change_to(50.0)
    assert torch.allclose(values() * 50, before, atol=1e-6)
