"""The task of Andrychowicz et al. (2017): flip one bit at a time, until all match the goal's."""

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlip(gymnasium.Env):
    """Every step costs 1, except one that reaches the goal. An episode has a step for each bit."""

    def __init__(self, bits=12):
        self.bits = bits
        row = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict({"achieved_goal": row, "desired_goal": row})
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        while (self.goal == self.state).all():
            self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.state, self.goal, {})
        terminated = self.compute_terminated(self.state, self.goal, {})
        truncated = self.steps >= self.bits
        return self.observe(), reward, terminated, truncated, {"is_success": terminated}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}
