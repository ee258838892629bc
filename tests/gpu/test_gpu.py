"""Learning on CUDA: `scripts/dev pytest tests/gpu`. Without a GPU, all of these are skipped."""

import functools

import numpy as np
import pytest
import torch

import flame_rl
from flame_rl.nn import cuda_graphs
from flame_rl.nn.guards import NotStatic
from odd_networks import odd
from small_runs import after, collect_episode, outcome, resume
from toy_envs import ImageCue

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU."),
    pytest.mark.timeout(900),
]
REPLAY = {"warm_up": 0, "minibatch": 32, "intensity": 4, "capacity": 999}
CASES = {
    "ppo": {"algorithm": "ppo"},
    "ppo, in every mode": {
        "algorithm": "ppo",
        "overlap": True,
        "compile": True,
        "precision": "bf16",
    },
    "ppo, own loop": {"algorithm": "ppo", "collect": collect_episode, "episodes_per_iteration": 4},
    "reinforce": {"algorithm": "reinforce"},
    "images": {"algorithm": "ppo", "env": ImageCue},
    "acting there": {"algorithm": "ppo", "env": ImageCue, "act_device": "cuda"},
    "sac": {"algorithm": "sac", **REPLAY},
    "crossq": {"algorithm": "crossq", **REPLAY},
    "dqn": {"algorithm": "dqn", "env": "CartPole-v1", "prioritized": True, **REPLAY},
    "own network": {"algorithm": "sac", "network": odd("dropout", "batch_norm"), **REPLAY},
}


@pytest.fixture(params=CASES)
def train(request):
    usual = {"env": "Pendulum-v1", "iterations": 4, "device": "cuda", "workers": 0, "quiet": True}
    return functools.partial(flame_rl.train, **usual | CASES[request.param])


def test_it_runs_as_a_cuda_graph_and_resumes_exactly(train, caplog):
    train(out="alone")
    with pytest.raises(ZeroDivisionError):
        train(out="run", checkpoint_every=1, callbacks=[after(3, lambda: 1 / 0)])
    train(out="run", resume=True, callbacks=[], workers=2)
    assert outcome("run") == outcome("alone")
    assert "The gradient step is not" not in caplog.text


def test_the_graph_changes_no_bit(train, monkeypatch):
    def refuse(*_):
        raise NotStatic("this test says so")

    train(out="graph")
    monkeypatch.setattr(cuda_graphs, "capture", refuse)
    train(out="no graph")
    assert outcome("graph") == outcome("no graph")


class WithHostNoise(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + self.training * torch.randn(x.shape).to(x.device))


def test_a_step_that_cannot_be_captured_is_said_and_trains(caplog):
    def network(seen, out):
        return WithHostNoise(seen.shape[0], out.shape[0])

    how = {"iterations": 2, "device": "cuda", "workers": 0, **REPLAY}
    assert flame_rl.train("sac", "Pendulum-v1", network=network, **how).metrics[-1]["value_loss"]
    assert "not run as a CUDA graph" in caplog.text


def test_a_run_continues_on_the_cpu():
    how = {"iterations": 1, "device": "cuda", "workers": 0, "out": "run"}
    flame_rl.train("ppo", "CartPole-v1", **how, memory="lstm")
    assert np.isfinite(resume(device="cpu", iterations=2).metrics[-1]["value_loss"])
