"""The one rule for a user's network, held against a plain torch loop."""

import random
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import flame_rl
from flame_rl import ContractError
from flame_rl.algorithms.api import polyak_update
from flame_rl.export.graph import export
from odd_networks import PARTS, InDtype, family, odd
from plain_loops import DQN, POINTS, assert_learns_as_plain_dqn, outputs
from recording import record, train
from small_runs import after, outcome
from toy_envs import Noise

each_of_the_family = pytest.mark.parametrize("names", family(0) + family(1), ids="+".join)


@each_of_the_family
def test_it_learns_as_in_a_plain_torch_loop(names, monkeypatch):
    assert_learns_as_plain_dqn(odd(*names), "batch_norm" in names, monkeypatch)


@each_of_the_family
def test_an_actor_learns_with_the_log_probs_that_it_acted_by(names):
    for got in record(Noise, network=odd(*names), iterations=3)[1][1:]:
        torch.testing.assert_close(got.log_probs_again, got.log_probs)


@pytest.mark.parametrize("names", family(2), ids="+".join)
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_it_resumes_exactly(algorithm, names):
    how = {"network": odd(*names), "iterations": 3, "envs": 2, "horizon": 16, "minibatch": 16}
    how |= {"epochs": 1} if algorithm == "ppo" else {"warm_up": 8, "intensity": 2}
    with pytest.raises(ZeroDivisionError):
        train(
            algorithm,
            Noise,
            **how,
            out="a",
            checkpoint_every=1,
            callbacks=[after(3, lambda: 1 / 0)],
        )
    train(algorithm, Noise, **how, out="a", resume=True, callbacks=[])
    assert outcome("a") == outcome(train(algorithm, Noise, **how).folder)


@pytest.mark.slow
def test_executors_and_the_export_have_the_same_network():
    network = odd(*sorted(PARTS.keys() - {"rebound", "attention", "weight_norm", "pruned"}))
    how = {"network": network, "iterations": 2, "horizon": 16, "envs": 2, "epochs": 1}
    env = lambda: Noise(action_space=spaces.Box(-9, 9, (2,)))  # noqa: E731
    run = train("ppo", env, **how)
    assert outcome(run.folder) == outcome(train("ppo", env, **how, workers=1).folder)
    export(run.policy, Path("a.onnx"))
    (actions,) = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": POINTS})
    np.testing.assert_allclose(actions, [run.policy.act(x, True) for x in POINTS], atol=1e-4)


def test_an_actors_statistics_follow_the_data_and_its_dropout_is_said_to_be_off(capsys):
    run = train("ppo", Noise, network=odd("batch_norm", "pretrained"), iterations=2, quiet=False)
    weights = run.policy._weights
    assert weights["actor.body.layers.1.num_batches_tracked"] > 0
    assert weights["actor.body.layers.3.1.num_batches_tracked"] == 0
    assert "dropout is off" in capsys.readouterr().out


def test_a_target_takes_its_sources_buffers():
    source, target = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    source(torch.tensor([[1.0], [3.0]]))
    polyak_update(target, source, 0.01)
    assert target.running_mean.item() == pytest.approx(0.2)


def head(seen, out):
    return nn.Linear(3, out.shape[0])


def test_a_compiled_network_is_stored_as_the_plain_one():
    run = train("ppo", Noise, network=lambda *both: torch.compile(head(*both), backend="eager"))
    assert outcome(run.folder) == outcome(train("ppo", Noise, network=head).folder)


def test_bfloat16_weights_learn_and_load():
    def network(seen, out):
        return InDtype(3, out.shape[0]).bfloat16()

    first, later = (train("ppo", Noise, network=network, iterations=n, lr=0.1) for n in (1, 2))
    loaded = flame_rl.load_policy(later.folder, network=network)
    assert (outputs(loaded) == outputs(later.policy)).all()
    assert (outputs(loaded) != outputs(first.policy)).any()


def test_a_part_made_beforehand_is_neither_changed_nor_shared_between_policies():
    encoder = nn.Linear(3, 3)
    before = encoder.weight.clone()

    def network(*both):
        return nn.Sequential(encoder, head(*both))

    runs = [train("ppo", Noise, network=network, seed=seed) for seed in (0, 1, 0)]
    first = flame_rl.load_policy(runs[0].folder, network=network)
    flame_rl.load_policy(runs[1].folder, network=network)
    assert torch.equal(encoder.weight, before)
    assert (outputs(first) == outputs(runs[2].policy)).all()


class Faulty(nn.Module):
    def __init__(self, seen, out):
        super().__init__()
        self.last, self.unregistered = nn.Linear(3, out.shape[0]), [nn.Linear(3, 3)]
        self.order, self.calls = random.sample(range(3), 3) + random.sample(range(3), 3), 0
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def count(self, when):
        self.calls += when
        return self.calls


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda self, x: self.unregistered[0](x), "Keep layers in an nn.ModuleList"),
        (lambda self, x: x[:, self.order[:3]] + 2 * x[:, self.order[3:]], "in a buffer"),
        (lambda self, x: x + self.count(True), "must keep nothing from one call"),
        (lambda self, x: x.softmax(dim=0), "depends on the others in its batch"),
    ],
)
def test_what_executors_could_not_reproduce_is_refused_at_the_start(features, message):
    network = type("Net", (Faulty,), {"forward": lambda self, x: self.last(features(self, x))})
    with pytest.raises(ContractError, match=message):
        train("ppo", Noise, network=network, out="run")
    assert not Path("run").exists()


def test_state_that_drifts_in_training_stops_the_run():
    class Annealed(Faulty):
        def forward(self, x):
            return self.last(x) / (1 + self.count(self.training))

    with pytest.raises(ContractError, match="executors would act with another network"):
        train("dqn", Noise, network=Annealed, **DQN)


def test_an_actor_that_draws_in_eval_mode_is_refused():
    class Noisy(Faulty):
        def forward(self, x):
            return self.last(nn.functional.dropout(x, 0.5))

    with pytest.raises(ContractError, match="draws random numbers in eval mode"):
        train("ppo", Noise, network=Noisy)


def test_a_parameter_that_is_replaced_is_named():
    class Replacing(nn.Linear):
        def forward(self, x):
            self.weight = nn.Parameter(self.weight.detach())
            return super().forward(x)

    with pytest.raises(ContractError, match="made a new Parameter"):
        train("ppo", Noise, network=lambda seen, out: Replacing(3, out.shape[0]))


class Cached(nn.Linear):
    def __init__(self, seen, out):
        super().__init__(3, out.shape[0])
        self.ones, self.wide = torch.ones(4, 1), torch.randn(1, 3).expand(2, 3)
        self.frozen = torch.jit.freeze(torch.jit.script(nn.Tanh().eval()))

    def forward(self, x):
        if len(x) > len(self.ones):
            self.ones = torch.ones(len(x), 1)
        return super().forward(self.frozen(x) * self.ones[: len(x)] + self.wide[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_caches_views_and_torchscript_are_let_be(algorithm):
    run = train(algorithm, Noise, network=Cached, warm_up=0, iterations=2, intensity=4)
    assert (outputs(flame_rl.load_policy(run.folder, network=Cached)) == outputs(run.policy)).all()
