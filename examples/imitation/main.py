"""From a scripted controller to a dataset, to a clone, to a policy that beats them both."""

import argparse
import tempfile

import numpy as np

import flame_rl

ENV = "Pendulum-v1"


def controller(obs):
    """Pumps energy in with little torque, and balances once it is near the top."""
    cos, sin, speed = obs
    if cos > 0.9:
        return np.clip([-10 * sin - 2 * speed], -2, 2)
    lacking = 15 * (1 - cos) - speed**2 / 2
    return np.clip([lacking * speed / 4], -1, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="10k", help="env steps of fine-tuning")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as data:
        flame_rl.collect(ENV, controller, episodes=50, seed=args.seed, out=data)
        clone = flame_rl.train("bc", ENV, data=data, actor="sac", steps=5_000, seed=args.seed)
        start = {"init": clone.folder, "demos": data}
        tuned = flame_rl.train("sac", ENV, **start, steps=args.steps, seed=args.seed)
    policies = {"controller": controller, "clone": clone.policy, "fine-tuned": tuned.policy}
    scores = {name: flame_rl.evaluate(x, ENV, episodes=100).mean for name, x in policies.items()}
    print("Mean return:", ", ".join(f"{name} {score:.0f}" for name, score in scores.items()))


if __name__ == "__main__":
    main()
