"""PPO's `target_kl` and `desired_kl`."""

import statistics

import pytest

from flame_rl import InputError
from small_runs import train


def test_target_kl_ends_an_update_early_and_a_loose_one_changes_nothing():
    runs = {x: train(out=str(x), target_kl=x, epochs=8, lr=0.03) for x in (0, 1e-4, 100)}
    assert {row["minibatches"] for row in runs[100].metrics} == {16}
    assert [row["kl"] for row in runs[100].metrics] == [row["kl"] for row in runs[0].metrics]
    assert all(1 < row["minibatches"] < 16 for row in runs[1e-4].metrics)


@pytest.mark.parametrize("lr", [3e-4, 1e-1])
def test_desired_kl_is_reached_from_a_rate_that_is_too_low_or_too_high(lr):
    how = {"desired_kl": 0.002, "lr": lr, "decay_lr": False, "horizon": 32, "minibatch": 64}
    rows = train("Pendulum-v1", iterations=30, **how).metrics
    assert rows[0]["lr"] == lr
    assert not 0.0005 < rows[0]["kl"] < 0.008
    assert 0.0005 < statistics.median(row["kl"] for row in rows[15:]) < 0.008


def test_a_steered_rate_takes_no_schedule():
    with pytest.raises(InputError, match="Give lr as a number"):
        train(desired_kl=0.01, lr="linear(1e-3, 0)")
