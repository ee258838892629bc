"""`compile=true`, with Inductor and a real compiler. Each step takes it most of a minute."""

import functools
import signal
from pathlib import Path

import numpy as np
import pytest

import flame_rl
import small_runs
from compiled.annealed import Annealed
from drivers import drive
from faulty_envs import Tripwire, notes
from flame_rl.nn import step
from odd_networks import PARTS, odd
from plain_loops import assert_learns_as_plain_dqn
from small_runs import after, outcome, signal_after

pytestmark = pytest.mark.timeout(900)


def test_ppo_has_the_same_weights_whatever_the_executors_crashes_and_restarts(tmp_path, caplog):
    journal, armed = tmp_path / "journal", tmp_path / "armed"
    env = functools.partial(Tripwire, "CartPole-v1", "kill", journal, armed)
    how = {"envs": 6, "groups": 3, "iterations": 5, "overlap": True}
    train = functools.partial(small_runs.train, env, **how, compile=True)
    compiled = train(out="alone")
    train(out="one", workers=1)
    train(out="three", workers=3, callbacks=[after(2, armed.touch)])
    assert [word for word, _ in notes(journal)] == ["kill"]
    assert drive(train, callbacks=[signal_after(4)], checkpoint_every=2).status == -signal.SIGKILL
    small_runs.resume(env=env, callbacks=[])
    assert outcome("alone") == outcome("one") == outcome("three") == outcome("run")
    assert "eagerly" not in caplog.text
    for name, eager in small_runs.train(env, **how, out="eager").policy._weights.items():
        np.testing.assert_allclose(compiled.policy._weights[name], eager, atol=1e-4)


def test_shards_exchange_within_the_compiled_step(caplog):
    how = {"shards": 4, "envs": 8, "groups": 4, "target_kl": 1e-3}
    train = functools.partial(small_runs.train, "CartPole-v1", **how)
    compiled = train(compile=True, out="alone")
    train(compile=True, workers=3)
    assert outcome("alone") == outcome("run")
    assert "eagerly" not in caplog.text
    for name, eager in train(out="eager").policy._weights.items():
        np.testing.assert_allclose(compiled.policy._weights[name], eager, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["sac", "crossq", "flashsac", "td3:TD3"])
def test_a_step_that_draws_noise_follows_the_eager_one_and_resumes(algorithm, monkeypatch, caplog):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/td3")
    how = {"hidden": (8,), "warm_up": 0, "minibatch": 16, "intensity": 1, "workers": 0}
    train = functools.partial(flame_rl.train, algorithm, "Pendulum-v1", **how, prioritized=True)
    compiled = train(compile=True, iterations=3, out="alone")
    with pytest.raises(ZeroDivisionError):
        train(
            compile=True,
            iterations=3,
            out="run",
            checkpoint_every=1,
            callbacks=[after(2, lambda: 1 / 0)],
        )
    small_runs.resume(callbacks=[])
    assert outcome("run") == outcome("alone")
    assert "eagerly" not in caplog.text
    for name, eager in train(iterations=3).policy._weights.items():
        np.testing.assert_allclose(compiled.policy._weights[name], eager, atol=1e-4)


def test_a_step_follows_the_values_that_update_changes_and_resumes(monkeypatch, caplog):
    monkeypatch.setattr(step, "_MOST_VALUES", 2)
    how = {"iterations": 4, "horizon": 4, "workers": 0, "checkpoint_every": 1}
    train = functools.partial(flame_rl.train, Annealed, "CartPole-v1", **how)
    compiled = train(compile=True, out="alone")
    assert [row["was_traced"] for row in compiled.metrics] == [1, 1, 0, 0]
    assert "it reads Annealed.lr" in caplog.text
    with pytest.raises(ZeroDivisionError):
        train(compile=True, out="run", callbacks=[after(2, lambda: 1 / 0)])
    small_runs.resume(callbacks=[])
    assert outcome("run") == outcome("alone")
    eager = train()
    for ours, theirs in zip(compiled.metrics, eager.metrics, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
    for name, weights in eager.policy._weights.items():
        np.testing.assert_allclose(compiled.policy._weights[name], weights, atol=1e-4)


EAGER = {"rebound": "assigns to a tensor's .data", "sparse": "sparse gradients"}
EAGER |= {"tied_storage": "two parameters share memory"}
STATIC = sorted(PARTS.keys() - EAGER.keys() - {"batch_norm"})  # That has a looser tolerance.


@pytest.mark.parametrize(
    "names", [STATIC[::2], STATIC[1::2], ["batch_norm"], *([name] for name in EAGER)], ids="+".join
)
def test_odd_networks_learn_as_in_a_plain_torch_loop(names, monkeypatch, caplog):
    assert_learns_as_plain_dqn(odd(*names), "batch_norm" in names, monkeypatch, compile=True)
    assert EAGER[names[0]] in caplog.text if names[0] in EAGER else "eagerly" not in caplog.text
