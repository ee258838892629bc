"""`run.values`, on an env whose true values are known."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl.connectors import FrameStack, PreviousAction, PreviousReward
from flame_rl.errors import InputError
from small_runs import train


class TwoSteps(gymnasium.Env):
    """Pays 100 at each of its two steps, whatever is done."""

    observation_space = spaces.Box(0, 2, (1,))

    def __init__(self, is_continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self._steps += 1
        return np.float32([self._steps]), 100.0, self._steps == 2, False, {}


CONTINUOUS = functools.partial(TwoSteps, is_continuous=True)
PPO = {"algorithm": "ppo", "horizon": 8, "minibatch": 16, "epochs": 8, "lr": 0.01}
REPLAY = {"horizon": 8, "warm_up": 32, "minibatch": 32, "intensity": 32, "lr": 0.01, "n_step": 1}
SOFT = REPLAY | {"temperature": 1e-4, "critic_hidden": (16,)}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (TwoSteps, PPO),
        (TwoSteps, PPO | {"shards": 2}),
        (TwoSteps, PPO | {"memory": "gru", "memory_size": 8, "sequence": 2}),
        (TwoSteps, {"algorithm": "reinforce", "baseline": True}),
        (TwoSteps, REPLAY | {"algorithm": "dqn", "target_every": 10, "compress_values": True}),
        (TwoSteps, SOFT | {"algorithm": "sac", "tau": 0.2}),
        (CONTINUOUS, SOFT | {"algorithm": "sac", "tau": 0.2}),
    ],
    ids=str,
)
def test_values_are_in_the_units_of_the_rewards(env, settings):
    common = {"envs": 4, "groups": 2, "hidden": (16,), "gamma": 0.9, "iterations": 10}
    common |= {"adapt_gamma": False} if settings["algorithm"] != "dqn" else {}
    run = flame_rl.train(env=env, workers=0, quiet=True, **common | settings)
    (episode,) = flame_rl.collect(env, run.policy, 1, workers=0)
    assert run.values(episode)[:2] == pytest.approx([190, 100], abs=20)
    assert run.values([[0.0]]) == pytest.approx(run.values(episode)[:1])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["crossq", "flashsac"])
def test_the_values_of_normalized_critics_are_too(algorithm):
    settings = SOFT | {"hidden": (16,), "envs": 4, "gamma": 0.9, "iterations": 30, "lr": 0.003}
    run = flame_rl.train(algorithm, CONTINUOUS, workers=0, quiet=True, **settings)
    assert run.values([[0.0], [1.0]]) == pytest.approx([190, 100], abs=20)


@pytest.mark.parametrize(
    "settings",
    [
        {"connectors": [FrameStack(3), PreviousAction(), PreviousReward()]},
        {"memory": "lstm", "sequence": 4},
    ],
    ids=["lookback", "memory"],
)
def test_a_piece_of_an_episode_has_the_values_that_it_has_in_the_whole(settings):
    run = train("CartPole-v1", iterations=1, **settings)
    (episode,) = flame_rl.collect("CartPole-v1", run.policy, 1, workers=0)
    whole = run.values(episode)
    assert run.values(episode._piece(5, 8, lookback=4)) == pytest.approx(whole[5:9], abs=1e-4)
    assert run.values(episode.observations[5:9]) != pytest.approx(whole[5:9], abs=1e-4)


def test_what_has_no_values_is_refused():
    with pytest.raises(InputError, match=r"observation has shape \(\), but its space has \(1,\)"):
        train(TwoSteps, iterations=1).values([0.0])
    run = flame_rl.train("ars", TwoSteps, iterations=1, workers=0, quiet=True)
    with pytest.raises(InputError, match="ARS has no critic"):
        run.values([[0.0]])
    train(TwoSteps, iterations=1, out="done")
    with pytest.raises(InputError, match="had already finished"):
        train(TwoSteps, iterations=1, out="done", resume=True).values([[0.0]])
