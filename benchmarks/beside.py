"""Measures our training speeds beside those of another commit, and prints a Markdown table.

    scripts/dev python benchmarks/beside.py COMMIT [ROW ...]

The two take turns of a second each. A ratio is the working tree's speed over the commit's.
"""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from heats import Contestant, spread
from same_bits import check_out

ROUNDS = 15
ALONE = {"workers": 0, "groups": 1}
ROWS = {
    "PPO": ("ppo", {"env": "HalfCheetah-v5", "groups": 2}),
    "DQN": ("off_policy", {"env": "CartPole-v1", "algorithm": "dqn", **ALONE}),
    "SAC": (
        "off_policy",
        {"env": "HalfCheetah-v5", "algorithm": "sac", "learner_threads": 2, **ALONE},
    ),
    "ARS": ("evolution", {"env": "HalfCheetah-v5"}),
    "League": ("league", {"env": "pettingzoo.classic.tictactoe.tictactoe:env", "frozen": 200}),
    "CartPole": ("collection", {"env": "CartPole-v1", "envs": 1024}),
    "HalfCheetah": ("collection", {"env": "HalfCheetah-v5", "envs": 64}),
    "Hopper": ("collection", {"env": "Hopper-v5", "envs": 64}),
    "Ant": ("collection", {"env": "Ant-v5", "envs": 64}),
    "Acrobot": ("collection", {"env": "Acrobot-v1", "envs": 64}),
    "Own loop": ("own_loop", {"env": "CartPole-v1", "envs": 256, "episodes": 2000}),
    "simple_spread": ("many_agents", {"env": "mpe2.simple_spread_v4:parallel_env", "envs": 32}),
}


def take_turns(contestants, function, arguments):
    """Each round's speeds. Who goes first alternates."""
    with contextlib.ExitStack() as stack:
        entries = [each.fastest(function, arguments, stack) for each in contestants]
        orders = (1 if number % 2 else -1 for number in range(ROUNDS))
        return [[entry.turn() for entry in entries[::order]][::order] for order in orders]


def main(commit, *rows):
    print(
        f"| Work | Steps a second | At {commit} | Ratio: median, and quartiles |\n|---|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        theirs = Contestant(commit, "ours", source=check_out(commit, Path(folder)))
        for row in rows or ROWS:
            rounds = take_turns([Contestant("here", "ours"), theirs], *ROWS[row])
            low, median, high = statistics.quantiles(new / old for new, old in rounds)
            speeds = " | ".join(map(spread, zip(*rounds, strict=True)))
            print(f"| {row} | {speeds} | {median:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
