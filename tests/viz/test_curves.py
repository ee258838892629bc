"""flame plot, TensorBoard events and metrics from info."""

import signal
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import small_runs
from batched_envs import Chase
from flame_rl.cli import app
from flame_rl.viz.curves import read_curves
from toy_envs import Counter, Noise


def plot(*arguments):
    if error := CliRunner().invoke(app, ["plot", *arguments]).exception:
        raise error


def test_runs_that_differ_only_by_seed_become_one_curve_with_a_band():
    runs = [
        small_runs.train(Noise, out=f"a{seed}", seed=seed, eval_every=seed) for seed in range(3)
    ]
    small_runs.train(Noise, out="b", lr=0.5)
    folders = [Path(name) for name in ("a0", "b", "a1", "a2", "./a2")]
    seeds, other = read_curves(folders, "return_mean", "steps")
    assert (seeds.label, other.label) == ("ppo lr=0.001 (3 seeds)", "ppo lr=0.5")
    x, ys = seeds.band()
    assert (x[0], x[-1]) == (32, 128)
    assert ys[:, -1].tolist() == [run.metrics[-1]["return_mean"] for run in runs]
    plot("a0", "a1", "a2", "b", "--against", "time", "--out", "new/$x_$.svg")
    assert "ppo lr=0.001 (3 seeds)" in Path("new/$x_$.svg").read_text()


def test_a_run_in_progress_is_drawn():
    def draw(run, metrics, episodes):
        if metrics["iteration"] == 2:
            with open("run/metrics.jsonl", "a") as file:
                file.write('{"iteration": 2, "env_st')
            plot("run")
            run.stop()

    small_runs.train(Noise, callbacks=[draw])
    is_blue = np.ptp(imageio.imread("curves.png")[..., :3], axis=2) > 50
    assert is_blue.any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "entropi"], "Did you mean 'entropy'"),
        (["--against", "step"], "Did you mean 'steps'"),
        (["--out", "a.jpg"], r"ends in \.png or \.svg"),
        (["a.png"], "--out a.png"),
        (["--metric", "eval_return_mean"], "eval_every"),
        (["elsewhere"], "is not a run folder"),
    ],
)
def test_mistakes_are_named(flags, message):
    small_runs.train(Noise, iterations=1)
    with pytest.raises(ValueError, match=message):
        plot("run", *flags)


def test_tensorboard_has_each_row_once_with_the_users_own_metrics():
    def own(run, metrics, episodes):
        metrics["mine"] = 2 * metrics["iteration"]

    how = {"info_keys": ["t"], "tensorboard": True, "horizon": 9}
    with pytest.raises(KeyboardInterrupt):
        small_runs.train(Counter, **how, callbacks=[own, small_runs.signal_after(2, signal.SIGINT)])
    small_runs.resume(callbacks=[own])
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(e.step, e.value) for e in events.Scalars("mine")] == [
        (36 * n, 2 * n) for n in (1, 2, 3, 4)
    ]
    assert [events.Scalars(f"info/t_{kind}")[-1].value for kind in ("mean", "final")] == [2, 3]


def test_events_given_to_a_finished_run_keep_its_times_and_follow_its_extension():
    small_runs.train(Counter)
    small_runs.resume(tensorboard=True)
    rows = small_runs.resume(iterations=6).metrics
    times = [e.wall_time for e in EventAccumulator("run/tensorboard").Reload().Scalars("kl")]
    assert np.diff(times) == pytest.approx(np.diff([row["seconds"] for row in rows]), abs=1e-4)


def test_an_info_key_that_never_comes_is_warned_of(caplog):
    small_runs.train(Counter, info_keys=["t", "sucess"])
    assert [record.message.split("'")[1] for record in caplog.records] == ["sucess"]


def test_each_term_of_a_reward_gets_a_panel():
    small_runs.train(Chase, max_episode_steps=4)
    plot("run", "--out", "a.svg")
    assert all(f"reward/{name}" in Path("a.svg").read_text() for name in ("near", "effort"))
