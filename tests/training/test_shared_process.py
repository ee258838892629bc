"""Runs that share a process with each other, and with the caller's own random numbers."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from flame_rl import seeding
from small_runs import collect_episode, outcome, train


@pytest.mark.parametrize("settings", [{}, {"collect": collect_episode}, {"memory": "gru"}])
def test_runs_in_threads_get_the_weights_that_they_get_alone(settings):
    def run(seed, name):
        return outcome(train(seed=seed, out=f"{name}{seed}", iterations=6, **settings).folder)

    alone = [run(seed, "alone") for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3), ["together"] * 3)) == alone


def test_the_callers_generators_are_as_they_were():
    def draws(between):
        seeding.seed_globals(5)
        between()
        return random.random(), np.random.random(), torch.rand(1).item()

    assert draws(train) == draws(lambda: None)


def test_cudas_generators_are_put_back(monkeypatch):
    """With a stand-in for the device, so that it runs on any machine."""
    states = ["the caller's"]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: states[-1])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", states.append)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", states.append)
    with seeding.isolated(3):
        assert states[-1] == 3
    assert states[-1] == "the caller's"
