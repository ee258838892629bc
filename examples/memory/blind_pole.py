"""CartPole with its velocities hidden, so that a policy has to work them out from its past."""

import gymnasium
from gymnasium import spaces


class BlindPole(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        seen = self.env.observation_space
        self.observation_space = spaces.Box(seen.low[::2], seen.high[::2])

    def observation(self, observation):
        return observation[::2]  # The cart's position and the pole's angle.
