"""What shards work out together is what one learner would, from all of their steps."""

import copy
import functools

import numpy as np
import pytest
import torch

import small_runs
from flame_rl import InputError
from flame_rl.algorithms import losses
from flame_rl.algorithms.api import FlatAdam, ValueNormalizer, mean_over_shards
from flame_rl.connectors import ObservationConnector
from flame_rl.errors import ContractError
from flame_rl.nn.collectives import BackwardAveraging, current_shard
from flame_rl.shards.lockstep import run_in_lockstep
from recording import train
from sharded import PolicyGradient
from toy_envs import NestedCue
from toy_games import Nim


def in_shards(function, parts):
    def call(part):
        current_shard().weight = len(part)
        return function(part)

    calls = {index: functools.partial(call, part) for index, part in enumerate(parts)}
    return run_in_lockstep(calls, len(parts), 1, lambda own: own)


def uneven_parts(rows, seed):
    rng = np.random.default_rng(seed)
    cuts = np.sort(rng.choice(np.arange(1, len(rows)), rng.integers(1, 6), replace=False))
    return [rows[a:b] for a, b in zip([0, *cuts], [*cuts, len(rows)], strict=True)]


@pytest.mark.parametrize("seed", range(5))
def test_the_summed_gradient_is_the_whole_minibatchs(seed):
    torch.manual_seed(seed)
    network = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    rows = torch.randn(40, 3)

    def flat(part):
        return mean_over_shards(FlatAdam(network.parameters()).gradient(network(part).mean()))

    def backward(part):
        replica = copy.deepcopy(network)
        BackwardAveraging(replica.parameters())
        replica(part).mean().backward()
        return torch.cat([parameter.grad.flatten() for parameter in replica.parameters()])

    for function in (flat, backward):
        first, *others = in_shards(function, uneven_parts(rows, seed))
        assert all(torch.equal(first, other) for other in others)
        torch.testing.assert_close(first, flat(rows), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_statistics_are_those_of_all_steps(seed):
    values = np.random.default_rng(seed).normal(np.linspace(0, 3, 50))
    parts = uneven_parts(values, seed)
    standardized = np.concatenate(in_shards(losses.standardize, parts))
    np.testing.assert_allclose(standardized, (values - values.mean()) / values.std())

    def figures(part):
        scale = ValueNormalizer()
        scale.update(part)
        return scale.value, losses.approximate_kl(torch.tensor(part)).item()

    expected = np.sqrt(np.mean(values**2)), np.mean(np.expm1(values) - values)
    np.testing.assert_allclose(in_shards(figures, parts), [expected] * len(parts))


class Largest(ObservationConnector):
    """It has state of its own, and no moments."""

    def setup(self, observation_space, action_space):
        self.state["largest"] = np.float32(1)
        return observation_space

    def __call__(self, steps):
        return steps.observations() / self.state["largest"]

    def update(self, steps):
        self.state["largest"] = max(self.state["largest"], 100 * abs(steps.observations()).max())


@pytest.mark.parametrize(
    "how",
    [
        {"env": "Pendulum-v1", "max_episode_steps": 7},
        {"env": "CartPole-v1", "horizon": 0, "episodes_per_iteration": 6},
        {"env": "CartPole-v1", "connectors": [Largest()]},
        {"env": NestedCue, "critic_keys": ["noise"]},
    ],
)
def test_ppo_with_one_minibatch_learns_as_with_no_shards(how):
    """Only the order of the rows differs, and so only rounding."""
    how = {"envs": 7, "groups": 3, "minibatch": 10_000, "iterations": 3} | how
    whole, sharded = (small_runs.train(**how, shards=n, out=str(n)) for n in (0, 3))
    for name, weights in whole.policy._weights.items():
        np.testing.assert_allclose(sharded.policy._weights[name], weights, rtol=1e-4, atol=2e-5)
    for ours, theirs in zip(small_runs.rows("3"), small_runs.rows("0"), strict=True):
        numbers = ({k: x for k, x in row.items() if x is not None} for row in (ours, theirs))
        assert next(numbers) == pytest.approx(next(numbers), rel=1e-3, abs=1e-5)


def test_a_torch_optimizer_learns_as_flat_adam_does():
    flat, theirs = (
        train(PolicyGradient, "CartPole-v1", shards=2, groups=2, optimizer=kind)
        for kind in ("flat", "torch")
    )
    assert flat.metrics[0]["steps"] == flat.metrics[0]["env_steps"]
    for name, weights in flat.policy._weights.items():
        np.testing.assert_allclose(
            theirs.policy._weights[name], weights, atol=1e-3
        )  # A step is 0.01.


@pytest.mark.parametrize(
    ("optimizer", "words"), [("out of step", "experience.minibatches"), ("own lr", "differ")]
)
def test_shards_that_would_drift_apart_are_stopped(optimizer, words):
    with pytest.raises(ContractError, match=words):
        train(PolicyGradient, "CartPole-v1", shards=2, groups=2, optimizer=optimizer)


@pytest.mark.parametrize(
    ("algorithm", "env", "how", "words"),
    [
        ("dqn", "CartPole-v1", {}, "scale=auto speeds it up"),
        ("es", "CartPole-v1", {}, "scale=auto spreads"),
        ("ppo", Nim, {}, "learners"),
        ("ppo", "CartPole-v1", {"overlap": True}, "not both"),
        ("ppo", "CartPole-v1", {"device": "cuda"}, "on CPUs"),
        ("ppo", "CartPole-v1", {"groups": 1}, "a group of envs for each, and there are 1"),
        ("ppo", "CartPole-v1", {"shards": 65}, "from 0 to 64"),
    ],
)
def test_what_cannot_have_shards_is_refused(algorithm, env, how, words):
    with pytest.raises(InputError, match=words):
        train(algorithm, env, **{"shards": 2, "groups": 2} | how)


def test_tensors_and_floats_are_taken_too():
    values = torch.arange(9.0)
    parts = values.split([2, 7])
    assert losses.standardize(values).std() == pytest.approx(1)
    standardized = torch.cat(in_shards(losses.standardize, parts))
    torch.testing.assert_close(standardized, (values - 4) / values.std(correction=0))
    assert in_shards(lambda part: mean_over_shards(part.mean().item()), parts) == pytest.approx(
        [4, 4]
    )


class Scattered(PolicyGradient):
    """Its parameters lie bare, in a list, and frozen at first."""

    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.bare, self.listed = torch.nn.Parameter(torch.zeros(())), [torch.nn.Linear(1, 1)]
        self.frozen = torch.nn.Linear(1, 1).requires_grad_(False)

    def update(self, experience, progress):
        biases = self.bare, self.listed[0].bias, self.frozen.bias.requires_grad_(True)
        sum(current_shard().index * bias.sum() for bias in biases).backward()
        gradients = [bias.grad.item() for bias in biases]
        return {
            "spread": max(abs(x - mean_over_shards(x)) for x in gradients),
            "bare": gradients[0],
        }


def test_backward_averages_parameters_wherever_they_lie():
    (row,) = train(Scattered, "CartPole-v1", shards=2, groups=2).metrics
    assert (row["spread"], 0 < row["bare"] < 1) == (pytest.approx(0, abs=1e-6), True)


def test_shards_with_few_sequences_take_as_many_gradient_steps():
    how = {"memory": "gru", "envs": 4, "groups": 4, "horizon": 16, "sequence": 16, "epochs": 1}
    how |= {"minibatch": 16, "target_kl": 100}
    runs = (train("ppo", "Pendulum-v1", shards=shards, **how) for shards in (0, 4))
    assert [run.metrics[0]["minibatches"] for run in runs] == [4, 4]


def test_a_shard_with_no_weight_counts_in_no_mean():
    parts = [torch.zeros(0), torch.full((2,), 5.0)]
    assert in_shards(lambda part: mean_over_shards(part.mean()).item(), parts) == [5, 5]
