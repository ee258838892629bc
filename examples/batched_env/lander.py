"""A point mass that must stop on a pad, against a wind that it cannot see."""

from gymnasium.spaces import Box

import flame_rl


class Lander(flame_rl.BatchedEnv):
    action_space = Box(-1, 1, (2,))
    max_episode_steps = 80
    params = {"distance": 0.5, "wind": 0.0}

    def setup(self):
        self.position, self.velocity, self.wind = self.zeros(2), self.zeros(2), self.zeros(2)

    def reset(self, mask):
        where, distance, wind = self.xp.where, self.params["distance"], self.params["wind"]
        self.position = where(mask[:, None], self.uniform(-distance, distance, 2), self.position)
        self.velocity = where(mask[:, None], 0.0, self.velocity)
        self.wind = where(mask[:, None], wind * self.normal(2), self.wind)

    def observe(self):
        return {"position": self.position, "velocity": self.velocity}

    def step(self, actions):
        self.velocity = self.velocity + 0.1 * (2 * actions + self.wind)
        self.position = self.position + 0.1 * self.velocity
        distance = self.xp.linalg.vector_norm(self.position, axis=1)
        speed = self.xp.linalg.vector_norm(self.velocity, axis=1)
        landed = (distance < 0.15) & (speed < 0.3)
        rewards = {
            "distance": -0.1 * distance,
            "fuel": -0.01 * self.xp.sum(actions**2, axis=1),
            "landed": 10.0 * landed,
        }
        return rewards, landed
