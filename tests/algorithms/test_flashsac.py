"""FlashSAC, and the normalized actors that act in NumPy."""

import functools
import shutil

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward

import flame_rl
from batched_envs import Chase
from flame_rl.algorithms import losses
from flame_rl.algorithms.flashsac import FlashSAC, ReturnScale
from flame_rl.errors import InputError
from flame_rl.nn.critics import RenormMLP
from flame_rl.policy.numpy_networks import NumpyResidualNetwork
from flame_rl.policy.residual_network import ResidualNetwork
from flame_rl.policy.torch_networks import MLP
from toy_envs import ImageCue

SMALL = {"hidden": (16,), "critic_hidden": (16,), "minibatch": 64, "workers": 0, "quiet": True}


def disturbed(network, inputs):
    """With weights and statistics that are not their first ones."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        for _ in range(100):
            network(inputs, use_batch=True)
    return network


def test_the_residual_network_is_the_same_in_numpy_and_keeps_its_norms():
    inputs = 3 * torch.randn(32, 5) + 1
    network = disturbed(ResidualNetwork(5, (8, 8), 4, gives_log_stds=True), inputs)
    network.project()
    folded = NumpyResidualNetwork()
    folded.load({key: x.numpy() for key, x in network.state_dict().items()})
    np.testing.assert_allclose(folded(inputs.numpy()), network(inputs).detach(), atol=1e-4)
    assert [tuple(x.shape) for x in network.weights][:3] == [(8, 5), (32, 8), (8, 32)]
    assert all(torch.allclose(x.norm(dim=1), torch.ones(len(x))) for x in network.weights)
    norm = network.norms[1]
    assert (norm.weight.square() + norm.bias.square()).mean().item() == pytest.approx(1)


def test_a_renormalized_mlp_folds_into_a_plain_one():
    plain, inputs = MLP([5, 8, 8, 4], "relu", 1.0), 3 * torch.randn(32, 5) + 1
    body = disturbed(RenormMLP(plain), inputs)
    body.fold_into(plain)
    torch.testing.assert_close(plain(inputs), body(inputs, use_batch=False), atol=1e-4, rtol=1e-4)


def test_a_distribution_is_projected_onto_the_support():
    probs, atoms = torch.tensor([[0.5, 0.25, 0.25]]), torch.tensor([[-0.25, 1.0, 9.0]])
    projected = losses.categorical_projection(probs, atoms, torch.tensor([-1.0, 0, 1]))
    assert projected.tolist() == [[0.125, 0.375, 0.5]]


def test_rewards_are_scaled_by_the_returns_spread_or_to_fit_the_support():
    scale = ReturnScale()
    scale.update(torch.tensor([-4.0, 4.0]))
    assert scale(torch.tensor([2.0])).tolist() == [0.5]
    scale.update(torch.cat([torch.zeros(1000), torch.tensor([100.0])]))
    assert scale(torch.tensor([2.0])).item() == pytest.approx(2 / 20)
    assert scale(torch.tensor([1000.0])).item() == pytest.approx(5)


@pytest.mark.parametrize("engine", ["auto", "device"])
def test_exploration_repeats_its_noise_and_a_stored_policy_does_not(engine):
    class Still(Chase):
        def observe(self):
            return self.zeros(2)

    pieces, how = [], {"warm_up": 0, "intensity": 1e-6, "iterations": 30, "device": "cpu"}
    callbacks = [lambda run, metrics, episodes: pieces.extend(episodes)]
    run = flame_rl.train("flashsac", Still, engine=engine, callbacks=callbacks, **SMALL, **how)
    repeats = np.concatenate([(np.diff(x.actions, axis=0) == 0).all(axis=1) for x in pieces])
    assert 0.35 < repeats.mean() < 0.65  # A draw lasts 2.1 steps on average.
    assert len({run.policy.act(np.zeros(2)).tobytes() for _ in range(20)}) == 20


@pytest.mark.slow
def test_it_learns():
    how = {"steps": 2500, "warm_up": 500, "intensity": 48, "lr": 3e-3, "gamma": 0.9}
    policy = flame_rl.train("flashsac", Chase, **SMALL, **how).policy
    assert flame_rl.evaluate(policy, Chase, 20, workers=0).mean > -12


@pytest.mark.parametrize(
    ("env", "changes", "words"),
    [
        (ImageCue, {}, "takes Boxes"),
        (Chase, {"hidden": (16, 8)}, "must be equal"),
        (Chase, {"network": lambda seen, out: torch.nn.Linear(2, out.shape[0])}, "no network="),
    ],
)
def test_what_it_cannot_take_is_refused(env, changes, words):
    with pytest.raises(InputError, match=words):
        flame_rl.train("flashsac", env, **SMALL | changes)


def test_after_init_the_rewards_are_scaled_by_the_new_runs_returns():
    how = SMALL | {"iterations": 2, "warm_up": 0, "intensity": 2}
    largest = []

    class Watched(FlashSAC):
        def update(self, experience, progress):
            metrics = super().update(experience, progress)
            largest.append(self.scale.largest.item())
            return metrics

    run = flame_rl.train(Watched, "Pendulum-v1", **how)
    tiny = functools.partial(TransformReward, func=lambda reward: reward * 1e-3)
    flame_rl.train(Watched, "Pendulum-v1", init=run.folder, wrappers=[tiny], **how)
    assert largest[-1] < 0.01 * largest[1]


def test_crossq_keeps_a_policy_that_comes_without_its_actors_statistics():
    how = SMALL | {"iterations": 3, "warm_up": 0, "intensity": 8}
    source = flame_rl.train("crossq", "Pendulum-v1", lr=0.01, **how)
    whole = flame_rl.train("crossq", "Pendulum-v1", init=source.folder, **how)
    assert whole.settings.renormalize_actor
    shutil.rmtree(source.folder / "checkpoints")
    run = flame_rl.train("crossq", "Pendulum-v1", init=source.folder, lr=1e-9, **how)
    actions = [x.policy.act([0.6, 0.8, 1.0], deterministic=True) for x in (source, run)]
    assert not run.settings.renormalize_actor
    assert actions[1] == pytest.approx(actions[0], abs=0.05)
    with pytest.raises(InputError, match="Set renormalize_actor=false"):
        flame_rl.train("crossq", "Pendulum-v1", init=source.folder, renormalize_actor=True, **how)
