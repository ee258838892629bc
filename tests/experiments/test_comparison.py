"""`compare`: its statistics against SciPy's, how often it is wrong, and how it groups runs."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from scipy import stats

import flame_rl
from drivers import flame
from flame_rl.experiments import estimates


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
    assert estimates.interquartile_mean(x) == pytest.approx(stats.trim_mean(x, 0.25))
    assert estimates.probability_of_improvement(x, y) == pytest.approx(
        stats.mannwhitneyu(x, y).statistic / (ours * theirs)
    )
    test = stats.permutation_test((x, y), welch, alternative="greater", n_resamples=20_000, rng=0)
    assert estimates.p_value(x, y) == pytest.approx(test.pvalue, abs=0.01 if ours > 9 else 1e-9)
    tail = stats.norm.cdf(-np.sqrt(ours / (ours - 1)) * stats.t.ppf(0.975, ours - 1))
    assert estimates.expanded_tail(ours) == pytest.approx(tail, rel=0.01)
    for mine, reference in (
        (estimates.mean, np.mean),
        (estimates.interquartile_mean, lambda x, axis: stats.trim_mean(x, 0.25, axis)),
    ):
        how = {"confidence_level": 1 - 2 * tail, "method": "percentile", "n_resamples": 50_000}
        interval = stats.bootstrap((x,), reference, **how, rng=0).confidence_interval
        assert estimates.bootstrap_interval(x, mine) == pytest.approx(interval, abs=0.15 * x.std())


@pytest.mark.parametrize(("gap", "least", "most"), [(0, 0.0, 0.08), (2, 0.7, 1.0)])
def test_how_often_five_seeds_a_side_show_a_difference(gap, least, most):
    pairs = np.random.default_rng(0).normal(size=(1000, 2, 5))
    claims = [estimates.p_value(x + gap, y) <= estimates.LEVEL for x, y in pairs]
    assert least < np.mean(claims) <= most


def test_nested_runs_are_grouped_ranked_and_timed():
    for seed in range(5):
        store(f"runs/deep/er/a{seed}", 30 + seed, seed, lr=0.1, env_kwargs={"g": 1, "m": 2})
        store(f"runs/b/{seed}", 9 + 3 * seed, seed, lr=0.1, env_kwargs={"g": 2, "m": 2})
        store(f"runs/c/{seed}", 10 + 2 * seed, seed, lr=0.2, env_kwargs={"g": 2, "m": 2})
    store("runs/copy", 30, 0, lr=0.1, env_kwargs={"g": 1, "m": 2})
    store("runs/going", 99, 7, steps=200, lr=0.3)
    result = flame_rl.compare("runs", threshold=18)
    first, second, third = result.groups
    assert first["settings"] == {"lr": 0.1, "env_kwargs.g": 1}
    assert (first["seeds"], first["mean"], first["iqm"]) == (5, 32, 32)
    assert (first["steps_to_threshold"], first["seconds_to_threshold"]) == (200, 4)
    assert (second["reached"], second["steps_to_threshold"]) == (2, None)
    assert [x["verdict"] for x in result.groups] == ["better", "no clear difference", None]
    assert (first["probability_beats_next"], third["label"]) == (1, "ppo lr=0.2 env_kwargs.g=2")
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
