"""Recurrent policies: the same function in NumPy and torch, and of real use."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import flame_rl
from flame_rl.algorithms.experience import Sequences
from flame_rl.algorithms.settings import SequenceSettings
from flame_rl.connectors import PreviousAction
from recording import train
from toy_envs import ImageCue, Noise, Recall, collect_episode


class LateRecall(Recall):
    length = 6


REPLAY = {"warm_up": 0, "minibatch": 128, "intensity": 6, "iterations": 30}
RECALL = {
    "ppo": {"envs": 64, "horizon": 9, "iterations": 20, "epochs": 4},
    "r2d2": REPLAY | {"target_every": 10},
    "rnnsac": REPLAY | {"tau": 0.1, "temperature": 0.05, "envs": 8},
}


@pytest.mark.parametrize("algorithm", RECALL)
@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
@pytest.mark.slow
def test_only_a_memory_recalls_a_cue(algorithm, memory):
    size = {} if memory == "none" else {"memory_size": 16, "sequence": 8}
    how = RECALL[algorithm] | size | {"hidden": [16], "lr": 0.01}
    run = train(algorithm, LateRecall, memory=memory, **how)
    score = flame_rl.evaluate(flame_rl.load_policy(run.folder), LateRecall, 200, workers=0).mean
    assert 0.35 < score < 0.65 if memory == "none" else score == 1


def own_network(observation_space, output_space):
    return nn.Linear(observation_space.shape[0], output_space.shape[0])


@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.parametrize(
    ("env", "how"),
    [
        (Noise, {"connectors": [PreviousAction()]}),
        (Noise, {"collect": collect_episode, "episodes_per_iteration": 7}),
        (Noise, {"network": own_network}),
        (functools.partial(Noise, ImageCue.observation_space), {}),
    ],
)
def test_the_learner_sees_what_the_executor_acted_on(memory, env, how):
    gaps = []

    class Checking:
        Settings = SequenceSettings

        def __init__(self, settings, task):
            self.actor = task.make_actor()
            for parameter in self.actor.parameters():
                parameter.data += 0.2 * torch.randn_like(parameter) / parameter.shape[-1] ** 0.25

        def update(self, experience, progress):
            sequences = Sequences(experience, self.actor.memory, 2)
            every, finals = sequences.all_features()
            rows, features = sequences.features(torch.randperm(len(sequences)))
            assert sorted(rows.tolist()) == list(range(len(experience)))
            assert len(finals) == len(experience.episodes)
            torch.testing.assert_close(features, every[rows], atol=1e-4, rtol=0)
            gaps.append((self.actor(every, experience.samples)[0] - experience.log_probs).abs())

    train(Checking, env, memory=memory, memory_size=5, envs=3, horizon=4, iterations=3, **how)
    assert torch.cat(gaps).max() < 1e-4


def test_a_loaded_policy_remembers_until_it_is_reset():
    run = train("ppo", "Pendulum-v1", memory="lstm", envs=2, horizon=8)
    policy, observation = flame_rl.load_policy(run.folder), np.float32([1, 0, 2])
    first, second = (policy.act(observation, deterministic=True) for _ in range(2))
    policy.reset()
    assert policy.act(observation, deterministic=True) == first != second


class MidRecall(LateRecall):
    """Shows the side at step 3, and pays for naming it at step 6, across a multiple of 4."""

    def reset(self, *, seed=None, options=None):
        return 2, super().reset(seed=seed)[1]

    def step(self, action):
        _, *rest = super().step(action)
        return self.side if self.t == 3 else 2, *rest


@pytest.mark.parametrize("algorithm", ["ppo", "r2d2"])
def test_gradients_cross_every_step(algorithm):
    how = RECALL[algorithm] | {"memory_size": 16, "sequence": 4, "hidden": [16], "lr": 0.01}
    run = train(algorithm, MidRecall, memory="gru", **how)
    assert flame_rl.evaluate(run.policy, MidRecall, 40, workers=0).mean == 1
