"""Trains on a batched env, with a curriculum that moves the start away and raises the wind."""

import argparse

from lander import Lander

import flame_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", default="300k")
args = parser.parse_args()


def curriculum(run, metrics, episodes):
    level = run.state.get("level", 0)
    if level < 10 and (metrics["length_mean"] or 80) < 40:
        run.state["level"] = level = level + 1
        run.set_env_params(distance=0.5 + 0.35 * level, wind=0.03 * level)


run = flame_rl.train("ppo", Lander, steps=args.steps, callbacks=[curriculum])
result = flame_rl.evaluate(run.policy, Lander, episodes=200, env_kwargs=run.env_params)
landed = (result.lengths < Lander.max_episode_steps).mean()
print(f"At level {run.state.get('level', 0)}, it lands in {100 * landed:.0f}% of the episodes.")
