"""BatchedEnvs for tests."""

import contextlib
import os
import signal

from gymnasium.spaces import Box, Discrete

import flame_rl


class Chase(flame_rl.BatchedEnv):
    observation_space = Box(-4, 4, (2,))
    action_space = Box(-1, 1, (2,))
    max_episode_steps = 50
    params = {"radius": 1.0}

    def setup(self):
        self.offset = self.zeros(2)

    def reset(self, mask):
        r = self.params["radius"]
        self.offset = self.xp.where(mask[:, None], self.uniform(-r, r, 2), self.offset)

    def observe(self):
        return self.offset

    def step(self, actions):
        self.offset = self.offset - 0.1 * actions
        distance = self.xp.linalg.vector_norm(self.offset, axis=1)
        terms = {"near": -distance, "effort": -0.01 * self.xp.sum(actions**2, axis=1)}
        return terms, distance < 0.05


class Gusty(Chase):
    """With every kind of state: drawn in setup, a view, a scalar, and some that outlasts episodes.

    While the file `armed` exists, a step removes it and kills its process.
    """

    max_episode_steps = 11
    params = {"radius": 1.0, "wind": 0.05, "armed": ""}

    def setup(self):
        super().setup()
        self.gains = self.uniform(0.5, 1.5, 2)
        self.first_gain = self.gains[:, 0]
        self.clock = self.xp.zeros(())
        self.level = 0

    def reset(self, mask):
        super().reset(mask)
        self.first_gain[mask] *= 1.01

    def observe(self):
        return self.offset + 0.01 * self.normal(2)

    def step(self, actions):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.params["armed"])
            os.kill(os.getpid(), signal.SIGKILL)
        self.clock = self.clock + 1
        self.gains -= 0.001 * abs(actions)
        wind = self.params["wind"] * self.normal(2) * self.xp.cos(self.clock) + 0.1 * self.level
        return super().step(actions * self.gains + wind)

    def raise_level(self):
        self.level += 1
        self.gains += self.uniform(0, 0.1 * self.params["radius"], 2)


class Count(flame_rl.BatchedEnv):
    """Sees its step and its episode's length, which is drawn. Step t pays t times `pay`."""

    action_space = Discrete(2)
    max_episode_steps = 4
    params = {"pay": 1.0}

    def setup(self):
        self.time, self.length = self.zeros(dtype=int), self.zeros(dtype=int)

    def reset(self, mask):
        self.time[mask] = 0
        self.length[mask] = self.uniform(1, 7).astype(int)[mask]

    def observe(self):
        return self.xp.stack([self.time, self.length], axis=1)

    def step(self, actions):
        assert (self.time < self.xp.minimum(self.length, 4)).all(), "It was stepped past its end."
        self.time += 1
        return {"time": self.params["pay"] * self.time}, self.time == self.length


def widen(run, metrics, episodes):
    """A curriculum that changes the parameters and calls a method, at every other iteration."""
    if metrics["iteration"] % 2 == 0:
        run.set_env_params(radius=run.env_params.get("radius", 1.0) + 0.5, wind=0.1)
        run.call_envs("raise_level")
