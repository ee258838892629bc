"""Runs that share a process with each other, and with the caller's own random numbers."""

import ast
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces

import flame_rl
from flame_rl import seeding
from flame_rl.connectors import ObservationConnector
from flame_rl.naming import calls
from flame_rl.training import contents, values
from small_runs import collect_episode, outcome, train


@pytest.mark.parametrize("settings", [{}, {"collect": collect_episode}, {"memory": "gru"}])
def test_runs_in_threads_get_the_weights_that_they_get_alone(settings):
    def run(seed, name):
        return outcome(train(seed=seed, out=f"{name}{seed}", iterations=6, **settings).folder)

    alone = [run(seed, "alone") for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3), ["together"] * 3)) == alone


@pytest.mark.parametrize(
    "parse",
    [
        lambda: contents.of_code(collect_episode),
        lambda: calls.arguments_in("FrameStack([[1, 2], [3, 4]], keys=('a', 'b'))"),
        lambda: values.literal("{'a': [[1, 2], [3, 4]]}"),
    ],
)
def test_parsing_outlasts_another_parse_in_a_garbage_collection(parse):
    """That is where another thread gets its turn."""

    def parse_another(phase, info):
        ast.parse("1")

    alone, thresholds = parse(), gc.get_threshold()
    gc.callbacks.append(parse_another)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        assert parse() == alone
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse_another)


def test_the_callers_generators_are_as_they_were():
    def draws(between):
        seeding.seed_globals(5)
        between()
        return random.random(), np.random.random(), torch.rand(1).item()

    assert draws(train) == draws(lambda: None)
    drawing = {"callbacks": [lambda *_: np.random.random()], "out": "drawing"}
    assert draws(lambda: train(**drawing)) == draws(lambda: None)


def test_callbacks_that_overlap_in_threads_leave_the_callers_generators_alone():
    first_is_in, second_is_in = threading.Event(), threading.Event()

    def first(*_):
        first_is_in.set()
        assert second_is_in.wait(60)

    def second(*_):
        second_is_in.set()
        other.result(60)

    seeding.seed_globals(5)
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(train, callbacks=[first], iterations=1, out="first")
        assert first_is_in.wait(60)
        train(callbacks=[second], iterations=1, out="second")
    assert np.random.random() == np.random.RandomState(5).random()


class Projection(ObservationConnector):
    def __init__(self):
        self.state["shift"] = np.random.rand(1)

    def setup(self, observation_space, action_space):
        self.matrix = np.random.randn(*observation_space.shape, 2)
        return spaces.Box(-np.inf, np.inf, (2,))

    def __call__(self, steps):
        return np.float32(steps.observations() @ self.matrix + self.state["shift"])


def test_a_connector_that_draws_as_it_is_built_is_the_same_in_every_run_and_load():
    def project(pipelines):
        pipelines.env_to_policy.append(Projection())

    run, again = (train(connectors=project, out=name) for name in ("run", "again"))
    assert outcome(run.folder) == outcome(again.folder)
    loaded, observation = flame_rl.load_policy(run.folder, connectors=project), np.ones(3, "f4")
    np.testing.assert_array_equal(loaded.probs(observation), run.policy.probs(observation))


def test_a_callback_may_wait_for_a_run_in_another_thread():
    def wait(run, metrics, episodes):
        metrics["rows"] = len(threads.submit(train, out="inner").result(timeout=60).metrics)

    with ThreadPoolExecutor(1) as threads:
        assert train(callbacks=[wait], iterations=1).metrics[0]["rows"] == 4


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
