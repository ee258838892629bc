"""The league: its matches, its snapshots and its table."""

import json
from collections import Counter

import numpy as np
import pytest

import flame_rl
from flame_rl.multiagent.ratings import PayoffTable
from recording import train
from toy_games import Nim


def test_a_league_masters_nim_and_rates_its_main_above_its_first_self():
    how = {"episodes_per_iteration": 150, "envs": 50, "iterations": 25, "lr": 0.01, "epochs": 2}
    run = train("ppo", Nim, league={"games": 50, "patience": 10}, hidden=[16], **how)
    mask = {"action_mask": [1, 1]}
    assert [run.policy.act(stones, True, mask) + 1 for stones in (2, 4, 5, 7)] == [2, 1, 2, 1]
    table = json.loads((run.folder / "league.json").read_text())
    assert table["policies"] == list(run.policies)
    assert {name.partition("@")[0] for name in run.policies if "@" in name} == {
        *("main", "main_exploiter", "league_exploiter")
    }
    ratings = dict(zip(table["policies"], table["ratings"], strict=True))
    assert ratings["main"] > ratings["main@0"] + 100
    assert flame_rl.load_policy(run.folder, name="main@0").action_space.n == 2


@pytest.mark.parametrize(("win_rate", "snapshots"), [(0.0, [0, 1, 2, 3, 4]), (1.0, [0, 3])])
def test_snapshots_are_taken_at_the_win_rate_or_when_patience_ends(win_rate, snapshots):
    league = {"win_rate": win_rate, "games": 20, "patience": 3, "self_play": 0}
    league |= {"main_exploiters": 0, "league_exploiters": 0}
    run = train("ppo", Nim, league=league, episodes_per_iteration=20, iterations=4)
    assert list(run.policies) == ["main", *(f"main@{iteration}" for iteration in snapshots)]


def test_each_role_meets_its_own_opponents_and_harder_ones_more_often():
    met = Counter()

    def look(run, metrics, episodes):
        league = run._learner._league
        league.payoffs.record("main", "easy", 200, 200)
        league.payoffs.record("main", "hard", 0, 200)
        for _ in range(5):  # One call draws "easy" only about five times.
            for matchup in league.matchups(3000, list(league.roles)):
                met[tuple(matchup.policies.values())] += 1
                assert len(matchup.kept) == 3 - len(set(matchup.policies.values()))

    frozen = {"easy": "random", "hard": "random"}
    train(
        "ppo", Nim, league={"opponents": 500}, policies=frozen, envs=4, horizon=4, callbacks=[look]
    )
    assert met["main", "main"] == pytest.approx(0.35 * 10_000, rel=0.2)
    assert met["main", "hard"] > 10 * met["main", "easy"] > 0
    assert met["main_exploiter", "main"] > 1250
    assert not met["main_exploiter", "hard"] + met["league_exploiter", "main"]


def test_ratings_recover_the_strengths_behind_the_table():
    payoffs, strengths = PayoffTable(), {"a": -300, "b": 0, "c": 300}
    payoffs.register(list(strengths))
    for name, other in ("ab", "bc", "ca"):
        payoffs.record(
            name, other, 200 / (1 + 10 ** ((strengths[other] - strengths[name]) / 400)), 200
        )
    np.testing.assert_allclose(payoffs.ratings(), [-300, 0, 300], atol=3)
    payoffs.register(["c", "heir", "a"], {"heir": "c"})
    assert payoffs.win_probs("heir", ["a", "c"]) == pytest.approx([0.97, 0.5], abs=0.01)
