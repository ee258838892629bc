"""A short run of every algorithm and mode, written against the released public API alone.

    python tests/training_modes.py FOLDER [--lr-factor X] [MODE ...]

trains each mode that this version has into FOLDER/MODE. benchmarks/same_bits.py runs this under two
versions of flame-rl, and tests/training/test_traces.py compares the metrics with recorded ones.
"""

import argparse
import json
from pathlib import Path

import gymnasium
import torch

import flame_rl
from flame_rl.connectors import ClipRewards, FrameStack, PreviousAction, PreviousReward
from toy_envs import FewLegal, ImageCue, Line, NestedCue, collect_episode
from toy_games import Nim, Sides

ITERATIONS = 6


def small_network(observation_space, output_space):
    sizes = observation_space.shape[0], output_space.shape[0]
    return torch.nn.Sequential(
        torch.nn.Linear(sizes[0], 8), torch.nn.ELU(), torch.nn.Linear(8, sizes[1])
    )


def wrapped_pendulum():
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -3.0, 3.0)


PPO = {"algorithm": "ppo", "lr": 1e-3, "horizon": 16, "epochs": 2, "minibatch": 32}
REINFORCE = {"algorithm": "reinforce", "lr": 1e-2, "episodes_per_iteration": 6}
REPLAY = {"lr": 1e-3, "horizon": 8, "warm_up": 40, "capacity": 200, "minibatch": 16, "intensity": 4}
DQN = REPLAY | {"algorithm": "dqn", "target_every": 5}
SAC = REPLAY | {"algorithm": "sac", "env": "Pendulum-v1"}
MEMORY = {"memory_size": 6, "sequence": 4}
EVOLUTION = {"population": 10, "lr": 0.02}
OFFLINE = {"lr": 1e-3, "data": 6, "steps_per_iteration": 5, "minibatch": 16}
"""Its `data`, as any `demos`, is the number of random episodes to record."""
LEAGUE = {"env": Nim, "league": {"games": 4, "patience": 2}}

_MODES = {
    "ppo": PPO,
    "ppo-continuous": PPO | {"env": wrapped_pendulum},
    "ppo-mujoco": PPO | {"env": "Hopper-v5"},
    "ppo-gymnasium-engine": PPO | {"env": "HalfCheetah-v5", "engine": "gymnasium"},
    "ppo-memory": PPO | MEMORY | {"memory": "lstm"},
    "ppo-images": PPO | {"env": ImageCue},
    "ppo-nested-spaces": PPO | {"env": NestedCue, "critic_keys": ("noise",)},
    "ppo-masks": PPO | {"env": FewLegal},
    "ppo-own-network": PPO | {"network": small_network},
    "ppo-own-loop": PPO | {"collect": collect_episode, "episodes_per_iteration": 6},
    "ppo-connectors": PPO | {"connectors": [PreviousAction(), PreviousReward(), ClipRewards()]},
    "ppo-evaluation": PPO | {"eval_every": 2, "eval_episodes": 3},
    "ppo-subprocess-envs": PPO | {"envs": 2, "groups": 1, "step_timeout": 60},
    "ppo-shards": PPO | {"env": "Pendulum-v1", "shards": 3},
    "ppo-wide": PPO | {"env": "Pendulum-v1", "envs": 24},
    "reinforce": REINFORCE,
    "reinforce-baseline": REINFORCE | {"env": "Pendulum-v1", "baseline": True},
    "reinforce-own-loop": REINFORCE | {"collect": collect_episode},
    "dqn": DQN,
    "dqn-single": DQN | {"double": False, "dueling": False, "compress_values": False},
    "dqn-prioritized": DQN | {"prioritized": True, "connectors": [FrameStack(2)]},
    "dqn-images": DQN | {"env": ImageCue},
    "dqn-masks": DQN | {"env": FewLegal},
    "r2d2": DQN | MEMORY | {"algorithm": "r2d2", "burn_in": 6},
    "sac": SAC,
    "sac-discrete": SAC | {"env": "CartPole-v1", "n_step": 1},
    "sac-prioritized": SAC | {"prioritized": True},
    "sac-own-network": SAC | {"network": small_network},
    "rnnsac": SAC | MEMORY | {"algorithm": "rnnsac", "memory": "gru"},
    "sac-demos": SAC | {"demos": 4},
    "dqn-her": DQN | {"env": Line, "her": True},
    "ppo-kl": PPO | {"desired_kl": 1e-4, "target_kl": 1e-4},
    "crossq": SAC | {"algorithm": "crossq", "critic_hidden": (8,)},
    "flashsac": SAC | {"algorithm": "flashsac", "critic_hidden": (8, 8)},
    "bc": OFFLINE | {"algorithm": "bc", "env": NestedCue, "data": 40},
    "iql": OFFLINE | {"algorithm": "iql", "env": "Pendulum-v1"},
    "distill": {"algorithm": "distill", "lr": 1e-3, "horizon": 16, "teacher": "ppo-memory"},
    "es": EVOLUTION | {"algorithm": "es", "episodes_per_candidate": 2},
    "ars": EVOLUTION | {"algorithm": "ars", "env": "Pendulum-v1", "hidden": ()},
    "pgpe": {"algorithm": "pgpe", "population": 8, "step": 0.5, "memory": "gru", "memory_size": 4},
    "agents-shared": PPO | {"env": "mpe2.simple_spread_v4:parallel_env"},
    "agents-separate": PPO | {"env": Sides, "mapping": {"same": "a", "other": "b"}},
    "agents-memory": PPO | MEMORY | {"env": Nim, "memory": "gru", "connectors": [FrameStack(2)]},
    "agents-replay": DQN | {"env": Nim, "mapping": {0: "a", 1: ["a", "b"]}},
    "league": PPO | LEAGUE,
    "resume-ppo": PPO | {"env": "Hopper-v5"},
    "resume-sac": SAC,
    "resume-league": PPO | LEAGUE,
}
_SHARED = {"env": "CartPole-v1", "envs": 6, "groups": 3, "hidden": (8,), "max_episode_steps": 40}
MODES = {name: _SHARED | settings for name, settings in _MODES.items()}


class _Interrupt(Exception):
    pass


def _interrupt_halfway(run, metrics, episodes):
    if metrics["iteration"] > ITERATIONS // 2:
        raise _Interrupt


def train(mode, folder, lr_factor=1.0):
    """Trains one mode in this process. Returns its metrics, less the timings."""
    settings = MODES[mode] | {"seed": 7, "iterations": ITERATIONS, "workers": 0, "quiet": True}
    settings["lr" if "lr" in settings else "step"] *= lr_factor
    for name in {"data", "demos"} & settings.keys():
        settings[name] = flame_rl.collect(settings["env"], None, settings[name], workers=0)
    if "teacher" in settings:
        train(settings["teacher"], teacher := Path(f"{folder}-teacher"))
        settings["teacher"] = teacher
    if mode.startswith("resume"):
        try:
            flame_rl.train(
                **settings, out=folder, checkpoint_every=1, callbacks=[_interrupt_halfway]
            )
        except _Interrupt:
            flame_rl.resume(folder, callbacks=[], workers=0, quiet=True)
    else:
        flame_rl.train(**settings, out=folder)
    return read_metrics(folder)


def read_metrics(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("modes", nargs="*", default=list(MODES))
    parser.add_argument("--lr-factor", type=float, default=1.0)
    options = parser.parse_intermixed_args()
    for name in options.modes:
        try:
            train(name, options.folder / name, options.lr_factor)
        except ValueError as error:  # An InputError, which older versions do not export.
            if not str(error).startswith(("There is no algorithm", "There is no setting")):
                raise
    print(Path(flame_rl.__file__).parent)
