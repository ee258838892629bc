"""Records a video of one episode of a policy, with no screen."""

import functools
import importlib.util
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.envs.games import Game
from flame_rl.envs.spec import EnvSpec, close_env, is_atari, is_brax
from flame_rl.errors import InputError
from flame_rl.naming.imports import require_extra
from flame_rl.seeding import Purpose
from flame_rl.spaces import Array
from flame_rl.storage.files import check_name, output_file
from flame_rl.training.evaluation import play
from flame_rl.training.parsing import parse
from flame_rl.viz import rendering

LONGEST = 1000
"""Steps that are recorded."""
_GIF_RATE, _GIF_WIDTH = 25, 400
_KINDS = (".mp4", ".gif")
_NO_DRAWING = "disable"
_KEPT_SETTINGS = ("info_keys", "step_timeout", "env_retries")


def prepare(env: str, path: Path) -> None:
    """Call it before anything imports MuJoCo, which then reads how it is to draw."""
    check_name(path, *_KINDS)
    encoders = [] if path.suffix.lower() == ".gif" else ["imageio_ffmpeg"]
    require_extra("video", "A video", "imageio", *encoders)
    if is_brax(env):
        raise InputError("A Brax env draws no frames. Leave --video out.")
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    if importlib.util.find_spec("mujoco") and _may_use_mujoco(env):
        working = (name for name in rendering.backends() if not rendering.fault(name))
        os.environ["MUJOCO_GL"] = next(working, _NO_DRAWING)


def record(
    players: Any, env: str, path: Path, settings: Mapping[str, Any], seed: int, deterministic: bool
) -> int:
    """Records the first episode that `evaluate` plays with this seed. Returns its length."""
    limit = parse("max_episode_steps", settings.get("max_episode_steps", 0), int)
    least = 0 if settings.get("keep_time_limits") else limit
    kwargs = parse("env_kwargs", settings.get("env_kwargs"), dict)
    engine = settings.get("engine")
    if engine == "vector" or (
        engine == "device" and EnvSpec(env, kwargs, engine=engine).is_foreign
    ):
        raise InputError("A video needs a single env. Give one with --env, and --set engine=auto.")
    wrappers = settings.get("wrappers", ())
    keeps = parse("keep_normalizers", settings.get("keep_normalizers", False), bool)
    how: Any = {"least_limit": least, "keep_normalizers": keeps}
    try:
        spec = EnvSpec(env, {**kwargs, "render_mode": "rgb_array"}, wrappers, **how)
    except InputError:  # It takes no render_mode, and may draw all the same.
        spec = EnvSpec(env, kwargs, wrappers, **how)
    with output_file(path, *_KINDS) as draft:
        recorded = functools.partial(FrameRecorder, spec, draft)
        given = {key: settings[key] for key in _KEPT_SETTINGS if key in settings}
        given |= {"max_episode_steps": min(limit or LONGEST, LONGEST), "keep_time_limits": True}
        given |= {"keep_normalizers": True}
        how = {"deterministic": deterministic, "returns_only": True}
        (result,) = play(
            recorded, players, 1, seed, Purpose.EVALUATION, {"workers": 0}, given, **how
        )
        if result.cut.any():
            raise InputError(f"{env} failed during the video's episode. Try another --seed.")
    return result.steps


class FrameRecorder:
    """Wraps an env or a game, and writes a frame at each step. A reset starts the video afresh."""

    def __init__(self, spec: EnvSpec, path: Path) -> None:
        self._name, self._path, self._env = spec.name, path, spec.make()
        self._drawn = self._env.env if isinstance(self._env, Game) else self._env
        self._writer: Any = None
        if os.environ.get("MUJOCO_GL") == _NO_DRAWING and "mujoco" in sys.modules:
            self.close()
            raise InputError(f"MuJoCo cannot draw on this machine. {rendering.INSTALL}")

    def reset(self, **arguments: Any) -> Any:
        """A GIF is held whole in memory, and viewers slow a fast one down, so it is thinned."""
        import imageio.v2 as imageio

        result = self._env.reset(**arguments)
        fps = getattr(self._drawn, "metadata", {}).get("render_fps") or 30
        self._is_gif = self._path.suffix == ".gif"
        self._every, self._count = math.ceil(fps / _GIF_RATE) if self._is_gif else 1, 0
        how: Any = {"duration": 1000 * self._every / fps, "loop": 0}
        how = how if self._is_gif else {"fps": fps, "macro_block_size": 1}
        self._shape = _frame(self._drawn, self._name).shape
        self._writer = imageio.get_writer(self._path, **how)
        return self._with_frame(result)

    def step(self, action: Any) -> Any:
        return self._with_frame(self._env.step(action))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        close_env(self._env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def _with_frame(self, result: Any) -> Any:
        if (frame := _frame(self._drawn, self._name)).shape != self._shape:
            raise InputError(f"The frames change size at step {self._count}. Draw all alike.")
        stride = math.ceil(frame.shape[1] / _GIF_WIDTH) if self._is_gif else 1
        height, width = (size - size % 2 for size in frame.shape[:2])  # As H.264 needs.
        if self._count % self._every == 0:
            self._writer.append_data(frame[:height:stride, :width:stride].copy())
        self._count += 1
        return result


def _may_use_mujoco(env: str) -> bool:
    return (":" in env and not is_atari(env)) or "mujoco" in EnvSpec(env).entry_point


def _frame(env: Any, name: str) -> Array:
    from gymnasium.error import DependencyNotInstalled

    try:
        frame = env.render()
    except DependencyNotInstalled as error:
        require_extra("video", f"Drawing {name}", "pygame")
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
