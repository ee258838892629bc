"""Training runs that take a fraction of a second, user code for them, and what they leave."""

import json
import os
import signal
from pathlib import Path

import safetensors.numpy

import flame_rl
from faulty_envs import Match

TINY = {"envs": 4, "groups": 2, "horizon": 8, "hidden": (8,), "epochs": 2, "minibatch": 16}
TINY_FLAGS = [
    *(f"--set={key}={value}" for key, value in TINY.items()),
    "--workers=0",
]


def arguments(env=Match, **changes):
    """For `train`: four iterations of PPO in this process, with episodes that span iterations."""
    placement = {} if "runner" in changes else {"workers": 0}
    base = {"algorithm": "ppo", "env": env, "iterations": 4, "out": "run", "quiet": True}
    return base | TINY | placement | changes


def train(env=Match, **changes):
    return flame_rl.train(**arguments(env, **changes))


def resume(folder="run", **changes):
    return flame_rl.resume(folder, **{"workers": 0, "quiet": True} | changes)


def tensors(folder, name="policy.safetensors"):
    stored = safetensors.numpy.load_file(Path(folder, name))
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in stored.items()}


def rows(folder):
    """The metrics, times aside."""
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if "seconds" not in k} for line in lines]


def outcome(folder):
    return tensors(folder), rows(folder)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checkpoints(folder="run"):
    return sorted(int(path.stem) for path in Path(folder).glob("checkpoints/0*.safetensors"))


def after(iteration, action):
    """A callback that calls `action()` at the end of one iteration."""

    def callback(run, metrics, episodes):
        if metrics["iteration"] == iteration:
            action()

    return callback


def signal_after(iteration, number=signal.SIGKILL):
    return after(iteration, lambda: os.kill(os.getpid(), number))


def collect_episode(env, policy, seed):
    obs, _ = env.reset(seed=seed)
    episode = flame_rl.Episode(obs)
    while not episode.done:
        action = policy.act(obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        episode.add(action, obs, reward, terminated, truncated)
    return episode


def curriculum(run, metrics, episodes):
    """Raises the level for every 40 of reward. A call that is lost or made twice shows in it."""
    run.state["earned"] = run.state.get("earned", 0) + sum(e.rewards.sum() for e in episodes)
    if run.state["earned"] >= 40:
        run.state["earned"] = 0
        run.call_envs("raise_level", by=1)
    metrics["level"] = max(episode.observations[-1, 2] for episode in episodes)
