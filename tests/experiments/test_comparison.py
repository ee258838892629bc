"""`compare`: its statistics against SciPy's, how often it is wrong, and how it groups runs."""

import cProfile
import csv
import json
import pstats
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from scipy import stats

import flame_rl
from drivers import flame
from flame_rl.experiments import estimates
from flame_rl.viz.curves import read_curves


def store(folder, score, seed, steps=300, **settings):
    """A run whose return rises evenly to `score` at 300 steps."""
    Path(folder).mkdir(parents=True)
    config = {"format": 3, "algorithm": "ppo", "env": "Own-v0", "seed": seed, "steps": 300}
    Path(folder, "config.toml").write_text(tomli_w.dumps(config | {"settings": settings}))
    rows = (
        {"iteration": n, "env_steps": 100 * n, "episodes": 20 * n, "seconds": 2.0 * n}
        | {"return_mean": score * n / 3}
        for n in range(1, steps // 100 + 1)
    )
    Path(folder, "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def welch(x, y, axis):
    return abs(stats.ttest_ind(x, y, axis=axis, equal_var=False).statistic)


@pytest.mark.parametrize(("ours", "theirs"), [(5, 5), (4, 7), (12, 11)])
def test_the_statistics_are_scipys(ours, theirs):
    rng = np.random.default_rng(ours)
    x, y = rng.normal(1, 2, ours).round(1), rng.normal(0, 1, theirs).round(1)
    assert estimates.trimmed_mean(x, 0.25)[0] == pytest.approx(stats.trim_mean(x, 0.25))
    interval = stats.ttest_1samp(x, 0).confidence_interval()
    assert estimates.trimmed_mean(x, 0) == pytest.approx((x.mean(), *interval))
    assert estimates.probability_of_improvement(x, y) == pytest.approx(
        stats.mannwhitneyu(x, y).statistic / (ours * theirs)
    )
    test = stats.permutation_test((x, y), welch, alternative="greater", n_resamples=20_000, rng=0)
    assert estimates.p_value(x, y) == pytest.approx(test.pvalue, abs=0.01 if ours > 9 else 1e-9)


@pytest.mark.parametrize("share", [0, 0.25])
@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_an_interval_covers_as_often_as_it_says(seeds, share):
    draws = np.random.default_rng(seeds).normal(100, 10, (4000, seeds))
    intervals = (estimates.trimmed_mean(scores, share) for scores in draws)
    assert 0.93 <= np.mean([low <= 100 <= high for _, low, high in intervals]) <= 0.97


@pytest.mark.parametrize(("gap", "least", "most"), [(0, 0.0, 0.08), (2, 0.7, 1.0)])
def test_how_often_five_seeds_a_side_show_a_difference(gap, least, most):
    pairs = np.random.default_rng(0).normal(size=(1000, 2, 5))
    claims = [estimates.p_value(x + gap, y) <= estimates.LEVEL for x, y in pairs]
    assert least < np.mean(claims) <= most


def test_nested_runs_are_grouped_ranked_and_timed():
    for seed in range(5):
        store(f"runs/deep/er/a{seed}", 30 + seed, seed, lr=0.1, gamma=1)
        store(f"runs/b/{seed}", 9 + 3 * seed, seed, lr=0.1, gamma=0.5)
        store(f"runs/c/{seed}", 10 + 2 * seed, seed, lr=0.2, gamma=0.5)
    store("runs/copy", 30, 0, lr=0.1, gamma=1)
    store("runs/going", 99, 7, steps=200, lr=0.3)
    result = flame_rl.compare("runs", threshold=18)
    first, second, third = result.groups
    assert first["settings"] == {"lr": 0.1, "gamma": 1}
    assert (first["seeds"], first["mean"], first["iqm"]) == (5, 32, 32)
    assert (first["steps_to_threshold"], first["seconds_to_threshold"]) == (200, 4)
    assert (second["reached"], second["steps_to_threshold"]) == (2, None)
    assert [x["verdict"] for x in result.groups] == ["better", "no clear difference", None]
    assert (first["probability_beats_next"], third["label"]) == (1, "ppo lr=0.2 gamma=0.5")
    assert "have not finished: runs/going" in str(result)
    assert "repeat another run's settings and seed" in str(result)
    assert json.loads(flame("compare", "runs", "--threshold=18", "--json").stdout) == vars(result)
    table = list(csv.DictReader(flame("compare", "runs", "--csv").stdout.splitlines()))
    assert [float(row["mean"]) for row in table] == [32, 15, 14]


def test_three_seeds_are_too_few_whatever_they_score_and_text_stays_text():
    for seed in range(3):
        store(f"a/{seed}", 1000 + seed, seed, note="\x1b[2J\n")
        store(f"b/{seed}", seed, seed, note="plain")
    assert "too few seeds to tell" in (text := str(flame_rl.compare(["a", Path("b")])))
    assert "\x1b" not in text


def test_runs_in_progress_are_compared_at_the_same_step():
    store("a", 30, 0, steps=200, lr=1)
    store("b", 45, 0, steps=100, lr=2)
    result = flame_rl.compare("a", "b")
    assert [group["mean"] for group in result.groups] == [15, 10]
    assert "as of 100 steps" in result.notes[0]


def test_minimize_turns_the_ranking_and_the_threshold_round():
    for seed in range(4):
        store(f"a/{seed}", 30 + seed, seed, lr=1)
        store(f"b/{seed}", 3 + seed, seed, lr=2)
    first, second = flame_rl.compare("a", "b", threshold=5, minimize=True).groups
    assert (first["mean"], first["verdict"], first["probability_beats_next"]) == (4.5, "better", 1)
    assert (first["reached"], second["reached"]) == (4, 0)


def rewrite(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize(
    "differ",
    [
        lambda: rewrite("b/config.toml", "mass = 1", "mass = 2"),
        lambda: rewrite("b/config.toml", "[settings]", "[settings]\nwrappers = ['ClipAction']"),
        lambda: rewrite("b/config.toml", "env_files = 'a'", "env_files = 'b'"),
        lambda: rewrite("b/metrics.jsonl", '"iteration": 3', '"iteration": 3, "task_id": "hard"'),
    ],
)
def test_runs_on_different_tasks_are_neither_pooled_nor_ranked(differ):
    for seed, name in enumerate("ab"):
        store(name, 30, seed, lr=1, env_kwargs={"arm": {"mass": 1}})
        with open(f"{name}/config.toml", "a") as file:
            file.write("[contents]\nenv_files = 'a'\n")
    assert [group["seeds"] for group in flame_rl.compare("a", "b").groups] == [2]
    differ()
    one, other = flame_rl.compare("a", "b").groups
    assert one["task"] != other["task"]
    assert one["verdict"] is other["verdict"] is None
    assert len(read_curves([Path("a"), Path("b")], "return_mean", "steps")) == 2


def test_offline_runs_are_told_apart_by_their_data_and_their_eval_env():
    how = {"data": "data", "steps": 2, "hidden": (4,), "eval_episodes": 1, "workers": 0}
    for number, (recording, eval_env) in enumerate(
        [(0, None), (0, None), (1, None), (1, "CartPole-v0")]
    ):
        shutil.rmtree("data", ignore_errors=True)
        flame_rl.collect("CartPole-v1", None, 2, recording, out="data", workers=0)
        flame_rl.train(
            "bc", "CartPole-v1", **how, eval_env=eval_env, seed=number, out=f"runs/{number}"
        )
    groups = flame_rl.compare("runs").groups
    assert ([x["seeds"] for x in groups], len({x["task"] for x in groups})) == ([2, 1, 1], 3)


def test_eight_times_the_runs_take_under_twelve_times_the_work():
    calls = {}
    for count in (2, 40, 320):
        for number in range(count):
            store(f"{count}/{number}", number, 0, lr=number)
        with cProfile.Profile() as profile:
            str(flame_rl.compare(str(count)))
        calls[count] = pstats.Stats(profile).total_calls
    assert calls[320] < 12 * calls[40]
