"""Trains Unitree's Go1, from the model that the mjlab package ships, with no settings.

    scripts/dev uv pip install --no-deps --target FOLDER mjlab
    scripts/dev python benchmarks/go1.py FOLDER [SEED]

It prints the tracking error of the training episodes as it goes. Run it with nothing else running.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import flame_rl

LEGS, JOINTS = ("FR", "FL", "RR", "RL"), ("hip", "thigh", "calf")
STANDING = np.array([[side, 0.9, -1.8] for side in (0.1, -0.1, 0.1, -0.1)]).ravel()


class Go1(flame_rl.MujocoTask):
    """It follows a command of up to 1 m/s forwards, 0.5 m/s sideways and 1 rad/s of turning."""

    substeps, max_episode_steps = 4, 500
    params = {"folder": ""}  # noqa: RUF012

    @property
    def xml(self):
        folder = Path(self.params["folder"], "mjlab/asset_zoo/robots/unitree_go1/xmls").absolute()
        motor = '<position joint="{}_{}_joint" kp="35" kv="0.6" forcerange="-24 24"/>'
        return f"""<mujoco>
          <include file="{folder}/go1.xml"/>
          <compiler meshdir="{folder}/assets"/>
          <option timestep="0.005" integrator="implicitfast" iterations="4" ls_iterations="8"/>
          <worldbody><geom type="plane" size="0 0 1"/></worldbody>
          <actuator>{"".join(motor.format(x, y) for x in LEGS for y in JOINTS)}</actuator>
        </mujoco>"""

    def setup(self):
        model = self.model
        model.dof_armature[6:], model.dof_damping[6:] = 0.01, 0.3
        is_robot = model.geom_bodyid > 0  # It touches the floor, and not itself.
        model.geom_conaffinity[is_robot], model.body_conaffinity[1:] = 0, 0
        self.command, self.action, self.jerk = self.zeros(3), self.zeros(12), self.zeros()

    def reset(self, mask):
        self.data.qpos[mask, 2] = 0.3
        self.data.qpos[mask, 7:] = STANDING + self.uniform(-0.1, 0.1, 12)[mask]
        self.command[mask], self.action[mask] = self.uniform(-1, 1, 3)[mask] * [1, 0.5, 1], 0

    def control(self, actions):
        self.data.ctrl[:] = STANDING + 0.5 * actions
        self.jerk[:], self.action[:] = np.square(actions - self.action).sum(axis=1), actions

    def body(self):
        """Its velocity, its spin and the direction of gravity, in its own frame."""
        rotation, qvel = self.data.body("trunk").xmat.reshape(-1, 3, 3), self.data.qvel
        return np.einsum("nij,ni->nj", rotation, qvel[:, :3]), qvel[:, 3:6], -rotation[:, 2]

    def observe(self):
        joints = self.data.qpos[:, 7:] - STANDING, self.data.qvel[:, 6:], self.action
        return np.hstack([*self.body(), self.command, *joints])

    def reward(self):
        velocity, spin, gravity = self.body()
        error = np.square(velocity[:, :2] - self.command[:, :2]).sum(axis=1)
        return {
            "track": np.exp(-4 * error),
            "turn": 0.5 * np.exp(-4 * np.square(spin[:, 2] - self.command[:, 2])),
            "bounce": -0.5 * np.square(velocity[:, 2]) - 0.01 * np.square(spin[:, :2]).sum(axis=1),
            "tilt": -np.square(gravity[:, :2]).sum(axis=1),
            "jerk": -0.01 * self.jerk,
            "pose": -0.05 * np.square(self.data.qpos[:, 7:] - STANDING).sum(axis=1),
        }

    def terminated(self):
        return (self.data.qpos[:, 2] < 0.15) | (self.body()[2][:, 2] > -0.5)


def tracking_error(episodes):
    seen = np.concatenate([episode.observations for episode in episodes])
    return np.linalg.norm(seen[:, :2] - seen[:, 9:11], axis=1).mean()


def report(run, metrics, episodes):
    if metrics["iteration"] % 20 == 1:
        seconds, steps = time.perf_counter() - start, metrics["env_steps"]
        print(f"{seconds:4.0f} s, {steps:9,} steps: {tracking_error(episodes):.3f} m/s", flush=True)


if __name__ == "__main__":
    start, seed = time.perf_counter(), int("".join(sys.argv[2:]) or 0)
    how = {"env_kwargs": {"folder": sys.argv[1]}, "seed": seed}
    with tempfile.TemporaryDirectory() as out:
        run = flame_rl.train("ppo", Go1, out=out, quiet=True, callbacks=[report], **how)
    print(f"Trained in {time.perf_counter() - start:.0f} s.")
    episodes = flame_rl.collect(Go1, run.policy, 64, deterministic=True, **how)
    fallen = sum(episode.terminated for episode in episodes)
    print(f"Its deterministic error is {tracking_error(episodes):.3f} m/s. {fallen} of 64 fall.")
