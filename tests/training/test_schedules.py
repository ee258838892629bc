"""Settings that follow a schedule."""

import pytest

import flame_rl
from flame_rl.algorithms.api import value_at
from small_runs import after, outcome, resume, tensors, train

REPLAY = {"warm_up": 0, "intensity": 1, "minibatch": 16, "horizon": 8}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("linear(4, 0)", [4, 3, 2, 0]),
        ("Linear(4, 2, 0.5)", [4, 3, 2, 2]),
        ("cosine(4, 0)", [4, 2 + 2**0.5, 2, 0]),
        ("piecewise((0.25, 1), (0.5, 1), (0.5, 3), (1, 5))", [1, 1, 3, 5]),
        ("piecewise({0: 0, 0.5: 2})", [0, 1, 2, 2]),
    ],
)
def test_values_over_a_run(text, values):
    assert [value_at(text, x) for x in (0, 0.25, 0.5, 1)] == pytest.approx(values)


def test_a_schedule_replaces_decay_lr_and_is_resumed():
    train(lr=0.01, out="decayed")
    train(learning_rate="linear(1e-2, 0)", decay_lr=True, out="scheduled")
    assert tensors("scheduled") == tensors("decayed")
    how = {"lr": "cosine(1e-2, 0)", "clip_range": "linear(0.2, 0.001)", "entropy": "linear(1, 0)"}
    run = train(**how, out="alone")
    assert [row["schedule/entropy"] for row in run.metrics] == [1, 0.75, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        train(**how, checkpoint_every=1, callbacks=[after(3, lambda: 1 / 0)])
    resume(callbacks=[], lr="cosine(0.01,0.0)")
    assert outcome("run") == outcome("alone")


@pytest.mark.parametrize(
    ("algorithm", "name", "start", "how"),
    [
        ("ppo", "clip", 0.2, {}),
        ("ppo", "entropy", 0.5, {}),
        ("reinforce", "entropy", 0.5, {"episodes_per_iteration": 4}),
        ("reinforce", "lr", 0.1, {"episodes_per_iteration": 4}),
        ("dqn", "lr", 0.1, REPLAY | {"decay_lr": False}),
        ("dqn", "epsilon", 0.9, REPLAY | {"explore_for": 0}),
        ("sac", "lr", 0.1, REPLAY),
        ("es", "lr", 0.1, {"population": 8}),
        ("ars", "lr", 0.1, {"population": 8}),
    ],
)
def test_each_algorithm_follows_it(algorithm, name, start, how):
    how = how | {"iterations": 2, "envs": 4, "groups": 1, "hidden": 4, "workers": 0, "quiet": True}
    values = {
        "number": start,
        "flat": f"linear({start}, {start})",
        "falls": f"linear({start}, 0, 0.5)",
    }
    for out, value in values.items():
        flame_rl.train(algorithm, "CartPole-v1", out=out, **how, **{name: value})
    assert tensors("number") == tensors("flat") != tensors("falls")


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"lr": "linaer(1, 0)"}, "is not a schedule. Write linear"),
        ({"lr": "linear(1)"}, "is not a schedule"),
        ({"lr": "linear(1, -1)"}, "0 or more"),
        ({"lr": "piecewise((0, 1), (5000, 0))"}, "shares of the run"),
        ({"lr": lambda progress: 1}, "A schedule is text"),
        ({"gamma": "linear(0.9, 1)"}, "takes no schedule"),
    ],
)
def test_a_bad_one_is_refused(how, words):
    with pytest.raises(flame_rl.InputError, match=words):
        train(**how)
