"""Measures flame-rl beside its peers on the same two cores, and prints medians, spreads and ratios.

    scripts/dev python benchmarks/speed.py [WORD ...] [--plot FILE]

Words choose rows, as in `collection Ant`. It installs the peers in an environment of their own.
Delete benchmarks/results/speed to measure again. Run it with nothing else running.
"""

import argparse
import functools
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from contestants.protocol import CORES
from heats import Contestant, heat, spread
from records import kept, table

ROUNDS, SEEDS = 9, (0, 1, 2)
LONG_TURNS = {"slow_ppo": (3, 5), "atari_ppo": (5, 2), "random_atari": (3, 5)}
"""Rounds and seconds, for work whose iterations take seconds."""
PATIENCE = 5.2
"""A peer that has not reached a return in this many times our median time is stopped."""

OURS = Contestant("flame-rl", "ours")
NAIVE = Contestant("the naive way", "naive")
BARE = Contestant("bare mj_step loop", "bare", copies=CORES)
UNTIMED = Contestant("the same, profiler off", "bare", [{"untimed": True}], CORES)
ONE_BARE = Contestant("1 bare loop", "bare")
ENVPOOL = Contestant("EnvPool", "with_envpool", [{"batches": 1}, {"batches": 2}])
SB3 = Contestant("SB3", "with_sb3", [{}, {"threads": CORES}, {"processes": True}])
SB3_RACER = Contestant("SB3", "with_sb3", [{}, {"threads": CORES}])
RLLIB = Contestant("RLlib", "with_rllib")
RLLIB_CHEAP_ENVS = Contestant(
    "RLlib", "with_rllib", [{}, {"runners": 0}, {"vectorize": "vector_entry_point"}]
)
ORDINARY = [{"engine": "gymnasium"}]
WITHOUT_ENGINE = [
    Contestant("flame-rl", "ours", ORDINARY),
    Contestant("bare step loop", "bare", ORDINARY, CORES),
]
NO_ENGINE = Contestant("flame-rl, no engine", "ours", ORDINARY)
ONE_EXECUTOR = Contestant("1 executor", "ours", [{"workers": 1}])
PPO_LEARNER = Contestant("flame-rl", "ours", [{}, {"groups": CORES}])
INLINE = {"workers": 0, "groups": 1}
PLACES = [{}, {"learner_threads": CORES}, INLINE, INLINE | {"learner_threads": CORES}]
LEARNERS = [Contestant("flame-rl", "ours", PLACES), SB3_RACER]
COMPILED = [INLINE | {"compile": True, "learner_threads": threads} for threads in (1, CORES)]
COMPILED += [{"compile": True, "overlap": True, "groups": 1, "workers": 1}]
COMPILED_LEARNERS = [Contestant("flame-rl", "ours", COMPILED), Contestant("SBX", "with_sbx")]
IN_BF16 = Contestant("ours in bf16", "ours", [COMPILED[1] | {"precision": "bf16"}])
OVERLAPPED = [{"compile": True, "overlap": True, "groups": n, "workers": n} for n in (1, CORES)]
SBX_PPO = Contestant("SBX", "with_sbx", [{}, {"processes": True}])
EVOTORCH = Contestant("EvoTorch", "with_evotorch", [{"vectorized": True}, {"vectorized": False}])
SB3_ARS = Contestant("sb3-contrib", "with_sb3_contrib")
ON_RAY = Contestant("flame-rl on Ray", "ours", [{"backend": "ray"}])

SPREAD = "mpe2.simple_spread_v4:parallel_env"
TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:raw_env"
LEAGUES = [
    Contestant("flame-rl", "ours", [{"frozen": 200}]),
    Contestant("a league of 20", "ours", [{"frozen": 20}]),
]
CHEETAHS = "collection", "HalfCheetah-v5", 64
# An idle Ray cluster takes some of the cores, so its contestants have heats of their own.
HEATS = {
    "Own loop, CartPole": ("own_loop", "CartPole-v1", 256, [OURS, NAIVE], {"episodes": 2000}),
    "Own loop, CartPole, small": ("own_loop", "CartPole-v1", 100, [OURS, NAIVE], {"episodes": 100}),
    "Own loop, HalfCheetah": ("own_loop", "HalfCheetah-v5", 64, [OURS, NAIVE], {"episodes": 64}),
    "Collection, CartPole": ("collection", "CartPole-v1", 1024, [OURS, RLLIB_CHEAP_ENVS]),
    "Collection, HalfCheetah": (
        *CHEETAHS,
        [OURS, BARE, UNTIMED, ENVPOOL, SB3, ONE_EXECUTOR, ONE_BARE],
    ),
    "Collection, HalfCheetah, beside Ray": (*CHEETAHS, [OURS, RLLIB, ON_RAY]),
    "Collection, Hopper": ("collection", "Hopper-v5", 64, [OURS, BARE, ENVPOOL]),
    "Collection, Walker2d": ("collection", "Walker2d-v5", 64, [OURS, BARE, ENVPOOL]),
    "Collection, Ant": ("collection", "Ant-v5", 64, [OURS, BARE, ENVPOOL, SB3]),
    "Collection, Ant, beside Ray": ("collection", "Ant-v5", 64, [OURS, RLLIB]),
    "No engine, HalfCheetah": (*CHEETAHS, WITHOUT_ENGINE),
    "No engine, Acrobot": ("collection", "Acrobot-v1", 64, WITHOUT_ENGINE),
    "PPO training, HalfCheetah": ("ppo", "HalfCheetah-v5", None, [PPO_LEARNER, SB3]),
    "DQN training, CartPole": ("off_policy", "CartPole-v1", None, LEARNERS, {"algorithm": "dqn"}),
    "SAC training, HalfCheetah": (
        *("off_policy", "HalfCheetah-v5", None, LEARNERS),
        {"algorithm": "sac"},
    ),
    "PPO beside SBX, HalfCheetah": (
        *("default_ppo", "HalfCheetah-v5", None),
        [Contestant("flame-rl", "ours", OVERLAPPED), SBX_PPO],
    ),
    "DQN beside SBX, CartPole": (
        *("off_policy", "CartPole-v1", None, [*COMPILED_LEARNERS, IN_BF16]),
        {"algorithm": "dqn"},
    ),
    "SAC beside SBX, HalfCheetah": (
        *("off_policy", "HalfCheetah-v5", None, [*COMPILED_LEARNERS, IN_BF16]),
        {"algorithm": "sac"},
    ),
    "Slow env, scale 32": (
        *("slow_ppo", "HalfCheetah-v5", None),
        [
            Contestant(name, "ours", [{"scale": n}])
            for name, n in (("flame-rl", 32), ("scale 2", 2))
        ],
        {"step_seconds": 0.01},
    ),
    "PPO training, Pong": (
        *("atari_ppo", "pong", None),
        [
            OURS,
            Contestant("SB3", "with_sb3", [{"threads": CORES, "processes": x} for x in (0, 1)]),
        ],
    ),
    "Random actions, Pong": ("random_atari", "pong", 16, [OURS, Contestant("bare loop", "bare")]),
    "Edited XML, HalfCheetah": (
        *("edited_cheetah", "HalfCheetah-v5", 64),
        [
            Contestant(name, "ours", [{"is_edited": is_edited}])
            for name, is_edited in (("flame-rl", True), ("the stock model", False))
        ],
    ),
    "Many agents, simple_spread": ("many_agents", SPREAD, 32, [OURS, RLLIB, NO_ENGINE]),
    "League of 200, tic-tac-toe": ("league", TIC_TAC_TOE, None, LEAGUES),
    "Evolution, HalfCheetah": ("evolution", "HalfCheetah-v5", None, [OURS, EVOTORCH, SB3_ARS]),
}
RACES = {"HalfCheetah-v5": 3000, "Hopper-v5": 2000}


class Row(NamedTuple):
    work: str
    against: str
    ours: str
    theirs: str
    ratio: float
    """How many times better we are."""
    at_least: bool = False


def rates(name, function, env, envs, contestants, more=None):
    arguments = {"env": env} | ({"envs": envs} if envs else {}) | (more or {})
    figures = heat(name, function, arguments, contestants, *LONG_TURNS.get(function, [ROUNDS]))
    ours = figures.pop("flame-rl")
    for peer, theirs in figures.items():
        yield Row(f"{name} (steps/s)", peer, spread(ours), spread(theirs), ratio(ours, theirs))


def ratio(figures, others):
    return statistics.median(a / b for a, b in zip(figures, others, strict=True))


def memory(name):
    arguments = {"env": "HalfCheetah-v5", "envs": 64}
    ours, theirs = kept("speed", name, lambda: [c.run("memory", arguments) for c in (OURS, RLLIB)])
    yield Row(f"{name} (MB)", "RLlib", f"{ours:.0f}", f"{theirs:.0f}", theirs / ours)


def replay_memory(name):
    size = kept("speed", name, lambda: OURS.run("replay_memory", {"env": "pong", "steps": 10**5}))
    frames = 84 * 84 * 10**5 / 1e9
    yield Row(f"{name} (GB)", "its frames alone", f"{size:.2f}", f"{frames:.2f}", frames / size)


def long_run(name):
    arguments = {"env": "CartPole-v1", "steps": 1_000_000, "overlap": "overlap" in name}
    first, *_, last = kept("speed", name, lambda: OURS.run("long_run", arguments))
    for process, early, late in zip(("driver", "executor"), first, last, strict=True):
        yield Row(f"{name}, {process} (MB)", "at 100k", f"{late:.0f}", f"{early:.0f}", early / late)


def prioritized(name):
    small, large = kept("speed", name, lambda: OURS.run("prioritized", {"sizes": [10**5, 10**6]}))
    yield Row(f"{name} (µs)", "from 100k steps", spread(large), spread(small), ratio(small, large))


def race(name, env):
    """SB3's time is its steps over its best pace, so that its long runs can go two at a time."""

    def run(contestant, function, label, seed, **more):
        arguments = {"env": env, "target": RACES[env], "seed": seed} | more
        return kept("speed", f"{name} {label} {seed}", lambda: contestant.run(function, arguments))

    def summary(runs):
        shown = ", ".join(f"{'' if r['reached'] else 'over '}{r['seconds']:.0f}" for r in runs)
        return sorted(runs, key=lambda r: (not r["reached"], r["seconds"]))[
            (len(runs) - 1) // 2
        ], shown

    ours, our_seeds = summary([run(OURS, "time_to", "ours", seed) for seed in SEEDS])
    settings = {"SB3, Zoo settings": True, "SB3, default settings": False}
    paces = {}
    for label, zoo in settings.items():
        arguments = {"env": env, "zoo": zoo}
        paces[label] = max(heat(f"{name} {label}", "pace", arguments, [SB3_RACER], 3)["SB3"])

    def their_run(label, seed):
        limit = min(PATIENCE * ours["seconds"] * paces[label], 10**6)
        result = run(SB3_RACER, "steps_to", label, seed, limit=limit, zoo=settings[label])
        return result | {"seconds": result["steps"] / paces[label]}

    for label in settings:
        with ThreadPoolExecutor(CORES) as pool:
            runs = list(pool.map(functools.partial(their_run, label), SEEDS[:2]))
        if any(each["reached"] for each in runs):  # Else the third cannot change the median.
            runs.append(their_run(label, SEEDS[2]))
        theirs, seeds = summary(runs)
        times = theirs["seconds"] / ours["seconds"] if ours["reached"] else 0
        yield Row(f"{name} (s, by seed)", label, our_seeds, seeds, times, not theirs["reached"])


def plot(rows, path):
    from matplotlib.figure import Figure

    rows = [
        row
        for row in rows
        if row.against.startswith(("SB3", "sb3", "SBX", "RLlib", "EnvPool", "Evo"))
    ]
    figure = Figure(figsize=(8, 0.27 * len(rows) + 0.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="times better than the peer")
    labels = [f"{row.work.partition(' (')[0]}: {row.against}" for row in rows]
    bars = axes.barh(labels, [row.ratio - 1 for row in rows], left=1)
    axes.bar_label(bars, list(map(ratio_text, rows)), padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.01)
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(path, dpi=90)


def ratio_text(row):
    return f"{'over ' * row.at_least}{row.ratio:.{2 if row.ratio < 3 else 1}f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    works = {name: rates(name, *details) for name, details in HEATS.items()}
    works["Executor memory, HalfCheetah"] = memory("Executor memory, HalfCheetah")
    works["Replay of 100k steps, Pong"] = replay_memory("Replay of 100k steps, Pong")
    for name in ("Memory after 1M steps", "Memory after 1M steps, with overlap"):
        works[name] = long_run(name)
    works["Prioritized batch from 1M steps"] = prioritized("Prioritized batch from 1M steps")
    for env, target in RACES.items():
        name = f"PPO to {target:,}, {env.partition('-')[0]}"
        works[name] = race(name, env)
    chosen = (w for name, w in works.items() if all(x.lower() in name.lower() for x in args.words))
    rows = [row for work in chosen for row in work]
    header = ["Work", "Against", "Ours", "Theirs", "Ratio"]
    print(table(header, [[*row[:4], ratio_text(row)] for row in rows]))
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
