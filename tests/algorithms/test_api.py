"""The public algorithm API: the built-in algorithms keep to it, and examples/td3 lives on it."""

import ast
import importlib
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import flame_rl
from flame_rl import algorithms
from flame_rl.algorithms import api, losses
from flame_rl.export.graph import export
from recording import train
from small_runs import after, outcome

TD3 = Path(__file__).parents[2] / "examples/td3/td3.py"
NAMES = {path.partition(":")[0] for path in algorithms.ALGORITHMS.values()}
FILES = [TD3, *sorted(Path(importlib.import_module(name).__file__) for name in NAMES)]
PUBLIC = {
    "flame_rl.algorithms.api": api.__all__,
    "flame_rl.algorithms.losses": losses.__all__,
    "flame_rl.algorithms": ["api", "losses"],
}
TINY = {"hidden": (8,), "warm_up": 50, "intensity": 4, "minibatch": 16, "iterations": 4}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_an_algorithm_uses_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(name.name.startswith("flame") for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("flame"):
            assert {name.name for name in node.names} <= set(PUBLIC.get(node.module, ()))
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            assert ast.unparse(node.value) in ("self", "super()"), ast.unparse(node)


@pytest.fixture
def td3(monkeypatch):
    monkeypatch.syspath_prepend(TD3.parent)
    yield "td3:TD3"
    sys.modules.pop("td3", None)


@pytest.mark.parametrize("settings", [{}, {"prioritized": True, "n_step": 3}])
def test_td3_resumes_exactly(td3, settings):
    how = TINY | settings | {"checkpoint_every": 1}
    with pytest.raises(ZeroDivisionError):
        train(td3, "Pendulum-v1", **how, out="run", callbacks=[after(3, lambda: 1 / 0)])
    flame_rl.resume("run", callbacks=[], workers=0)
    assert outcome("run") == outcome(train(td3, "Pendulum-v1", **how).folder)


@pytest.mark.slow
def test_td3_explores_with_its_noise_and_exports(td3):
    run = train(td3, "Pendulum-v1", **TINY, lr=0.02, exploration_noise=0.05)
    obs = gymnasium.make("Pendulum-v1").reset(seed=0)[0]
    action = run.policy.act(obs, deterministic=True)
    run.policy.reset(seed=0)
    assert np.std([run.policy.act(obs) for _ in range(500)]) == pytest.approx(2 * 0.05, rel=0.15)
    export(run.policy, Path("td3.onnx"))
    (exported,) = onnxruntime.InferenceSession("td3.onnx").run(None, {"observation": obs[None]})
    assert abs(action[0]) > 0.05
    np.testing.assert_allclose(exported[0], action, atol=1e-5)


def test_a_policy_that_does_not_suit_the_actions_is_refused(td3):
    with pytest.raises(flame_rl.InputError, match="takes Boxes as actions, not Discrete"):
        train(td3, "CartPole-v1")


def test_replay_needs_its_settings():
    class Forgetful:
        Settings = flame_rl.Settings

        def __init__(self, settings, task):
            task.make_actor()
            task.make_replay()

        update = None

    with pytest.raises(flame_rl.ContractError, match="extend ReplaySettings"):
        train(Forgetful, "CartPole-v1")


def test_evaluating_neither_reads_nor_copies_the_replay_buffer(monkeypatch):
    reads, real = [], api.ReplayBuffer.state_dict
    monkeypatch.setattr(api.ReplayBuffer, "state_dict", lambda x: reads.append(1) or real(x))
    run = train("dqn", "CartPole-v1", **TINY, eval_every=1, eval_episodes=1)
    assert all("eval_return_mean" in row for row in run.metrics)
    assert len(reads) == 2  # For the first checkpoint and the last.


def test_two_optimizers_may_share_a_parameter():
    weight = torch.nn.Parameter(torch.zeros(1))
    for optimizer in [api.FlatAdam([weight]), api.FlatAdam([weight])]:
        optimizer.minimize(weight.sum(), lr=0.5)
    assert weight.item() == pytest.approx(-1)


def test_a_memory_that_the_algorithm_passes_over_is_named():
    class Forgetful:
        Settings = api.ReplaySettings

        def __init__(self, settings, task):
            self.q, self.replay = task.make_q_network(), task.make_replay()

        def update(self, experience, progress):
            next(self.replay.minibatches(experience, progress)).inputs()

    with pytest.raises(flame_rl.ContractError, match=r"steps.inputs\(network.memory\)"):
        train(Forgetful, "CartPole-v1", memory="gru", warm_up=0)
