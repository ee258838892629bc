"""The game, and the settings that its league is trained with."""

from pettingzoo.classic.connect_four.connect_four import raw_env

SETTINGS = {
    "steps": 1_500_000,
    "league": True,
    "envs": 128,
    "groups": 2,
    "episodes_per_iteration": 256,
    "hidden": (128, 128),
    "activation": "relu",
    "normalize_observations": False,
    "epochs": 4,
    "lr": 2e-3,
    "lam": 0.8,
    "entropy": 0.1,
}


def connect_four(render_mode=None):
    """Without PettingZoo's checking wrappers: a masked policy makes no illegal move."""
    return raw_env(render_mode)
