"""A MujocoTask for tests, whose model has an include and a mesh."""

import contextlib
import os
import signal
from pathlib import Path

import flame_rl

FILES = {
    "hopper.xml": """<mujoco>
  <compiler meshdir="assets"/>
  <option timestep="0.005"/>
  <asset><mesh name="rock" file="rock.obj" scale="0.05 0.05 0.05"/></asset>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <include file="parts/body.xml"/>
  </worldbody>
  <actuator><motor name="knee" joint="knee" ctrlrange="-2 4"/></actuator>
  <sensor><jointvel name="knee_speed" joint="knee"/><accelerometer name="imu" site="head"/></sensor>
  <keyframe><key name="low" qpos="0 0 0.16 1 0 0 0 0.3"/></keyframe>
</mujoco>""",
    "parts/body.xml": """<mujoco>
  <body name="trunk" pos="0 0 0.5">
    <freejoint/>
    <geom type="mesh" mesh="rock" mass="1"/>
    <site name="head" pos="0 0 0.1"/>
    <body name="leg">
      <joint name="knee" axis="0 1 0" damping="0.1" armature="0.01"/>
      <geom name="foot" size="0.04" pos="0 0 -0.12" mass="0.5" priority="1"/>
    </body>
  </body>
</mujoco>""",
    "assets/rock.obj": "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
}


def write_model(folder="robot"):
    """Returns the main file's path."""
    for name, text in FILES.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return str(Path(folder, "hopper.xml").absolute())


class Hop(flame_rl.MujocoTask):
    """It randomizes fields, is pushed, and reads every stage. `armed` is as for Gusty."""

    keyframe, substeps, max_episode_steps, contacts = "low", 3, 11, ["foot"]
    params = {"model": "robot/hopper.xml", "push": 0.1, "armed": ""}

    @property
    def xml(self):
        return self.params["model"]

    def setup(self):
        self.friction, self.mass = self.expand("geom_friction"), self.expand("body_mass")
        self.head = self.data.site("head").xpos

    def reset(self, mask):
        self.friction[mask, -1, 0] = self.uniform(0.2, 1.5)[mask]
        self.mass[mask, 1] = self.uniform(0.5, 2)[mask]
        self.data.joint("knee").qpos[mask] += self.uniform(-0.1, 0.1, 1)[mask]

    def control(self, actions):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.params["armed"])
            os.kill(os.getpid(), signal.SIGKILL)
        super().control(actions * self.xp.cos(self.head[:, :1]))
        self.push(self.uniform(0, 1) < 0.3, self.params["push"] * self.normal(3))

    def observe(self):
        seen = self.xp.hstack([self.head, self.data.sensor("knee_speed").data])
        return {"policy": seen, "privileged": self.contact_force("foot")}

    def reward(self):
        return {"high": self.head[:, 2], "calm": -0.001 * abs(self.data.sensor("imu").data[:, 0])}

    def terminated(self):
        return self.data.body("trunk").xpos[:, 2] < 0.1


def push_harder(run, metrics, episodes):
    run.set_env_params(push=0.1 * metrics["iteration"])
