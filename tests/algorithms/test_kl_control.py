"""PPO's `target_kl` and `desired_kl`."""

import statistics

import pytest

from flame_rl import InputError
from small_runs import tensors, train


def test_target_kl_ends_an_update_early_and_a_loose_one_changes_nothing():
    runs = {x: train(out=str(x), target_kl=x, epochs=8, lr=0.03) for x in (0, 1e-4, 100)}
    assert {row["minibatches"] for row in runs[100].metrics} == {16}
    assert [row["kl"] for row in runs[100].metrics] == [row["kl"] for row in runs[0].metrics]
    assert all(1 < row["minibatches"] < 16 for row in runs[1e-4].metrics)


def test_the_step_that_passes_target_kl_moves_no_weight():
    how = {"iterations": 1, "minibatch": 32, "lr": 0.03}
    assert train(target_kl=1e-5, epochs=8, **how).metrics[0]["minibatches"] == 2
    train(epochs=1, out="one step", **how)
    assert tensors("run") == tensors("one step")


def steered(lr):
    how = {"desired_kl": 0.002, "lr": lr, "decay_lr": False, "horizon": 32, "minibatch": 64}
    rows = train("Pendulum-v1", iterations=30, **how).metrics
    assert rows[0]["lr"] == lr
    return rows


def test_desired_kl_is_reached_from_a_rate_that_is_too_high():
    rows = steered(0.1)
    assert rows[0]["kl"] > 0.1
    assert 0.0005 < statistics.median(row["kl"] for row in rows[15:]) < 0.008


def test_a_rate_that_is_too_low_rises_by_half_an_iteration_to_ten_times_itself():
    rates = [row["lr"] for row in steered(1e-5)]
    assert rates == pytest.approx([1e-5 * min(1.5**n, 10) for n in range(30)])


def test_a_steered_rate_takes_no_schedule():
    with pytest.raises(InputError, match="Give lr as a number"):
        train(desired_kl=0.01, lr="linear(1e-3, 0)")


def test_a_divergence_that_cannot_grow_does_not_raise_the_rate():
    rows = train(desired_kl=1.0, target_kl=1e-6, lr=0.01, epochs=8).metrics
    assert [row["lr"] for row in rows] == [0.01] * len(rows)
    with pytest.raises(InputError, match="two gradient steps"):
        train(out="other", desired_kl=0.01, epochs=1, minibatch=24)  # Of 32 steps.
    assert train(out="other", desired_kl=0.01, epochs=2, minibatch=10_000).metrics[0]["kl"] > 0
