"""A traced step does what the eager one does, and what cannot be traced is said to run eagerly.

Inductor takes long, so here the traced graph is only interpreted. tests/compiled compiles it.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import flame_rl
import small_runs
from compiled.annealed import Annealed
from flame_rl import ContractError, InputError
from flame_rl.algorithms.api import FlatAdam, Step
from flame_rl.nn import cuda_graphs, step
from odd_networks import PARTS, odd
from recording import train
from small_runs import after, collect_episode, outcome
from toy_envs import FewLegal, ImageCue, NestedCue, Noise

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


@pytest.fixture
def traced_layouts(monkeypatch):
    """The step and the layout of each time that one is traced, also if no compiling follows."""
    seen, new_version = [], Step._new_version

    def noted(self, layout, tensors):
        seen.append((self, layout))
        return new_version(self, layout, tensors)

    monkeypatch.setattr(Step, "_new_version", noted)
    return seen


def assert_close(run, other, **tolerance):
    for name, ours in run.policy._weights.items():
        np.testing.assert_allclose(ours, other.policy._weights[name], **tolerance)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_no_built_in_step_reads_a_value_or_has_a_shape_that_depends_on_one(
    name, traces, traced_layouts, caplog
):
    algorithm, env, settings = BUILT_IN[name]
    if "steps_per_iteration" in settings:
        settings = settings | {"data": flame_rl.collect(env, None, 10, workers=0)}
    traced = train(algorithm, env, **settings, compile=True, iterations=2)
    assert traces
    assert len(traced_layouts) == len(set(traced_layouts))
    assert "eagerly" not in caplog.text
    for trace, tensors in traces:
        real = [tensor.detach() for tensor in (*trace.state, *tensors)]
        with FakeTensorMode() as fake, torch.no_grad():
            trace.graph(*map(fake.from_tensor, real))
    assert_close(traced, train(algorithm, env, **settings, iterations=2), atol=1e-4)


@pytest.mark.parametrize(
    "how", [{"env": "CartPole-v1", "collect": collect_episode}, {"env": "toy_games:Nim"}]
)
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
def test_odd_networks_learn_the_same_when_traced(traces, traced_layouts, caplog):
    """Batch normalization is left out, as Adam magnifies rounding in the bias that it cancels."""
    network = odd(*sorted(PARTS.keys() - {"rebound", "sparse", "batch_norm"}))
    runs = [train("dqn", Noise, **REPLAY, network=network, compile=x) for x in (True, False)]
    assert len(traces) == len(traced_layouts) == 1, caplog.text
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
        (lambda self, loss: loss * np.random.random(), "NumPy's random numbers"),
        (lambda self, loss: [loss.backward(retain_graph=True), loss][1], "calls backward"),
        (count_up, "changes the Python number Fitting.count"),
        (sum_up, "assigns to Fitting.total"),
    ],
)
def test_tracing_leaves_no_mark_and_what_it_cannot_repeat_is_said(extra, reason, traces, caplog):
    ours = Fitting(extra).losses()
    assert ours == pytest.approx(Fitting(extra, compiles=False).losses(), rel=1e-4)
    assert (bool(traces), caplog.text.count("runs eagerly")) == (not reason, bool(reason))
    assert not reason or reason in caplog.text


X = torch.arange(1.0, 9.0)
FACTOR = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0


class Holder:
    """Has a value in each kind of place that a step may read."""

    shared = 1.0

    def __init__(self):
        self.number, self.flag, self.text, self.unread = 1, False, "relu", 0
        self.table, self.items = {"inner": {"factor": 1.0}}, [1.0]
        self.space, self.slotted = types.SimpleNamespace(factor=1.0), Slotted()
        self.scalar, self.array = np.float32(1), np.ones(8, np.float32)
        self.tensor, self.other = torch.ones(8), torch.full((8,), 3.0)
        self.net = nn.Sequential(nn.Dropout(0.5))
        self.rng, self.python_rng = np.random.default_rng(0), random.Random(0)
        self.counter, self.queue = itertools.count(), collections.deque()
        factor = 1.0

        def set_factor(value):
            nonlocal factor
            factor = value
            return value

        self.scaled, self.set_factor = lambda x: x * factor, set_factor

    @property
    def doubled(self):
        return 2 * self.number

    def __call__(self, x):
        return times_global(x)


def times_global(x):
    return x * FACTOR


def sets(path, value):
    *owners, name = path.split(".")
    return lambda self: setattr(functools.reduce(getattr, owners, self), name, value)


def set_global(self):
    globals()["FACTOR"] += 1


def swap(self):
    self.tensor, self.other = self.other, self.tensor


def plays(read, change, compiles, calls=3):
    """What a step gives, with a change after each call."""
    globals()["FACTOR"] = Holder.shared = 1.0
    holder, results = Holder(), []
    function = Step(functools.partial(read, holder), CPU, compiles)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    for _ in range(calls):
        results.append(function(X).tolist())
        change(holder)
    return results


CHANGES = {
    "number": (lambda self, x: x * self.number, sets("number", 2)),
    "bool": (lambda self, x: -x if self.flag else +x, sets("flag", True)),
    "text": (lambda self, x: getattr(torch, self.text)(x), sets("text", "neg")),
    "made-up name": (lambda self, x: x * getattr(self, "NUMBER".lower()), sets("number", 2)),
    "new attribute": (lambda self, x: x * getattr(self, "late", 1), sets("late", 2)),
    "vars": (lambda self, x: x * vars(self.space)["factor"], sets("space.factor", 2.0)),
    "property": (lambda self, x: x * self.doubled, sets("number", 2)),
    "slot": (lambda self, x: x * self.slotted.factor, sets("slotted.factor", 2.0)),
    "object": (lambda self, x: x * self.slotted.factor, sets("slotted", Slotted(2.0))),
    "class": (lambda self, x: x * Holder.shared, sets("__class__.shared", 2.0)),
    "class by self": (lambda self, x: x * self.shared, sets("__class__.shared", 2.0)),
    "dropout": (lambda self, x: self.net(x), lambda self: setattr(self.net[0], "p", 0.0)),
    "mode": (lambda self, x: self.net(x) + 1, lambda self: self.net.eval()),
    "network": (lambda self, x: self.net(x), sets("net", nn.Tanh())),
    "layer": (lambda self, x: self.net(x), lambda self: self.net.append(nn.Tanh())),
    "dict": (
        lambda self, x: x * self.table["inner"]["factor"],
        lambda self: self.table["inner"].update(factor=2.0),
    ),
    "list": (lambda self, x: x * sum(self.items), lambda self: self.items.append(1.0)),
    "closure": (lambda self, x: self.scaled(x), lambda self: self.set_factor(2.0)),
    "global": (lambda self, x: self(x), set_global),
    "numpy scalar": (lambda self, x: x * float(self.scalar), sets("scalar", np.float32(2))),
    "numpy array": (lambda self, x: x * torch.tensor(self.array), lambda self: self.array.fill(2)),
    "tensor's shape": (lambda self, x: x * len(self.tensor), sets("tensor", torch.ones(2))),
    "tensors made one": (
        lambda self, x: self.tensor.add_(x) * self.other,
        lambda self: setattr(self, "other", self.tensor),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_python_value_that_changes_between_calls_is_followed(name, traces, caplog):
    plain = plays(*CHANGES[name], compiles=False)
    assert plays(*CHANGES[name], compiles=True) == plain
    assert "eagerly" not in caplog.text
    assert plain != plays(CHANGES[name][0], lambda self: None, compiles=False)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda self, x: x * self.number, lambda self: setattr(self, "unread", self.unread + 1)),
        (lambda self, x: x * self.items[0], lambda self: setattr(self, "items", [float("1")])),
        (lambda self, x: self.tensor.add_(x) - self.other, swap),
    ],
    ids=["an unread counter", "an equal list", "rebound tensors"],
)
def test_what_leaves_the_graph_as_it_is_takes_no_new_trace(read, change, traces, traced_layouts):
    assert plays(read, change, compiles=True) == plays(read, change, compiles=False)
    assert len(traces) == len(traced_layouts) == 1


def test_a_value_that_comes_back_finds_its_graph(traces, traced_layouts):
    how = CHANGES["bool"][0], lambda self: setattr(self, "flag", not self.flag)
    assert plays(*how, compiles=True, calls=9) == plays(*how, compiles=False, calls=9)
    assert len(traces) == len(traced_layouts) == 2


def test_a_value_that_keeps_changing_is_named_and_the_step_runs_eagerly(traces, caplog):
    how = CHANGES["global"]
    assert plays(*how, compiles=True, calls=7) == plays(*how, compiles=False, calls=7)
    assert len(traces) == 4
    assert caplog.text.count("runs eagerly: it reads FACTOR, which has had over 4 values") == 1


def count_in_class(self, x):
    Holder.shared += 1
    return x * Holder.shared


def count_in_global(self, x):
    global FACTOR
    FACTOR += 1
    return x * FACTOR


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (count_in_class, "changes the Python number Holder.shared"),
        (count_in_global, "changes the Python number FACTOR"),
        (lambda self, x: x * self.set_factor(self.scaled(2)), "changes the Python number factor"),
        (lambda self, x: x * len(self.queue.append(0) or self.queue), "value Holder.queue"),
        (lambda self, x: x * np.add(self.array, 1, out=self.array).item(0), "value Holder.array"),
        (lambda self, x: x * next(self.counter), "Python iterator"),
        (lambda self, x: x * (random.random() < 0.5), "random numbers"),
        (lambda self, x: x * (np.random.random() < 0.7), "random numbers"),
        (lambda self, x: x * (self.rng.random() < 0.1), "random numbers"),
        (lambda self, x: x * (self.python_rng.random() < 0.5), "random numbers"),
    ],
)
def test_a_step_that_changes_python_state_runs_eagerly(read, reason, traces, caplog):
    how = read, lambda self: None
    assert plays(*how, compiles=True) == plays(*how, compiles=False)
    assert reason in caplog.text
    assert not traces


def test_what_a_step_assigns_is_assigned_at_every_call(traces):
    holder = Holder()

    def keep(x):
        holder.latest, holder.flag = 2 * x, True
        holder.net.eval()
        return -x

    function = Step(keep, CPU, True)
    for x in (X, X + 1):
        holder.flag = False
        holder.net.train()
        assert torch.equal(function(x), -x)
        assert torch.equal(holder.latest, 2 * x)
        assert (holder.flag, holder.net[0].training) == (True, False)
    assert len(traces) == 1
    assert not {"__getattribute__", "__setattr__"} & {*vars(Holder), *vars(nn.Dropout)}


def test_a_change_that_no_guard_sees_is_an_error_at_the_next_check(traces, monkeypatch):
    monkeypatch.setattr(step, "_TRACED_AGAIN_AT", (2,))
    monkeypatch.setattr(np, "hidden_factor", 1, raising=False)
    function = Step(lambda x: x * np.hidden_factor, CPU, True)
    function(X)
    np.hidden_factor = 2
    with pytest.raises(ContractError, match="Pass that value to the step as an argument"):
        function(X)


@pytest.mark.parametrize("stop", [1, 3])
@pytest.mark.slow
def test_a_resumed_run_turns_eager_when_an_unbroken_one_does(stop, traces, monkeypatch):
    monkeypatch.setattr(step, "_MOST_VALUES", 2)
    how = {"compile": True, "iterations": 4, "horizon": 4, "workers": 0, "checkpoint_every": 1}
    flame_rl.train(Annealed, "CartPole-v1", **how, out="alone")
    failing = [after(stop + 1, lambda: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        flame_rl.train(Annealed, "CartPole-v1", **how, out="run", callbacks=failing)
    small_runs.resume(callbacks=[])
    assert outcome("run") == outcome("alone")
    assert [row["was_traced"] for row in small_runs.rows("run")] == [1, 1, 0, 0]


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


def test_a_cuda_graph_is_not_replayed_on_tensors_that_have_been_rebound(monkeypatch):
    def record(run):
        outputs = run()
        return lambda: outputs[0].copy_(run()[0]), outputs

    monkeypatch.setattr(cuda_graphs, "_record", record)
    state = [torch.ones(8)]
    program = cuda_graphs.capture(lambda held, given: [held[0] * given[0]], state, [X])
    assert torch.equal(program(state, [X + 1])[0], X + 1)
    assert torch.equal(program([-state[0]], [X])[0], -X)


def test_an_old_torch_is_refused_and_no_recipe_compiles_on_it(monkeypatch):
    if step.torch_can_compile():  # .ci/lowest runs this on a torch that really is old.
        monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(InputError, match=r"needs torch 2\.10 .* is 2\.\d\..*compile=false"):
        train("ppo", Noise, compile=True)
    run = train("dqn", Noise, scale=2, iterations=1, workers=0, out="run")
    assert "compile = false" in (run.folder / "config.toml").read_text()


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
