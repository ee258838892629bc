"""Evaluation, during training and after it."""

import functools

import numpy as np
import pytest

import flame_rl
from faulty_envs import Match, Tripwire, Uneven
from flame_rl.errors import InputError
from small_runs import rows, tensors, train


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("run")).policy


def test_evaluation_is_the_same_on_executors_and_differs_by_seed(policy):
    play = functools.partial(flame_rl.evaluate, policy, Match, 21, deterministic=False)
    returns = play(workers=0).returns.tolist()
    assert len(returns) == 21
    assert play(workers=2).returns.tolist() == returns
    assert play(workers=0, seed=1).returns.tolist() != returns


def test_evaluation_is_not_biased_towards_short_episodes():
    result = flame_rl.evaluate(None, Uneven, 200, workers=0)
    assert set(result.lengths) == {1, 60}
    assert 0.4 < np.mean(result.lengths == 60) < 0.6
    assert result.mean == result.lengths.mean()


def test_evaluation_never_meets_a_seed_of_training(tmp_path):
    def noting(name):
        class Noting(Match):
            def reset(self, *, seed=None, options=None):
                with open(tmp_path / name, "a") as file:
                    print(seed, file=file)
                return super().reset(seed=seed)

        return Noting

    train(noting("trained"), eval_env=noting("evaluated"), eval_every=2, eval_episodes=8)
    trained, evaluated = (set((tmp_path / n).read_text().split()) for n in ("trained", "evaluated"))
    assert len(evaluated - trained) >= 8
    assert len(evaluated & trained) <= 1  # The reset that each env is probed with.


def test_evaluation_uses_eval_env_and_changes_neither_weights_nor_normalizer():
    run = train(eval_env=lambda: Match(length=3, pay=100), eval_every=2, eval_episodes=4)
    assert [row.get("eval_length_mean") for row in run.metrics] == [None, 3, None, 3]
    after = flame_rl.evaluate(run.policy, lambda: Match(length=3, pay=100), 4, workers=0)
    assert run.metrics[-1]["eval_return_mean"] == after.mean
    assert tensors("run") == tensors(train(out="alone").folder)


def test_the_best_checkpoint_is_the_one_that_evaluated_best(tmp_path):
    class Paying(Uneven):
        """It pays only in the second iteration's evaluation."""

        def step(self, action):
            self.pay = 5 if (tmp_path / "iteration").read_text() == "2" else 0
            return super().step(action)

    def count(run, metrics, episodes):
        (tmp_path / "iteration").write_text(str(metrics["iteration"] + 1))

    (tmp_path / "iteration").write_text("1")
    train(Paying, eval_every=1, checkpoint_every=1, keep_checkpoints=5, callbacks=[count])
    best, second = (tensors("run", f"checkpoints/{n}.safetensors") for n in ("best", "00000002"))
    assert best.items() <= second.items()
    assert best != tensors("run")


@pytest.mark.parametrize(("changes", "ends_at"), [({}, 7), ({"eval_every": 2}, 2)])
def test_stop_return_waits_for_an_evaluation_or_for_twenty_episodes(changes, ends_at):
    train(stop_return=1, iterations=20, **changes)
    assert len(rows("run")) == ends_at


def test_failures_during_evaluation_are_counted(tmp_path):
    flaky = functools.partial(Tripwire, Match, "raise", tmp_path / "journal")
    settings = {"envs": 1, "env_retries": 1, "eval_every": 2, "eval_episodes": 1, "iterations": 2}
    run = train(eval_env=flaky, **settings)
    assert [row["env_failures"] for row in run.metrics] == [0, 1]


def test_an_eval_env_with_other_spaces_is_refused_before_training():
    with pytest.raises(InputError, match="eval_env does not fit: observation_space"):
        train(eval_env="CartPole-v1")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "CartPole-v1"}, "does not fit CartPole-v1: observation_space"),
        ({"episodes": 0}, "episodes must be a whole number, 1 or more"),
        ({"seed": -1}, "seed must be"),
        ({"episode": 3}, "Did you mean 'episodes'"),
        ({"policy": "runs/mine"}, "load_policy"),
    ],
)
def test_bad_input_to_evaluate_is_named(policy, changes, message):
    with pytest.raises(InputError, match=message):
        flame_rl.evaluate(**{"policy": policy, "env": Match, "workers": 0} | changes)
