"""An env of your own: push a sliding puck to a goal. Its physics come from pymunk."""

import gymnasium
import numpy as np
import pymunk
from gymnasium import spaces


class Puck(gymnasium.Env):
    def __init__(self):
        self.observation_space = spaces.Dict(
            puck=spaces.Box(-np.inf, np.inf, (4,)), goal=spaces.Box(-1, 1, (2,))
        )
        self.action_space = spaces.Box(-4, 4, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # A new world for each episode, so that the seed alone decides what happens.
        self.world, self.puck, self.steps = pymunk.Space(), pymunk.Body(mass=1, moment=1), 0
        self.world.damping = 0.3
        self.world.add(self.puck)
        start, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.puck.position = tuple(start)
        return self.observe(), {}

    def step(self, action):
        self.puck.force = tuple(action.tolist())
        self.world.step(0.1)
        self.steps += 1
        distance = self.puck.position.get_distance(tuple(self.goal))
        return self.observe(), -distance, False, self.steps == 40, {"distance": distance}

    def observe(self):
        return {"puck": [*self.puck.position, *self.puck.velocity], "goal": self.goal}
