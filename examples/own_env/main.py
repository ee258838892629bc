"""Trains your own network on your own env, which needs a package that is not installed."""

import argparse

from network import Network
from puck import Puck

import flame_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", default="40k")
args = parser.parse_args()

run = flame_rl.train(
    "ppo", Puck, network=Network, steps=args.steps, gamma=0.9, info_keys=["distance"]
)
first, last = (run.metrics[i]["info/distance_final"] for i in (0, -1))
print(f"The puck ends {last:.2f} from its goal. Untrained, it ended {first:.2f} from it.")
