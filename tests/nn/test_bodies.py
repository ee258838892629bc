"""The CNN, networks of the user's own, the critic's own keys and the device."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import flame_rl
from flame_rl.connectors import FrameStack
from flame_rl.errors import ContractError, InputError
from recording import record, train
from toy_envs import Counter, Cue, ImageCue, Noise


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def test_the_cnn_learns_where_a_spot_is():
    run = train("ppo", ImageCue, iterations=5, envs=16, horizon=8, minibatch=32, lr=1e-3)
    policy = flame_rl.load_policy(run.folder)
    assert flame_rl.evaluate(policy, ImageCue, 40, workers=0).mean > 0.9


@pytest.mark.parametrize(
    ("seen", "frames"),
    [
        (image(36, 40, 3), 1),
        (image(3, 8, 9), 2),
        (image(9, 8, 1), 4),
        (image(16, 16), 3),
        (spaces.Dict(eye=spaces.Box(-1, 1, (8, 8, 2)), n=spaces.Discrete(3), far=image(16, 17)), 0),
    ],
)
def test_images_of_every_layout_are_seen_alike_in_collection_and_learning(seen, frames):
    connectors = [FrameStack(frames)] if frames else []
    _, [got] = record(lambda: Noise(seen), connectors=connectors, horizon=3, activation="relu")
    assert got.inputs[-1].dtype == torch.uint8
    torch.testing.assert_close(got.log_probs_again, got.log_probs, atol=1e-3, rtol=1e-3)


class Table(nn.Module):
    def __init__(self, observation_space, output_space):
        super().__init__()
        self.rows = nn.Embedding(int(observation_space.n), output_space.shape[0])

    def forward(self, observations):
        return self.rows(observations)


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
def test_an_own_network_learns_and_is_asked_for_again_when_loading(algorithm):
    run = train(algorithm, Cue, network=Table, iterations=10, envs=16, horizon=4, lr=0.3)
    with pytest.raises(InputError, match="network="):
        flame_rl.load_policy(run.folder)
    policy = flame_rl.load_policy(run.folder, network=Table)
    assert [policy.act(side, deterministic=True) for side in (0, 1)] == [0, 1]


def test_an_own_network_gets_observations_shaped_like_its_space():
    class Nested(nn.Module):
        def __init__(self, observation_space, output_space):
            super().__init__()
            assert list(observation_space) == ["n", "x"]
            self.layers = nn.Sequential(nn.LazyLinear(output_space.shape[0]), nn.Dropout(0.0))

        def forward(self, observations):
            (n,), x = observations["n"], observations["x"]
            assert (n.dtype, x.dtype, x.shape[1:]) == (torch.int64, torch.float32, (2, 2))
            return self.layers(torch.cat([n[:, None], x.flatten(1)], dim=1))

    parts = {"n": spaces.Tuple([spaces.Discrete(3)]), "x": spaces.Box(0, 1, (2, 2), np.float64)}
    _, iterations = record(lambda: Noise(spaces.Dict(parts)), network=Nested, iterations=2)
    torch.testing.assert_close(iterations[1].log_probs_again, iterations[1].log_probs)


@pytest.mark.parametrize(
    ("network", "error", "message"),
    [
        (lambda seen, out: nn.Linear(1, 7), ContractError, r"Expected \(2, 2\), but .*\(2, 7\)"),
        (lambda seen, out: None, ContractError, "must return an nn.Module"),
        (nn.Linear(1, 2), InputError, "an instance of Linear. Give a class or function"),
        (lambda seen, out: nn.Linear(7, 2), RuntimeError, r"batch of 2 from Box.*\(1,\)"),
        (lambda seen, out: nn.AdaptiveAvgPool1d(out.shape[0]), ContractError, "no parameter"),
        (lambda seen: nn.Linear(1, 2), InputError, r"\(observation_space, output_space\)"),
    ],
)
def test_a_network_that_breaks_its_contract_is_refused(network, error, message):
    with pytest.raises(error, match=message):
        train("ppo", Counter, network=network)


PRIVILEGED = spaces.Dict(public=spaces.Box(0, 1, (2,)), secret=spaces.Box(100, 200, (3,)))


def test_critic_keys_are_shown_to_the_critic_alone():
    run, seen = record(lambda: Noise(PRIVILEGED), critic_keys=["secret"], iterations=2)
    assert torch.equal(seen[1].inputs, seen[1].critic_inputs[:, :2])
    assert seen[1].critic_inputs.shape[1] == seen[1].final_critic_inputs.shape[1] == 5
    assert seen[1].critic_inputs.abs().max() < 5
    policy, public = flame_rl.load_policy(run.folder), {"public": [0.5, 0.5]}
    assert policy.act(public, True) == policy.act(public | {"secret": [150] * 3}, True)


def test_a_critic_with_the_key_to_the_reward_predicts_it():
    class Lottery(Cue):
        observation_space = spaces.Dict(public=spaces.Discrete(1), secret=spaces.Discrete(2))

        def show(self):
            return {"public": 0, "secret": self.side}

        def pay(self, action):
            return float(self.side)

    run = train("ppo", Lottery, critic_keys=["secret"], iterations=3, horizon=8, minibatch=32)
    assert run.metrics[-1]["value_loss"] < 0.05


def test_an_unknown_critic_key_is_refused():
    with pytest.raises(InputError, match="Did you mean 'secret'"):
        train("ppo", lambda: Noise(PRIVILEGED), critic_keys=["secert"])


def test_the_learner_is_on_the_device_that_was_asked_for():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    _, [got] = record(Counter, device=torch.device(device))
    assert got.inputs.device.type == got.outputs.device.type == device
    with pytest.raises(InputError, match="Cannot use device 'cuda:99'"):
        train("ppo", Counter, device="cuda:99")
