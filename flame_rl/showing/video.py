"""Films one episode of a policy, with no screen."""

import copy
import importlib.util
import itertools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl import extras
from flame_rl.algorithms.settings import Settings
from flame_rl.envs import factory as factories
from flame_rl.envs.factory import EnvFactory
from flame_rl.envs.games import as_game
from flame_rl.envs.trees import Array
from flame_rl.errors import InputError
from flame_rl.rollout.policy import Policy
from flame_rl.seeding import EpisodeSeeds, Purpose
from flame_rl.showing import rendering
from flame_rl.showing.outputs import check_name, output_file
from flame_rl.training.parsing import parse_settings
from flame_rl.training.playing import ENV_SETTINGS

LONGEST = 1000
"""Steps that are filmed."""
_GIF_RATE, _GIF_WIDTH = 25, 400
_KINDS = (".mp4", ".gif")
_NO_DRAWING = "disable"


def prepare(env: str, path: Path) -> None:
    """Call it before anything imports MuJoCo, which then reads how it is to draw."""
    check_name(path, *_KINDS)
    extras.require(
        "video", "A video", "imageio", *["imageio_ffmpeg"] * (path.suffix.lower() != ".gif")
    )
    if factories.brax_task(env):
        raise InputError("A Brax env draws no frames. Leave --video out.")
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    if importlib.util.find_spec("mujoco") and _may_use_mujoco(env):
        working = (name for name in rendering.backends() if not rendering.fault(name))
        os.environ["MUJOCO_GL"] = next(working, _NO_DRAWING)


def film(
    players: Policy | Mapping[str, Policy],
    env: str,
    path: Path,
    settings: Mapping[str, Any],
    seed: int,
    deterministic: bool,
) -> int:
    """The first episode that `evaluate` plays with this seed. Returns how many steps it shows."""
    is_gif = path.suffix.lower() == ".gif"
    with output_file(path, *_KINDS) as draft:
        given = {name: value for name, value in settings.items() if name in ENV_SETTINGS}
        parsed = Settings(**parse_settings(Settings, given))
        live = _open(env, parsed.env_kwargs)
        try:
            (seed,) = EpisodeSeeds(seed, Purpose.EVALUATION, range(1)).take(1)
            play = _play_many if isinstance(players, Mapping) else _play_one
            most = min(parsed.max_episode_steps or LONGEST, LONGEST)
            moments = itertools.islice(play(live, players, seed, deterministic), most + 1)
            rate = getattr(live, "metadata", {}).get("render_fps") or 30
            return _write(draft, (_frame(live, env) for _ in moments), rate, is_gif) - 1
        finally:
            factories.close(live)


def _open(env: str, kwargs: Mapping[str, Any]) -> Any:
    try:
        factory = EnvFactory(env, {**kwargs, "render_mode": "rgb_array"})
    except InputError:  # It takes no render_mode, and may draw all the same.
        factory = EnvFactory(env, kwargs)
    live = factory(many_agents=True)
    if os.environ.get("MUJOCO_GL") == _NO_DRAWING and "mujoco" in sys.modules:
        factories.close(live)
        raise InputError(f"MuJoCo cannot draw on this machine. {rendering.INSTALL}")
    return live


def _may_use_mujoco(env: str) -> bool:
    spec = None if ":" in env else EnvFactory(env).spec
    return not spec or "mujoco" in str(spec.entry_point)


def _play_one(env: Any, policy: Any, seed: int, deterministic: bool) -> Iterator[None]:
    policy.reset(seed)
    (observation, info), reward, done = env.reset(seed=seed), 0.0, False
    yield
    while not done:
        action = policy.act(observation, deterministic, info, reward=reward)
        observation, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        yield


def _play_many(env: Any, players: Any, seed: int, deterministic: bool) -> Iterator[None]:
    game, earned = as_game(env), dict.fromkeys(players, 0.0)
    own = {agent: copy.copy(policy) for agent, policy in players.items()}  # A past for each.
    for number, policy in enumerate(own.values()):
        policy.reset(seed + number)
    game.reset(seed)
    yield
    while env.agents:
        actions = {}
        for agent, (observation, info) in game.waiting.items():
            is_certain = deterministic and own[agent]._blueprint.network.head != "uniform"
            actions[agent] = own[agent].act(observation, is_certain, info, reward=earned[agent])
            earned[agent] = 0.0
        for agent, reward in game.step(actions).items():
            earned[str(agent)] += reward
        yield


def _frame(env: Any, name: str) -> Array:
    from gymnasium.error import DependencyNotInstalled

    try:
        frame = env.render()
    except DependencyNotInstalled as error:
        extras.require("video", f"Drawing {name}", "pygame")
        raise InputError(f"{name} cannot be drawn: {error}") from None
    except NotImplementedError:
        frame = None
    if not (isinstance(frame, np.ndarray) and frame.shape[2:] in ((3,), (4,))):
        raise InputError(
            f'{name} draws no frames. Have it take render_mode="rgb_array", and return an array '
            "[height, width, 3] from render()."
        )
    scale = 255 if frame.dtype.kind == "f" and frame.max() <= 1 else 1
    return np.asarray((frame[..., :3] * scale).clip(0, 255), np.uint8)


def _write(path: Path, frames: Iterator[Array], rate: float, is_gif: bool) -> int:
    """A GIF is held whole in memory, and viewers slow a fast one down, so it is thinned."""
    import imageio.v2 as imageio

    every = math.ceil(rate / _GIF_RATE) if is_gif else 1
    how: Any = {"duration": 1000 * every / rate, "loop": 0}
    if not is_gif:
        how = {"fps": rate, "macro_block_size": 1}
    count, shapes = 0, set[tuple[int, ...]]()
    with imageio.get_writer(path, **how) as writer:
        for count, frame in enumerate(frames, 1):
            if len(shapes := shapes | {frame.shape}) > 1:
                raise InputError(f"The frames change size at step {count - 1}. Draw all alike.")
            stride = math.ceil(frame.shape[1] / _GIF_WIDTH) if is_gif else 1
            height, width = (size - size % 2 for size in frame.shape[:2])  # As H.264 needs.
            if (count - 1) % every == 0:
                writer.append_data(frame[:height:stride, :width:stride].copy())
    return count
