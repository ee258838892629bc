import functools
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from faulty_envs import Journaled
from flame_rl.errors import InputError
from flame_runner.errors import FlameError
from small_runs import collect_episode, curriculum, outcome, resume, rows, train


def test_a_callback_gets_the_run_the_metrics_and_the_episodes_and_may_add_metrics():
    def measure(run, metrics, episodes):
        assert run.folder == Path("run").absolute()
        metrics["steps"] = np.int64(sum(map(len, episodes)))
        metrics["undefined"] = float("nan")

    train(callbacks=[measure])
    assert [(row["steps"], row["undefined"]) for row in rows("run")] == [(32, None)] * 4


def test_a_stopped_run_stays_finished_until_it_is_given_new_limits():
    def stop(run, metrics, episodes):
        if metrics["iteration"] == 2:
            run.stop()

    assert len(train(callbacks=[stop]).metrics) == 2
    assert len(train(callbacks=[stop], resume=True).metrics) == 2
    assert len(resume(callbacks=[stop], iterations=5).metrics) == 5


@pytest.mark.parametrize(
    ("returned", "iterations"), [(False, 1), (np.False_, 1), (True, 4), (None, 4), (0, 4)]
)
def test_a_callback_stops_the_run_by_returning_false(returned, iterations, caplog):
    seen = []
    run = train(callbacks=[lambda *_: returned, lambda *_: seen.append(1)])
    assert len(run.metrics) == len(seen) == iterations
    assert ("returned False" in caplog.text) == (iterations == 1)


def test_a_callback_evaluates_and_reads_values_without_changing_the_run():
    def look(run, metrics, episodes):
        assert run.evaluate().mean == metrics["eval_return_mean"]
        assert len(run.evaluate(3, deterministic=False).returns) == 3
        assert len(run.values(episodes[0])) == len(episodes[0]) + 1

    train(out="alone", eval_every=1)
    run = train(callbacks=[look], eval_every=1)
    assert outcome("run") == outcome("alone")
    with pytest.raises(InputError, match=r"flame_rl\.evaluate\(run\.policy, env\)"):
        run.evaluate()


def test_state_reads_the_same_with_or_without_a_resume():
    def remember(run, metrics, episodes):
        run.state["seen"] = [*run.state.get("seen", []), (np.float32(0.5), {1: "one"})]

    alone = train(callbacks=[remember], out="alone")
    train(callbacks=[remember], iterations=2)
    resumed = resume(callbacks=[remember], iterations=4)
    assert resumed.state == alone.state == {"seen": [[0.5, {"1": "one"}]] * 4}


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda run, metrics, episodes: run.state.update(x={1}), "run.state must be JSON"),
        (lambda run, metrics, episodes: run.call_envs("set_level", {1}), "must be JSON"),
        (lambda run, metrics, episodes: run.call_envs(len), "the name of a method"),
        (lambda run, metrics, episodes: metrics.update(x=object()), "Metrics must be JSON"),
        (lambda metrics: None, r"function of \(run, metrics, episodes\)"),
    ],
)
def test_a_callback_that_cannot_be_called_or_recorded_is_refused(callback, message):
    with pytest.raises(InputError, match=message):
        train(callbacks=[callback])


def test_a_call_reaches_each_env_once_at_its_next_reset(tmp_path):
    levels = []

    def teach(run, metrics, episodes):
        levels.append([set(episode.observations[:, 2]) for episode in episodes])
        if metrics["iteration"] == 1:
            run.call_envs("raise_level", 5)

    train(functools.partial(Journaled, tmp_path / "journal"), envs=2, groups=1, callbacks=[teach])
    assert levels[:3] == [[{0}, {0}], [{0}, {0}, {5}, {5}], [{5}] * 4]


def test_a_call_does_not_cost_the_envs_their_unfinished_episodes(tmp_path, caplog):
    env = functools.partial(Journaled, tmp_path / "journal", length=25)
    run = train(env, recovery_steps=0, iterations=7, callbacks=[curriculum])
    assert run.metrics[-1]["level"] > 0
    assert "could not be rebuilt" not in caplog.text


@pytest.mark.parametrize(
    "changes",
    [{}, {"one_env": True}, {"collect": collect_episode}],
    ids=["plain", "one env", "own loop"],
)
def test_a_curriculum_survives_a_resume(changes):
    changes = changes | {"callbacks": [curriculum], "decay_lr": False, "episodes_per_iteration": 4}
    train(out="alone", iterations=12, **changes)
    train(iterations=8, **changes)
    resume(iterations=12)
    assert rows("run")[-1]["level"] >= 3
    assert outcome("run") == outcome("alone")


def test_a_callback_that_draws_follows_the_seed_through_a_resume():
    def randomize(run, metrics, episodes):
        metrics["draw"] = random.random() + torch.rand(1).item()
        metrics["actions"] = str([run.policy.act(episodes[0].observations[0]) for _ in range(30)])
        run.call_envs("set_level", np.random.randint(1, 100))

    how = {"callbacks": [randomize], "decay_lr": False}
    train(out="alone", **how)
    train(iterations=2, **how)
    resume(callbacks=[randomize], iterations=4)
    assert outcome("run") == outcome("alone")
    train(out="other", seed=1, **how)
    assert len({row["draw"] for row in rows("run") + rows("other")}) == 8


@pytest.mark.parametrize(
    ("call", "message"),
    [(("set_levle", 1), "Did you mean 'set_level'"), (("set_level", 1, 2), "positional argument")],
)
def test_a_mistaken_call_is_never_checkpointed(call, message):
    def teach(run, metrics, episodes):
        if metrics["iteration"] == 2:
            run.call_envs(*call)

    with pytest.raises(FlameError, match=message):
        train(callbacks=[teach], checkpoint_every=1)
    assert len(resume(callbacks=[]).metrics) == 4
