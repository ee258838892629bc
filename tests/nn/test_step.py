"""A traced step does what the eager one does, and what cannot be traced is said to run eagerly.

Inductor takes long, so here the traced graph is only interpreted. tests/compiled compiles it.
"""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import flame_rl
from flame_rl import ContractError, InputError
from flame_rl.algorithms.api import FlatAdam, Step
from flame_rl.nn import cuda_graphs, step
from odd_networks import PARTS, odd
from recording import train
from small_runs import collect_episode, outcome
from toy_envs import FewLegal, ImageCue, NestedCue, Noise
from toy_games import Nim

CPU = torch.device("cpu")
REPLAY = {"warm_up": 0, "minibatch": 16, "intensity": 1, "envs": 2, "capacity": 99}
PPO = {"envs": 2, "horizon": 16, "minibatch": 16, "epochs": 2}
OFFLINE = {"steps_per_iteration": 4, "minibatch": 8, "hidden": (8,), "eval_every": 0}
BUILT_IN = {
    "ppo": ("ppo", NestedCue, PPO | {"critic_keys": ["noise"]}),
    "ppo with masks": ("ppo", FewLegal, PPO | {"precision": "bf16"}),
    "reinforce": ("reinforce", NestedCue, {"episodes_per_iteration": 8}),
    "dqn": ("dqn", ImageCue, REPLAY | {"prioritized": True}),
    "sac": ("sac", "Pendulum-v1", REPLAY),
    "crossq": ("crossq", "Pendulum-v1", REPLAY | {"critic_hidden": (8,), "n_step": 2}),
    "bc": ("bc", NestedCue, OFFLINE),
    "iql": ("iql", "Pendulum-v1", OFFLINE | {"actor": "sac"}),
    "sac with choices": ("sac", FewLegal, REPLAY),
}


@pytest.fixture
def traces(monkeypatch):
    """Of every step that is "compiled", with its inputs."""
    seen = []

    def interpret(trace, tensors):
        seen.append((trace, tensors))
        return step._interpreted(trace)

    monkeypatch.setattr(step, "_compiled", interpret)
    return seen


def assert_close(run, other, **tolerance):
    for name, ours in run.policy._weights.items():
        np.testing.assert_allclose(ours, other.policy._weights[name], **tolerance)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_no_built_in_step_reads_a_value_or_has_a_shape_that_depends_on_one(name, traces, caplog):
    algorithm, env, settings = BUILT_IN[name]
    if "steps_per_iteration" in settings:
        settings = settings | {"data": flame_rl.collect(env, None, 10, workers=0)}
    traced = train(algorithm, env, **settings, compile=True, iterations=2)
    assert traces
    assert "eagerly" not in caplog.text
    for trace, tensors in traces:
        real = [tensor.detach() for tensor in (*trace.state, *tensors)]
        with FakeTensorMode() as fake, torch.no_grad():
            trace.graph(*map(fake.from_tensor, real))
    assert_close(traced, train(algorithm, env, **settings, iterations=2), atol=1e-4)


@pytest.mark.parametrize("how", [{"env": "CartPole-v1", "collect": collect_episode}, {"env": Nim}])
def test_minibatches_that_vary_are_padded_to_one_shape_and_the_padding_counts_for_nothing(
    how, traces
):
    how = how | {"episodes_per_iteration": 12, "epochs": 2, "minibatch": 400, "iterations": 3}
    assert_close(train("ppo", **how, compile=True), train("ppo", **how), atol=1e-5)
    assert len(traces) <= 2


def test_a_memory_is_said_to_run_eagerly(traces, caplog):
    runs = [train("ppo", Noise, **PPO, memory="gru", compile=x) for x in (True, False)]
    assert caplog.text.count("runs eagerly: the sequences of a memory vary") == 1
    assert (outcome(runs[0].folder), traces) == (outcome(runs[1].folder), [])


@pytest.mark.slow
def test_odd_networks_learn_the_same_when_traced(traces, caplog):
    """Batch normalization is left out, as Adam magnifies rounding in the bias that it cancels."""
    network = odd(*sorted(PARTS.keys() - {"rebound", "sparse", "batch_norm"}))
    runs = [train("dqn", Noise, **REPLAY, network=network, compile=x) for x in (True, False)]
    assert traces, caplog.text
    assert_close(*runs, atol=1e-4)


class Fitting:
    """Fits a line, with `extra` done to its loss."""

    def __init__(self, extra=lambda self, loss: loss, compiles=True):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
        self.optimizer, self.extra = FlatAdam(self.net.parameters()), extra
        self.count, self.factor, self.total = 0, 1.0, torch.zeros(())
        self.step = Step(self.fit, CPU, compiles)

    def fit(self, x, lr):
        loss = self.extra(self, (self.net(x) - x).square().mean() * self.factor)
        self.optimizer.minimize(loss, lr)
        return {"loss": loss.detach()}

    def losses(self, count=3):
        np.random.seed(0)
        return [self.step(torch.randn(4, 1), 0.1 / (1 + n))["loss"].item() for n in range(count)]


def count_up(self, loss):
    self.count += 1
    return loss * self.count


def sum_up(self, loss):
    self.total = self.total + loss.detach()
    return loss * self.total


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda self, loss: loss, None),
        (lambda self, loss: loss * 2 if loss > 1 else loss, "reads a tensor's value"),
        (lambda self, loss: loss * loss.detach().numpy().item(), "reads a tensor's value"),
        (lambda self, loss: loss[None][loss[None] > 0].sum(), "depends on values"),
        (lambda self, loss: loss * np.random.random(), "something else at each call"),
        (lambda self, loss: [loss.backward(retain_graph=True), loss][1], "calls backward"),
        (count_up, "changes the Python number count"),
        (sum_up, "assigns to total"),
    ],
)
def test_tracing_leaves_no_mark_and_what_it_cannot_repeat_is_said(extra, reason, traces, caplog):
    ours = Fitting(extra).losses()
    assert ours == pytest.approx(Fitting(extra, compiles=False).losses(), rel=1e-4)
    assert (bool(traces), caplog.text.count("runs eagerly")) == (not reason, bool(reason))
    assert not reason or reason in caplog.text


def test_a_tensor_that_is_rebound_between_steps_is_followed(traces):
    def losses(compiles):
        fitting = Fitting(lambda self, loss: loss + self.total, compiles)
        fitting.losses(1)
        fitting.total = torch.tensor(5.0)
        return fitting.losses(1)

    assert losses(True) == pytest.approx(losses(False), rel=1e-4)


def test_a_network_that_is_replaced_between_steps_is_an_error(traces):
    (fitting := Fitting()).losses(1)
    fitting.net = nn.Identity()
    with pytest.raises(ContractError, match="net has been replaced"):
        fitting.losses(1)


def test_a_python_value_that_changes_between_steps_is_an_error(traces, monkeypatch):
    monkeypatch.setattr(step, "_TRACED_AGAIN_AT", (2, 4))
    (fitting := Fitting()).losses()
    fitting.factor = 2.0
    with pytest.raises(ContractError, match="Pass that value to the step as an argument"):
        fitting.losses()


def test_ever_new_shapes_are_refused(traces, monkeypatch):
    monkeypatch.setattr(step, "_MOST_SHAPES", 1)
    (fitting := Fitting()).losses(1)
    with pytest.raises(InputError, match=r"Use step\.padded"):
        fitting.step(torch.randn(5, 1), 0.1)


@pytest.mark.parametrize("is_faithful", [True, False])
def test_capturing_undoes_its_warm_up_and_checks_a_replay(is_faithful, monkeypatch, caplog):
    """With a stand-in for CUDA's recording, which like it always writes to the same tensors."""

    def record(run):
        outputs = [run() for _ in range(3)][-1]
        return lambda: [
            old.copy_(new + (not is_faithful)) for old, new in zip(outputs, run(), strict=True)
        ], outputs

    monkeypatch.setattr(cuda_graphs, "_record", record)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    fitting = Fitting(compiles=False)
    fitting.step._captures = fitting.step.is_static = True
    assert fitting.losses() == pytest.approx(Fitting(compiles=False).losses(), rel=1e-4)
    assert ("a replay gave other numbers" in caplog.text) != is_faithful


def test_without_a_compiler_it_says_so_and_trains_nothing(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"no-such-compiler was not found.*compile=false"):
        train("ppo", Noise, compile=True)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac", "rnnsac"])
def test_bf16_changes_the_passes_and_keeps_float32_weights(algorithm):
    how = PPO if algorithm == "ppo" else REPLAY
    runs = [train(algorithm, Noise, **how, precision=x) for x in ("bf16", "float32")]
    assert outcome(runs[0].folder)[0] != outcome(runs[1].folder)[0]
    assert_close(*runs, atol=0.01)
    weights = flame_rl.load_policy(runs[0].folder)._weights
    assert weights["actor.body.layers.0.weight"].dtype == np.float32


@pytest.mark.parametrize("way", ["step", "_step_in_tensors"])
def test_the_moments_of_an_idle_unit_never_become_subnormal(way):
    optimizer = FlatAdam([torch.zeros(2, requires_grad=True)])
    for gradient in [[1.0, 1.0]] + [[1.0, 0.0]] * 900:
        with torch.no_grad():
            getattr(optimizer, way)(torch.tensor(gradient), 0.1)
        busy, idle = optimizer.state_dict()["mean"]
        assert idle == 0 or idle >= torch.finfo(idle.dtype).tiny
    assert busy == pytest.approx(1)
