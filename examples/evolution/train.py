"""Evolves a linear policy, and saves it for show.py."""

import argparse

import flame_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algorithm", default="ars", choices=["ars", "es", "pgpe"])
parser.add_argument("--env", default="HalfCheetah-v5")
parser.add_argument("--steps", default="2M")
parser.add_argument("--out", default="runs/evolved")
args = parser.parse_args()

flame_rl.train(args.algorithm, args.env, steps=args.steps, out=args.out, resume=True)
