"""Trains DQN on a sparse goal, without hindsight replay and then with it."""

import argparse

from bit_flip import BitFlip

import flame_rl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=12)
    parser.add_argument("--steps", default="12k")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rates, env = {}, {"env": BitFlip, "env_kwargs": {"bits": args.bits}}
    for her in (False, True):
        run = flame_rl.train("dqn", **env, her=her, steps=args.steps, seed=args.seed)
        rates[her] = flame_rl.evaluate(run.policy, **env, episodes=100).success_rate
    print(f"Goals reached: {rates[False]:.0%} without hindsight, {rates[True]:.0%} with it")


if __name__ == "__main__":
    main()
