"""Three agents learn, with one shared policy, to cover three landmarks without colliding."""

import argparse

import flame_rl

ENV = "mpe2.simple_spread_v4:parallel_env"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", default="50k")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

run = flame_rl.train("ppo", ENV, steps=args.steps, seed=args.seed)
trained, random = (flame_rl.evaluate(policy, ENV, 100).mean for policy in (run.policy, None))
print(f"An agent's mean return: {trained:.1f}, against {random:.1f} for acting at random")
