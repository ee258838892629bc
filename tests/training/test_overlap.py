"""`overlap`: rollouts lag by exactly one update, and all else keeps its meaning."""

import signal
import time

import numpy as np
import pytest
import torch

import flame_rl
from faulty_envs import Match, note, notes
from flame_rl import InputError
from flame_rl.algorithms import losses
from flame_rl.algorithms.ppo import PPO
from small_runs import after, checkpoints, outcome, resume, rows, signal_after, train
from toy_games import Nim


class Counting(PPO):
    """After update n, it chooses action 1 with a probability of (n + 1) / 10."""

    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.updates = 0
        self.show()

    def update(self, experience, progress):
        chosen = experience.log_probs[experience.samples[:, 0] == 1].exp().mean()
        self.updates += 1
        self.show()
        return {"acted_after": round(10 * chosen.item()) - 1}

    def show(self):
        last, share = self.actor.body.layers[-1], (self.updates + 1) / 10
        last.weight.data.zero_()
        last.bias.data.copy_(torch.tensor([1 - share, share]).log())


@pytest.mark.parametrize(("overlap", "expected"), [(False, [0, 1, 2, 3]), (True, [0, 0, 1, 2])])
def test_the_lag_is_exactly_one_update(overlap, expected):
    run = train(algorithm=Counting, overlap=overlap, horizon=50)
    assert [row["acted_after"] for row in run.metrics] == expected


def test_collection_goes_on_while_the_learner_works(tmp_path):
    journal = tmp_path / "journal"

    class Noting(Match):
        def step(self, action):
            note(journal, "step")
            return super().step(action)

    class Waiting(PPO):
        def update(self, experience, progress):
            start = time.monotonic()
            while not progress and len(notes(journal)) < 3 * 32 and time.monotonic() < start + 60:
                time.sleep(0.01)
            return {"steps_taken": len(notes(journal))}

    run = train(Noting, algorithm=Waiting, overlap=True, workers=1, iterations=2)
    assert run.metrics[0]["steps_taken"] == 3 * 32  # Two iterations, and the trial.
    assert len(notes(journal)) == 2 * 32 + 2 * 16  # With the trial, and nothing past the budget.


def level_up(run, metrics, episodes):
    metrics["level"] = max(episode.observations[-1, 2] for episode in episodes)
    if metrics["iteration"] == 2:
        run.call_envs("set_level", 7)


@pytest.mark.parametrize("stop", [2, 3, 5])
def test_a_call_on_the_envs_comes_one_iteration_later_also_across_a_resume(stop):
    how = {"callbacks": [level_up], "horizon": 10, "decay_lr": False}
    train(**how, out="plain", iterations=5)
    train(**how, overlap=True, iterations=stop)
    resume(iterations=5)
    assert [row["level"] for row in rows("plain")] == [0, 0, 7, 7, 7]
    assert [row["level"] for row in rows("run")] == [0, 0, 0, 7, 7]


def test_one_env_does_not_get_a_call_early_from_its_trial():
    train(
        callbacks=[level_up],
        horizon=0,
        overlap=True,
        one_env=True,
        envs=1,
        episodes_per_iteration=1,
    )
    assert [row["level"] for row in rows("run")] == [0, 0, 0, 7]


@pytest.mark.parametrize("workers", [0, 1])
def test_stopping_and_ctrl_c_keep_their_meaning_and_evaluation_changes_nothing(workers):
    how = {"overlap": True, "workers": workers}
    train(out="alone", overlap=True)
    with pytest.raises(KeyboardInterrupt):
        train(**how, callbacks=[signal_after(2, signal.SIGINT)])
    assert checkpoints()[-1] == 2
    resume(callbacks=[])
    assert outcome("run") == outcome("alone")
    stopping = [lambda run, metrics, episodes: metrics["iteration"] != 3]
    run = train(**how, out="stopped", callbacks=stopping, eval_every=1)
    assert [row["value_loss"] for row in run.metrics] == [r["value_loss"] for r in rows("run")[:3]]
    score = flame_rl.evaluate(run.policy, Match, workers=0).mean
    assert run.metrics[-1]["eval_return_mean"] == score


def test_a_policy_that_is_removed_while_it_plays_is_still_there_after_a_resume():
    def dismiss(run, metrics, episodes):
        if metrics["iteration"] == 2:
            run.remove_policy("dice")

    how = {"league": {"self_play": 0}, "policies": {"dice": "random"}, "overlap": True}
    train(Nim, **how, callbacks=[dismiss], out="alone")
    with pytest.raises(ZeroDivisionError):
        train(Nim, **how, callbacks=[dismiss, after(3, lambda: 1 / 0)], checkpoint_every=1)
    resume(callbacks=[dismiss])
    assert outcome("run") == outcome("alone")


def test_ppo_clips_about_the_present_policy_and_weights_for_the_one_that_acted():
    proximal, behaviour = torch.tensor([0.2, 0.9]).log(), torch.tensor([0.4, 0.1]).log()
    assert losses.lag_weights(proximal, behaviour).tolist() == pytest.approx([0.5, 2])
    for memory in ("none", "gru"):  # One gradient step an iteration, from a ratio of 1.
        run = train(overlap=True, epochs=1, minibatch=32, lr=0.1, memory=memory, out=memory)
        np.testing.assert_allclose([row["kl"] for row in run.metrics], 0, atol=1e-6)


@pytest.mark.parametrize("algorithm", ["reinforce", "es"])
def test_an_algorithm_that_cannot_bear_the_lag_is_refused(algorithm):
    with pytest.raises(InputError, match="overlap does not apply"):
        flame_rl.train(algorithm, "CartPole-v1", overlap=True, workers=0)
