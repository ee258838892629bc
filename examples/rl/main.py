"""Trains REINFORCE on episodes that executors collect with model.collect_episode."""

import argparse

from model import ENVS, collect_episode

import flame_rl
from flame_sdk import Runner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="cartpole", help=f"{', '.join(ENVS)} or a Gymnasium id")
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--episodes-per-iter", type=int, help="100, or 8 for continuous actions")
    parser.add_argument("--local", action="store_true", help="run in one process")
    parser.add_argument("--plot", action="store_true", help="save the learning curve")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    env = ENVS.get(args.env.lower(), args.env)
    settings = {}
    if args.episodes_per_iter is not None:
        settings["episodes_per_iteration"] = args.episodes_per_iter

    with Runner("rl-example", workers=0 if args.local else None) as runner:
        run = flame_rl.train(
            "reinforce",
            env,
            collect=collect_episode,
            runner=runner,
            iterations=args.iterations,
            stop_return=475 if env == "CartPole-v1" else None,
            seed=args.seed,
            **settings,
        )
        result = flame_rl.evaluate(run.policy, env, episodes=100, runner=runner)
    print(f"Mean return over 100 fresh episodes: {result.mean:.1f}")
    if args.plot:
        plot(run, env)


def plot(run, env):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title=f"REINFORCE on {env}", xlabel="env steps", ylabel="mean return")
    axes.plot(*([row[key] for row in run.metrics] for key in ("env_steps", "return_mean")))
    figure.savefig(run.folder / "returns.png", dpi=150)
    print(f"The learning curve is in {run.folder / 'returns.png'}")


if __name__ == "__main__":
    main()
