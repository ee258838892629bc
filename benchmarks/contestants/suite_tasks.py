"""Sixteen tasks, split before any was run. Defaults may be tuned on the first half alone."""

import os
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation

os.environ.setdefault("MUJOCO_GL", "disable")


class Boiler(gymnasium.Env):
    """Holds a pressure near its set point under a drifting load. It sees pascals and watts."""

    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Box(0, 2e4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pressure, self.target = self.np_random.uniform(2e5, 4e5, 2)
        self.load, self.heat, self.time = self.np_random.uniform(4e3, 1.4e4), 1e4, 0
        return self._seen(), {}

    def step(self, action):
        self.heat += 0.3 * (float(np.clip(action[0], 0, 2e4)) - self.heat)
        self.load = np.clip(self.load + self.np_random.normal(0, 300), 2e3, 1.6e4)
        self.pressure, self.time = max(self.pressure + self.heat - self.load, 0), self.time + 1
        return self._seen(), -abs(self.pressure - self.target) / 10, False, self.time == 100, {}

    def _seen(self):
        return np.float32([self.pressure, self.target, self.load, self.heat])


class Docking(gymnasium.Env):
    """A probe drifts to a port that is millimetres away. Its rewards are as small."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,))
    action_space = spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.velocity = self.np_random.uniform(-5e-3, 5e-3, 3), np.zeros(3)
        self.time = 0
        return self._seen(), {}

    def step(self, action):
        self.velocity = self.velocity + 1e-4 * np.clip(action, -1, 1)
        self.offset, self.time = self.offset + self.velocity, self.time + 1
        distance = float(np.linalg.norm(self.offset))
        is_docked = distance < 5e-4 and np.linalg.norm(self.velocity) < 2e-4
        return self._seen(), -distance, bool(is_docked), self.time == 60, {}

    def _seen(self):
        return np.float32([*self.offset, *self.velocity])


class Machine(gymnasium.Env):
    """Run it, run it hard or service it. Wear brings a breakdown, which is rare and costly."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wear, self.time = self.np_random.uniform(0, 20), 0
        return np.float32([self.wear]), {}

    def step(self, action):
        reward, self.time = (1.0, 1.5, -4.0)[action], self.time + 1
        self.wear = 0.0 if action == 2 else self.wear + (1, 3)[action]
        if self.np_random.random() < 2e-5 * self.wear**2:
            reward, self.wear = -200.0, 0.0
        return np.float32([self.wear]), reward, False, self.time == 200, {}


class Warehouse(gymnasium.Env):
    """Orders stock that arrives two days later, for a weekly demand. Rewards are in dollars."""

    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Discrete(5)
    DEMAND = (120, 100, 100, 140, 260, 340, 60)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.orders, self.day = int(self.np_random.integers(400)), [0, 0], 0
        return self._seen(), {}

    def step(self, action):
        self.stock, self.orders = self.stock + self.orders[0], [self.orders[1], 100 * int(action)]
        sold = min(self.stock, self.np_random.poisson(self.DEMAND[self.day % 7]))
        self.stock, self.day = self.stock - sold, self.day + 1
        reward = 50.0 * sold - 30.0 * self.orders[1] - 4.0 * self.stock - 500.0 * (action > 0)
        return self._seen(), reward, False, self.day == 91, {}

    def _seen(self):
        return np.float32([self.stock, *self.orders, self.day % 7])


class Task(NamedTuple):
    name: str
    is_continuous: bool
    traits: str


TUNING = [
    Task("Reacher-v5", True, "50 steps, a time limit only"),
    Task("Swimmer-v5", True, "1,000 steps, a time limit only"),
    Task("dm_control/cartpole-swingup-v0", True, "1,000 steps, a time limit only"),
    Task("Boiler", True, "large rewards; unscaled observations and actions"),
    Task("LunarLander-v3", False, "shaped rewards, and large last ones"),
    Task("MiniGrid-LavaGapS5-v0", False, "sparse"),
    Task("FrozenLake-v1", False, "sparse, slippery and short"),
    Task("Machine", False, "a rare large loss"),
]
PUBLISHED = [
    Task("InvertedDoublePendulum-v5", True, "ends early until it is learned"),
    Task("Pusher-v5", True, "seven joints, a time limit only"),
    Task("dm_control/ball_in_cup-catch-v0", True, "sparse, 1,000 steps"),
    Task("Docking", True, "tiny rewards and observations"),
    Task("MountainCar-v0", False, "the same reward at every step"),
    Task("MiniGrid-Empty-Random-6x6-v0", False, "sparse"),
    Task("Blackjack-v1", False, "a few steps, and noisy"),
    Task("Warehouse", False, "large rewards, unscaled observations, a time limit only"),
]


def make(name):
    """Every side gets the observation as one vector."""
    if name.startswith("dm_control"):
        return FlattenObservation(gymnasium.make(f"shimmy:{name}"))
    if name.startswith("MiniGrid"):
        from minigrid.wrappers import ImgObsWrapper

        return FlattenObservation(ImgObsWrapper(gymnasium.make(name)))
    return FlattenObservation(globals()[name]() if name in globals() else gymnasium.make(name))
