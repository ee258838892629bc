"""`atari:GAME`: one game in ale-py's vector env, which does the standard preprocessing in C++.

Each slot has a vector env of one game. That steps as fast as one of many, and unlike it can be
stepped, seeded and replayed alone. Frames come singly, and the policy's FrameStack joins them.
"""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec

from flame_rl.envs.wrappers import layers_of
from flame_rl.errors import InputError
from flame_sdk.internal import suggest

LONGEST_GAME = 27_000
"""Steps: half an hour of play."""
_FOR_TWO_PLAYERS = ("combat", "joust", "maze_craze", "warlords")
_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False, "maxpool": False}


def registration_of(name: str) -> EnvSpec:
    """`name` may be written as `ms_pacman` or `MsPacman`."""
    known = {game.replace("_", ""): game for game in roms.get_all_rom_ids()}
    if not (game := known.get("".join(filter(str.isalnum, name.lower())))):
        raise InputError(
            f"There is no Atari game {name!r}. {suggest(name.lower(), known.values())}"
        )
    if game in _FOR_TWO_PLAYERS:  # To load one ends the process.
        raise InputError(
            f"{game} needs two players, and ale-py plays only one. Choose another game."
        )
    path = f"{__name__}:{AtariGame.__name__}"
    return EnvSpec(f"atari-{game}", path, max_episode_steps=LONGEST_GAME, kwargs={"game": game})


class AtariGame(gymnasium.Env):
    """An episode is a whole game, rewards are its score, and `info` has the lives that are left.

    Args:
        frames: How many the policy sees.
        clip_rewards: Whether learning sees rewards of -1 to 1.
        end_at_lost_life: Whether learning takes a lost life for the end of an episode.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 15}  # type: ignore[misc]

    def __init__(
        self,
        game: str,
        *,
        repeat_action_probability: float = 0.0,
        full_action_space: bool = False,
        noop_max: int = 30,
        frames: int = 4,
        clip_rewards: bool = True,
        end_at_lost_life: bool = True,
        render_mode: str | None = None,
    ) -> None:
        if not 0 <= repeat_action_probability <= 1 or noop_max < 0:
            raise InputError("repeat_action_probability is from 0 to 1, and noop_max is 0 or more.")
        how: Any = {"num_threads": 1, "stack_num": 1, "reward_clipping": False}
        how |= {"repeat_action_probability": repeat_action_probability, "noop_max": noop_max}
        how |= {"full_action_space": full_action_space}
        self._games = [AtariVectorEnv(game, 1, **how)]
        if render_mode:  # It cannot draw, so a twin plays along and observes the whole screen.
            self._games.append(AtariVectorEnv(game, 1, **how | _SCREEN))
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
        self.action_space = self._games[0].single_action_space
        self.connectors = [f"FrameStack({frames!r})"]
        """Those that a policy for it has by default."""
        if clip_rewards:
            self.connectors.append("ClipRewards()")
        if end_at_lost_life:
            self.connectors.append("EndAtLostLife()")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed % 2**31
        self._results: list[Any] = [game.reset(seed=seed) for game in self._games]
        frames, info = self._results[0]
        return frames[0, 0], {"lives": int(info["lives"][0])}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._results = [game.step(np.full(1, action, np.int64)) for game in self._games]
        frames, rewards, terminated, truncated, info = self._results[0]
        lives = {"lives": int(info["lives"][0])}
        return frames[0, 0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), lives

    def render(self) -> Any:
        return self._results[1][0][0, 0] if self.render_mode else None

    def close(self) -> None:
        self._games = []  # Their threads end with them.


def connectors_of(env: Any) -> tuple[str, ...]:
    """Less FrameStack, if a wrapper does that."""
    is_stacked = any("FrameStack" in type(layer).__name__ for layer in layers_of(env))
    return tuple(env.unwrapped.connectors[is_stacked:])
