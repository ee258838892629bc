"""Loads the policy that train.py saved, and shows it moving. This needs no torch."""

import argparse

import gymnasium
import imageio

import flame_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="HalfCheetah-v5")
parser.add_argument("--run", default="runs/evolved")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--gif", metavar="FILE", help="write this, instead of opening a window")
args = parser.parse_args()

policy = flame_rl.load_policy(args.run)
with gymnasium.make(args.env, render_mode="rgb_array" if args.gif else "human") as env:
    observation, _ = env.reset(seed=0)
    frames, earned = [], 0.0
    for _ in range(args.steps):
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        frames.append(env.render())
        earned += reward
        if terminated or truncated:
            break
    if args.gif:
        imageio.mimsave(args.gif, frames, duration=1000 / env.metadata["render_fps"], loop=0)
print(f"It earned {earned:,.0f} in {len(frames)} steps.")
