"""Each agent's experience is an ordinary episode, whenever it joins, ends or is paid."""

import functools

import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4

import flame_rl
import small_runs
from flame_rl.connectors import FrameStack, PreviousReward
from flame_rl.errors import ContractError
from flame_rl.policy.batched import BatchedPolicy
from recording import record, train
from toy_games import FailingNim, Nim, Timetable


def collect(env, episodes=1, **settings):
    return flame_rl.collect(env, episodes=episodes, workers=0, **settings)


def summary(episode):
    ending = episode.terminated, episode.truncated
    return episode.observations.ravel().tolist(), episode.rewards.tolist(), ending


def test_agents_end_apart_and_a_late_reward_is_not_lost():
    env = functools.partial(Timetable, gifts=[(4, "a", 100.0)])
    _, [got] = record(env, envs=1, episodes_per_iteration=1, mapping={"a": "both", "b": "both"})
    assert list(map(summary, got.episodes)) == [
        ([0, 1, 2], [1, 102], (True, False)),
        ([0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5], (False, True)),
    ]
    targets = got.whole.advantages(torch.zeros(7), torch.tensor([10.0, 10.0]), gamma=0.9, lam=0)
    assert targets[[1, 6]].tolist() == [102, 5 + 9]


def test_an_agent_that_joins_late_brings_what_it_was_given_before():
    spans = {"a": (0, 3, "terminated"), "b": (2, 4, "terminated")}
    _, joined = collect(functools.partial(Timetable, spans, [(1, "b", 0.5)]))
    assert summary(joined) == ([2, 3, 4], [3.5, 4], (True, False))
    assert joined.get_extras("agent").tolist() == [1, 1]


def test_the_step_cap_truncates_those_who_are_still_playing():
    first, second = map(summary, collect(Timetable, max_episode_steps=3))
    assert (first[2], second) == ((True, False), ([0, 1, 2, 3], [1, 2, 3], (False, True)))


def test_in_turns_the_loser_is_paid_on_its_last_step():
    games = {}
    for episode in collect(Nim, 60):
        games.setdefault(episode.seed, []).append(episode)
        assert episode.terminated
        assert not episode.rewards[:-1].any()
    for episodes in games.values():
        first = episodes[0].observations[0]
        assert sum(int((episode.actions + 1).sum()) for episode in episodes) == first
        assert sorted(episode.rewards[-1] for episode in episodes) == [-1, 1][-len(episodes) :]
    returns = flame_rl.evaluate(None, Nim, 60, workers=0).agent_returns
    assert (returns["0"] * returns["1"] == -1).all()  # Also where the loser never moved.


def test_connectors_look_back_along_each_agents_own_steps():
    spans = {"a": (0, 3, "terminated"), "b": (1, 3, "terminated")}
    how = {"connectors": [FrameStack(2), PreviousReward()], "normalize_observations": False}
    _, [got] = record(functools.partial(Timetable, spans), episodes_per_iteration=3, **how)
    assert got.inputs[:3].tolist() == [[0, 0, 0], [0, 1, 1], [1, 2, 2]]
    assert [1, 1, 0] in got.inputs.tolist()
    torch.testing.assert_close(got.log_probs_again, got.log_probs, atol=1e-5, rtol=0)


def test_a_memory_follows_each_agent_through_its_turns():
    rows = train("ppo", Nim, memory="gru", lr=0, episodes_per_iteration=20, iterations=2).metrics
    assert all(row["agent/kl"] < 1e-10 for row in rows)


def test_one_call_serves_all_of_a_policys_agents_in_all_envs(monkeypatch):
    sizes, act = [], BatchedPolicy.act
    monkeypatch.setattr(
        BatchedPolicy, "act", lambda s, h, *x: sizes.append(len(h.elapsed)) or act(s, h, *x)
    )
    record(simple_spread_v4.parallel_env, envs=4, episodes_per_iteration=4)
    assert sizes[-26:] == [3] + [12] * 25  # After the trial of whether the env repeats itself.


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o, r, *rest: (o, r | {"b": np.nan}, *rest), "the reward of b is NaN"),
        (lambda o, *rest: (o | {"b": [np.inf]}, *rest), r"for b, observation\[0\] is infinite"),
        (lambda o, r, t, *rest: (o, r, {}, *rest), "a left env.agents without being terminated"),
        (lambda o, r, *rest: (o, r | {"c": 1}, *rest), "'c' is not among possible_agents"),
        (lambda *result: result[:4], "not five dicts"),
    ],
)
def test_a_breach_names_the_agent_the_step_and_the_seed(spoil, message):
    with pytest.raises(
        ContractError, match=rf"at step 2 of the episode with seed \d+: .*{message}"
    ):
        collect(functools.partial(Timetable, spoil=spoil))


def test_a_game_in_a_subprocess_gives_the_same_weights():
    how = {"envs": 2, "groups": 1, "iterations": 2, "connectors": [FrameStack(2)]}
    hosted = small_runs.train(Nim, **how, step_timeout=60, out="hosted")
    assert small_runs.outcome(hosted.folder) == small_runs.outcome(
        small_runs.train(Nim, **how).folder
    )


@pytest.mark.parametrize("how", ["raise", "hang", "exit"])
def test_a_failing_game_is_cut_before_each_agents_last_move(how):
    settings = {"env_kwargs": {"how": how}, "env_retries": 9, "step_timeout": 1, "one_env": True}
    episodes = flame_rl.collect(FailingNim, episodes=12, workers=0, **settings)
    assert {episode.done for episode in episodes} == {False, True}
    for episode in episodes:
        stones = episode.observations.tolist()
        assert len(episode) > 0
        assert stones == sorted(stones, reverse=True)
        assert episode.done or (stones[-1] > 3 and not episode.rewards.any())


def test_a_league_counts_its_envs_failures_and_trains_on():
    how = {"env_kwargs": {"how": "raise"}, "envs": 1, "episodes_per_iteration": 12, "gamma": 0.9}
    run = small_runs.train(FailingNim, **how, env_retries=9, league=True, iterations=2)
    last = run.metrics[-1]
    assert last["env_failures"] > 0
    assert last["episodes"] + last["env_failures"] == 24


def test_a_game_that_hangs_with_no_retries_names_the_remedy():
    with pytest.raises(ContractError, match=r"took more than 1 s to step(?s:.*)env_retries"):
        flame_rl.collect(
            FailingNim, episodes=12, workers=0, env_kwargs={"how": "hang"}, step_timeout=1
        )
