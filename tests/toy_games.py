"""Small PettingZoo envs whose every step can be predicted."""

import os
import signal

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Timetable(ParallelEnv):
    """Each agent has (the step at which it joins, that at which it ends, how it ends).

    All see the step, and step t pays t to those who acted. `gifts` are (step, agent, reward).
    """

    metadata = {}

    def __init__(self, spans=None, gifts=(), spoil=None):
        self.spans = spans or {"a": (0, 2, "terminated"), "b": (0, 5, "truncated")}
        self.possible_agents, self.gifts, self.spoil = list(self.spans), gifts, spoil
        self.shown = np.zeros(1, np.float32)  # One array, reused.

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3 if str(agent).startswith("wide") else 2)

    def reset(self, seed=None, options=None):
        self.t = self.shown[0] = 0
        self.agents = [agent for agent, span in self.spans.items() if span[0] == 0]
        return dict.fromkeys(self.agents, self.shown), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents or set(actions) == set(self.agents)
        self.t = self.shown[0] = self.t + 1
        present = [agent for agent, span in self.spans.items() if span[0] <= self.t <= span[1]]
        self.agents = [agent for agent in present if self.t < self.spans[agent][1]]
        rewards = dict.fromkeys(actions, float(self.t))
        rewards |= {agent: reward for t, agent, reward in self.gifts if t == self.t}
        flags = (
            {agent: self.spans[agent][1:] == (self.t, how) for agent in present}
            for how in ("terminated", "truncated")
        )
        result = dict.fromkeys(present, self.shown), rewards, *flags, {}
        return self.spoil(*result) if self.spoil and self.t == 2 else result


class Sides(ParallelEnv):
    """One step. `same` earns 1 for naming the side that both see, and `other` for the other."""

    metadata = {}
    possible_agents = ("same", "other")
    bonus = 0

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def set_bonus(self, bonus):
        self.bonus = bonus

    def reset(self, seed=None, options=None):
        self.agents, self.side = list(self.possible_agents), np.random.default_rng(seed).integers(2)
        return dict.fromkeys(self.agents, self.side), {}

    def step(self, actions):
        rewards = {a: self.bonus + ((x == self.side) == (a == "same")) for a, x in actions.items()}
        self.agents = []
        return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, True), {}, {}


class Nim(AECEnv):
    """Take 1 or 2 stones in turn. The last stone wins, so the loser is paid on the other's turn."""

    metadata = {}
    possible_agents = (0, 1)

    def observation_space(self, agent):
        return spaces.Discrete(9)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return self.stones

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = [0, 1], 0
        self.stones = int(np.random.default_rng(seed).integers(1, 9))
        self.rewards, self._cumulative_rewards = {0: 0, 1: 0}, {0: 0, 1: 0}
        self.terminations, self.truncations = {0: False, 1: False}, {0: False, 1: False}
        self.show_moves()

    def show_moves(self):
        self.infos = {agent: {"action_mask": [1, self.stones > 1]} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.stones -= action + 1
        assert self.stones >= 0, "a masked move"
        if not self.stones:
            self.rewards, self.terminations = {mover: 1, 1 - mover: -1}, {0: True, 1: True}
        self.agent_selection = 1 - mover
        self.show_moves()
        return self._accumulate_rewards()


class FailingNim(Nim):
    """Raises, hangs or dies at a move that would leave exactly 3 stones."""

    def __init__(self, how):
        self.how = how

    def step(self, action):
        if action is not None and self.stones - action - 1 == 3:
            {"raise": lambda: 1 / 0, "hang": signal.pause, "exit": lambda: os._exit(1)}[self.how]()
        return super().step(action)


def swapped(agent, episode):
    return "x" if (agent == "same") == (episode % 2 == 0) else "y"
