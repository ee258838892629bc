"""Trains one algorithm with and without a memory, on a task that needs one."""

import argparse

from blind_pole import BlindPole

import flame_rl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="ppo", choices=["ppo", "r2d2", "rnnsac"])
    parser.add_argument("--steps", default="150k")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    scores = {}
    for memory in ("none", "lstm"):
        settings = {"memory": memory, "steps": args.steps, "seed": args.seed, "hidden": 64}
        if args.algorithm == "ppo":
            settings |= {"epochs": 4} | ({"sequence": 32} if memory == "lstm" else {})
        run = flame_rl.train(args.algorithm, BlindPole, stop_return=500, eval_every=10, **settings)
        scores[memory] = flame_rl.evaluate(run.policy, BlindPole, episodes=100).mean
    print(f"Mean return: {scores['none']:.0f} with no memory, {scores['lstm']:.0f} with an LSTM")


if __name__ == "__main__":
    main()
