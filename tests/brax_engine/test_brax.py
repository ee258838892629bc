"""The Brax engine, on the CPU. These need the extra `brax`, in an environment of its own."""

import signal

import jax
import numpy as np
import pytest
import torch
from brax import envs

import device_runs
import flame_rl
import small_runs
from flame_rl.device.stepping import Stepper

POLE = {"env": "brax:inverted_pendulum", "env_kwargs": {"backend": "positional"}}


def test_each_slot_does_as_brax_does_alone_and_finished_ones_stand_still():
    kwargs = {"backend": "spring"}
    alone = envs.get_environment("ant", **kwargs)
    reset, step = jax.jit(alone.reset), jax.jit(alone.step)
    kwargs["max_episode_steps"] = 4
    with flame_rl.VectorEnv("brax:ant", 3, episodes=1, env_kwargs=kwargs, device="cpu") as vector:
        observations, _ = vector.reset(seed=0)
        assert isinstance(observations, torch.Tensor)
        states = [reset(jax.random.PRNGKey(seed)) for seed in vector._engine.seeds]
        np.testing.assert_allclose(observations, [state.obs for state in states], atol=1e-5)
        for t, actions in enumerate(np.random.default_rng(0).uniform(-1, 1, (4, 3, 8)), 1):
            slots = np.array([0, 2] if t == 2 else [0, 1, 2])
            outcome = vector._engine.step(slots, actions[slots])
            for row, slot in enumerate(slots):
                states[slot] = step(states[slot], actions[slot].astype(np.float32))
                np.testing.assert_allclose(outcome.observations[row], states[slot].obs, atol=2e-3)
                assert outcome.rewards[row] == pytest.approx(float(states[slot].reward), abs=2e-3)
        assert outcome.truncated.tolist() == [True, False, True]


@pytest.mark.xdist_group("pole")
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("ars", {"population": 32, "iterations": 20}), ("ppo", {"iterations": 20})],
)
def test_a_pole_is_balanced(algorithm, settings):
    how = {"envs": 16, "groups": 1, "max_episode_steps": 100, "workers": 0, "quiet": True}
    rows = flame_rl.train(algorithm, **POLE, **how, **settings).metrics
    assert rows[0]["return_mean"] < 40 < 80 < rows[-1]["return_mean"]


@pytest.mark.xdist_group("pole")
def test_a_run_resumed_on_an_executor_has_the_same_weights(caplog):
    how = POLE | {"envs": 16, "groups": 1}
    small_runs.train(**how, out="alone")
    with pytest.raises(KeyboardInterrupt):
        small_runs.train(**how, callbacks=[small_runs.signal_after(2, signal.SIGINT)])
    small_runs.resume(callbacks=[], workers=1)
    assert small_runs.outcome("run") == small_runs.outcome("alone")
    assert "repeatable" not in caplog.text


@pytest.mark.parametrize(
    ("env", "how", "message"),
    [
        ("brax:annt", {}, "Did you mean 'ant'"),
        ("brax:ant", {"env_kwargs": {"backnd": "spring"}}, "Did you mean 'backend'"),
        ("brax:ant", {"engine": "gymnasium"}, "steps only as a batch"),
    ],
)
def test_mistakes_are_named(env, how, message):
    with pytest.raises(ValueError, match=message):
        flame_rl.VectorEnv(env, 1, **how)


@pytest.mark.xdist_group("pole")
def test_on_a_device_it_learns_and_resumes_with_no_copy_through_numpy(monkeypatch):
    how = POLE | {"envs": 16, "horizon": 64, "max_episode_steps": 100, "iterations": 20}
    how |= {"hidden": (32,), "minibatch": 256, "epochs": 8}
    step = Stepper.__call__

    def refuse(*_, **__):
        pytest.fail("An array went through NumPy.")

    def watched(self):
        with monkeypatch.context() as patch:
            for kind, name in ((type(jax.numpy.zeros(1)), "__array__"), (torch.Tensor, "numpy")):
                patch.setattr(kind, name, refuse)
            step(self)

    monkeypatch.setattr(Stepper, "__call__", watched)
    rows = device_runs.train(**how, out="alone").metrics
    assert rows[0]["return_mean"] < 40 < 80 < rows[-1]["return_mean"]
    with pytest.raises(KeyboardInterrupt):
        device_runs.train(**how, callbacks=[small_runs.signal_after(15, signal.SIGINT)])
    small_runs.resume(callbacks=[])
    assert small_runs.outcome("run") == small_runs.outcome("alone")
