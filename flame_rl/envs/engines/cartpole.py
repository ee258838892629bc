"""CartPole as a BatchedEnv (Barto et al., 1983; Florian, 2007).

The operations keep Gymnasium's order, so that both round alike.
"""

import math

from flame_rl.envs.batched import BatchedEnv
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.comparison import first_difference
from flame_rl.envs.spec import EnvSpec
from flame_rl.spaces import Array

_GRAVITY, _SECONDS, _FORCE = 9.8, 0.02, 10.0
_POLE_MASS, _HALF_LENGTH = 0.1, 0.5
_MASS, _MOMENT = _POLE_MASS + 1.0, _POLE_MASS * _HALF_LENGTH
_FARTHEST, _STEEPEST = 2.4, 12 * 2 * math.pi / 360


class CartPole(BatchedEnv):
    """Its state is the cart's position and velocity, and the pole's angle and angular velocity."""

    def setup(self) -> None:
        self.state = self.zeros(4)
        self.ones = self.zeros() + 1
        self.forces = self.xp.asarray([-_FORCE, _FORCE])

    def reset(self, mask: Array) -> None:
        self.state = self.xp.where(mask[:, None], self.uniform(-0.05, 0.05, 4), self.state)

    def observe(self) -> Array:
        return self.state

    def step(self, actions: Array) -> tuple[Array, Array]:
        position, velocity, angle, spin = self.state.T
        sin, cos = self.xp.sin(angle), self.xp.cos(angle)
        push = (self.forces[actions] + _MOMENT * (spin * spin) * sin) / _MASS
        inertia = _HALF_LENGTH * (4 / 3 - _POLE_MASS * (cos * cos) / _MASS)
        angular_acceleration = (_GRAVITY * sin - cos * push) / inertia
        acceleration = push - _MOMENT * angular_acceleration * cos / _MASS
        position += _SECONDS * velocity
        velocity += _SECONDS * acceleration
        angle += _SECONDS * spin
        spin += _SECONDS * angular_acceleration
        return self.ones, (abs(position) > _FARTHEST) | (abs(angle) > _STEEPEST)


class CartPoleEngine(BatchedEngine):
    """Stands in for Gymnasium's CartPole, with that one's spaces and time limit."""

    kind = "the CartPole engine"

    @classmethod
    def reproduces(cls, spec: EnvSpec) -> bool:
        return spec.is_plain

    @classmethod
    def difference(cls, spec: EnvSpec) -> str:
        return first_difference(spec, lambda: cls(spec, 1, 0))

    @classmethod
    def batched_env(cls, spec: EnvSpec) -> BatchedEnv:
        real, env = spec.make(), CartPole()
        env.observation_space, env.action_space = real.observation_space, real.action_space
        env.max_episode_steps = real.spec.max_episode_steps
        return env
