"""Trains leagues on tic-tac-toe and Connect Four, and plays their main agents on both sides.

    scripts/dev python benchmarks/games.py [WORD ...] [--seeds 0 1 2]

Delete benchmarks/results/games to measure again.
"""

import argparse
import functools
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tic_tac_toe
from records import kept, table

import flame_rl

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "connect_four"))
from game import SETTINGS, connect_four

GAMES = 1000
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def move_values(own, theirs):
    """For each free square, 1 if taking it wins against perfect play, 0 draws and -1 loses."""

    def value(square):
        after = own | {square}
        if any(after.issuperset(line) for line in LINES):
            return 1
        return -max(move_values(theirs, after).values(), default=0)

    return {square: value(square) for square in range(9) if square not in own | theirs}


def against_perfect(policy):
    """Returns against a player that draws among its best moves."""
    env, rng, returns = tic_tac_toe(), random.Random(0), []
    for game in range(GAMES):
        env.reset()
        ours = env.agents[game % 2]
        while not any(env.terminations.values()):
            seen = env.observe(env.agent_selection)
            if env.agent_selection == ours:
                env.step(policy.act(seen, deterministic=True))
                continue
            planes = seen["observation"].reshape(9, 2).T
            values = move_values(*(frozenset(np.flatnonzero(x).tolist()) for x in planes))
            env.step(rng.choice([s for s, v in values.items() if v == max(values.values())]))
        returns.append(env.rewards[ours])
    return np.array(returns)


def against(env, policy, other, games, **how):
    agents = env().possible_agents
    sides = ({ours: policy, theirs: other} for ours, theirs in (agents, agents[::-1]))
    results = (flame_rl.evaluate(players, env, games // 2, **how) for players in sides)
    return np.concatenate([r.agent_returns[a] for r, a in zip(results, agents, strict=True)])


def measure(env, changes, seed, workers):
    with tempfile.TemporaryDirectory() as out:
        start, how = time.monotonic(), {"seed": seed, "workers": workers}
        run = flame_rl.train("ppo", env, out=out, quiet=True, **how, **SETTINGS | changes)
    figures = {"seconds": time.monotonic() - start, "policies": len(run.policies)}
    randomly = against(env, run.policy, None, GAMES, **how)
    if env is tic_tac_toe:
        figures["% lost to random"] = 100 * (randomly < 0).mean()
        return figures | {"% lost to perfect": 100 * (against_perfect(run.policy) < 0).mean()}
    taken = {name: int(name[5:]) for name in run.policies if name.startswith("main@")}
    early = [name for name, at in taken.items() if 0 < at <= len(run.metrics) / 5]
    count, how = GAMES // len(early), how | {"deterministic": False}  # Else one game repeats.
    games = [against(env, run.policy, run.policies[name], count, **how) for name in early]
    figures["% won against random"] = 100 * (randomly > 0).mean()
    return figures | {"% won against early snapshots": 100 * (np.concatenate(games) > 0).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int, help="changes only the seconds")
    args = parser.parse_args()
    leagues = {
        "tic-tac-toe": (tic_tac_toe, {"steps": 600_000, "entropy": 0.25}),
        "Connect Four": (connect_four, {}),
    }
    for name, league in leagues.items():
        if all(word.lower() in name.lower() for word in args.words):
            play = functools.partial(measure, *league, workers=args.workers)
            runs = [kept("games", f"{name} {s}", functools.partial(play, s)) for s in args.seeds]
            rows = [[key, *(f"{run[key]:.1f}" for run in runs)] for key in runs[0]]
            print(table([name, *(f"Seed {seed}" for seed in args.seeds)], rows), flush=True)


if __name__ == "__main__":
    main()
