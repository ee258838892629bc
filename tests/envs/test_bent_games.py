"""Games that bend PettingZoo's API give the returns of its own loop, or are refused by name."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv

import flame_rl
from flame_rl import ContractError
from toy_games import Timetable


class Ledger(AECEnv):
    """Three agents take 12 turns, and some turns pay all of them. `habit` is how it keeps count."""

    metadata, possible_agents = {}, ("a", "b", "c")

    def __init__(self, habit):
        self.habit = habit

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.t = list(self.possible_agents), "a", 0
        self.rng, self.infos = np.random.default_rng(seed), {agent: {} for agent in self.agents}
        self.rewards, self._cumulative_rewards = (
            self.each(0),
            self.each(-1 * (self.habit == "ante")),
        )
        self.terminations, self.truncations = self.each(False), self.each(False)

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        if self.habit != "never zeroes":
            self._cumulative_rewards[self.agent_selection] = 0
        if self.habit != "leaves":
            self._clear_rewards()
        if self.rng.random() < 0.6:
            self.rewards = {agent: int(self.rng.integers(1, 9)) for agent in self.agents}
            if self.habit != "never sums":
                self._accumulate_rewards()
        if self.habit == "clears":
            self._clear_rewards()
        self.t += 1
        self.agent_selection, self.terminations = self.agents[self.t % 3], self.each(self.t == 12)
        return None


def own_loop(env, seed, turns):
    env.reset(seed=seed)
    returns = env.each(0)
    for agent in env.agent_iter():
        if env.t == turns:
            return [returns[name] + env._cumulative_rewards[name] for name in env.agents]
        _, reward, terminated, _, _ = env.last()
        returns[agent] += reward
        env.step(None if terminated else 0)
    return list(returns.values())


@pytest.mark.parametrize("cap", [7, 99])
@pytest.mark.parametrize("habit", ["tidy", "clears", "leaves", "ante"])
def test_returns_are_those_of_pettingzoos_own_loop(habit, cap):
    how = {"env_kwargs": {"habit": habit}, "max_episode_steps": cap, "workers": 0}
    for episode in flame_rl.collect(Ledger, episodes=30, **how):
        expected = own_loop(Ledger(habit), episode.seed, cap)
        assert episode.rewards.sum() == expected[episode.get_extras("agent", 0)]
        assert episode.terminated == (cap > 12)


@pytest.mark.parametrize(
    ("habit", "remedy"),
    [("never sums", "_accumulate_rewards"), ("never zeroes", r"_cumulative_rewards\[agent\] = 0")],
)
def test_sums_that_are_kept_wrongly_are_named(habit, remedy):
    with pytest.raises(ContractError, match=remedy):
        flame_rl.collect(Ledger, env_kwargs={"habit": habit}, workers=0)


@pytest.mark.parametrize("flags", [{"a": True, "b": True}, {"__all__": True}])
def test_a_game_ends_with_its_flags_though_its_agents_stay(flags):
    def spoil(observations, rewards, terminated, truncated, infos):
        return observations, rewards, flags, truncated, infos

    spans = dict.fromkeys("ab", (0, 9, "terminated"))
    episodes = flame_rl.collect(lambda: Timetable(spans, spoil=spoil), episodes=1, workers=0)
    assert [(e.rewards.tolist(), e.terminated) for e in episodes] == [([1, 2], True)] * 2
