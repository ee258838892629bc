"""A quadruped follows a commanded velocity, on uncertain ground, with a load, and is pushed."""

import numpy as np

import flame_rl

FEET = ["fl_foot", "fr_foot", "rl_foot", "rr_foot"]
STANDING = np.tile([0.0, 0.8, -1.6], 4)
GAIT_HERTZ = 3
"""Of a clock that the policy sees. With none, its deterministic actions can come to rest."""


def mirror_joints(values):
    """Left legs swap with right ones, and abduction changes its sign."""
    return (values.reshape(-1, 4, 3)[:, [1, 0, 3, 2]] * [-1, 1, 1]).reshape(values.shape)


class Walk(flame_rl.MujocoTask):
    xml = "quadruped.xml"
    keyframe = "standing"
    substeps = 4
    max_episode_steps = 500
    params = {"speed": 1.0, "push": 0.3}

    def setup(self):
        self.friction = self.expand("geom_friction")
        self.mass = self.expand("body_mass")
        self.feet = [self.model.geom(name).id for name in FEET]
        self.trunk = self.model.body("trunk").id
        self.command = self.zeros(3)  # Forward, sideways and turning.
        self.action, self.previous_action = self.zeros(12), self.zeros(12)

    def reset(self, mask):
        self.data.qpos[mask, 7:] += self.uniform(-0.1, 0.1, 12)[mask]
        friction = self.uniform(0.5, 1.25)
        for foot in self.feet:
            self.friction[mask, foot, 0] = friction[mask]
        self.mass[mask, self.trunk] = self.uniform(4.0, 7.0)[mask]
        self.command[mask] = self.params["speed"] * self.uniform(-1, 1, 3)[mask] * [1, 0.5, 1]
        self.action[mask] = 0

    def control(self, actions):
        self.previous_action[:], self.action[:] = self.action, actions
        self.data.ctrl[:] = STANDING + 0.5 * actions
        is_pushed = self.uniform(0, 1) < self.dt / 4  # About every 4 seconds.
        self.push(is_pushed, self.params["push"] * self.normal(3) * [1, 1, 0])

    def to_trunk(self, vector):
        """From the world's frame."""
        w, axis = self.data.qpos[:, 3:4], -self.data.qpos[:, 4:7]
        twice = 2 * self.xp.cross(axis, vector)
        return vector + w * twice + self.xp.cross(axis, twice)

    def velocity(self):
        return self.to_trunk(self.data.qvel[:, :3])

    def gravity(self):
        return self.to_trunk(self.xp.asarray([0.0, 0.0, -1.0]))

    def observe(self):
        xp, qpos, qvel = self.xp, self.data.qpos, self.data.qvel
        joints = qpos[:, 7:] - STANDING, qvel[:, 6:], self.action
        phase = 2 * xp.pi * GAIT_HERTZ * self.data.time[:, None]
        body = qvel[:, 3:6], self.gravity(), self.command, xp.sin(phase), xp.cos(phase)
        unknowns = self.friction[:, self.feet[0], :1], self.mass[:, [self.trunk]]
        return {
            "policy": xp.hstack([*body, *joints]),
            "privileged": xp.hstack([self.velocity(), *unknowns]),
        }

    def reward(self):
        xp, velocity, spin = self.xp, self.velocity(), self.data.qvel[:, 3:6]
        error = xp.square(velocity[:, :2] - self.command[:, :2]).sum(axis=1)
        return {
            "track": xp.exp(-4 * error),
            "turn": 0.5 * xp.exp(-4 * xp.square(spin[:, 2] - self.command[:, 2])),
            "bounce": -0.5 * xp.square(velocity[:, 2]) - 0.01 * xp.square(spin[:, :2]).sum(axis=1),
            "tilt": -xp.square(self.gravity()[:, :2]).sum(axis=1),
            "jerk": -0.01 * xp.square(self.action - self.previous_action).sum(axis=1),
            "pose": -0.05 * xp.square(self.data.qpos[:, 7:] - STANDING).sum(axis=1),
        }

    def terminated(self):
        return (self.data.qpos[:, 2] < 0.18) | (self.gravity()[:, 2] > -0.5)

    def mirror(self, observations, actions):
        body, joints = self.xp.hsplit(observations["policy"], [11])
        signs = [-1, 1, -1, 1, -1, 1, 1, -1, -1, -1, -1]  # Spin, gravity, command and clock.
        mirrored = {
            "policy": self.xp.hstack([body * signs, mirror_joints(joints)]),
            "privileged": observations["privileged"] * [1, -1, 1, 1, 1],
        }
        return mirrored, mirror_joints(actions)
