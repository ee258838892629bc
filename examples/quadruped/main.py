"""Trains the quadruped to walk, with ever faster commands, and exports its policy to ONNX."""

import argparse
import subprocess
import sys

from walk import Walk

import flame_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", default="2M")
args = parser.parse_args()


def curriculum(run, metrics, episodes):
    speed = run.env_params["speed"]
    if speed < 1 and metrics["reward/track"] > 0.7:
        run.set_env_params(speed=speed + 0.25)


run = flame_rl.train(
    "ppo",
    Walk,
    steps=args.steps,
    env_kwargs={"speed": 0.5},
    critic_keys=["privileged"],
    callbacks=[curriculum],
)
export = ["export", run.folder, run.folder / "policy.onnx"]
subprocess.run([sys.executable, "-m", "flame_rl", *export], check=True)
result = flame_rl.evaluate(run.policy, Walk, episodes=64, env_kwargs=run.env_params)
print(f"At up to {run.env_params['speed']} m/s, its return is {result.mean:.0f} of at most 750.")
