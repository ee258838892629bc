"""`atari:GAME`: one game on ale-py's emulator, played as Stable-Baselines3's AtariWrapper plays it.

Frames come singly, and the policy's FrameStack joins them.
"""

import math
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec

from flame_rl.envs.wrappers import layers_of
from flame_rl.errors import InputError
from flame_rl.spaces import Array
from flame_sdk.internal import suggest

LONGEST_GAME = 27_000
"""Steps: half an hour of play."""
_FOR_TWO_PLAYERS = ("combat", "joust", "maze_craze", "warlords")
_FRAMES_A_STEP, _SIDE = 4, 84
_LUMA = np.array([299, 587, 114], np.float64)
"""The thousandths of red, green and blue in grey."""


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
        end_at_lost_life: Whether learning takes a lost life for the end of an episode, and the
            next life is started as a game is.
        protocol: "ale-py" plays as ale-py's vector env does, as runs from before 0.2 did.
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
        protocol: Literal["sb3", "ale-py"] = "sb3",
        render_mode: str | None = None,
    ) -> None:
        if not 0 <= repeat_action_probability <= 1 or noop_max < 0:
            raise InputError("repeat_action_probability is from 0 to 1, and noop_max is 0 or more.")
        rules = game, repeat_action_probability, full_action_space, noop_max
        self._console: _Emulator | _VectorEnvOfOne
        if protocol == "sb3":
            self._console = _Emulator(*rules, starts_lives=end_at_lost_life)
        elif protocol == "ale-py":
            self._console = _VectorEnvOfOne(*rules, draws=bool(render_mode))
        else:
            raise InputError(f'An Atari protocol is "sb3" or "ale-py", not {protocol!r}.')
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(self._console.action_count)
        self.connectors = [f"FrameStack({frames!r})"]
        """Those that a policy for it has by default."""
        if clip_rewards:
            self.connectors.append("ClipRewards()")
        if end_at_lost_life:
            self.connectors.append("EndAtLostLife()")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed % 2**31
        return self._console.reset(seed), {"lives": self._console.lives}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return *self._console.step(int(action)), {"lives": self._console.lives}

    def render(self) -> Any:
        return self._console.screen() if self.render_mode else None

    def close(self) -> None:
        self._console.close()


class _Emulator:
    """A game under Stable-Baselines3's protocol.

    Args:
        starts_lives: Whether a lost life is followed by the steps that start the next.
    """

    def __init__(
        self, game: str, stickiness: float, all_actions: bool, noop_max: int, starts_lives: bool
    ) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._ale = ale = ALEInterface()
        self._rom, self._noop_max = str(roms.get_rom_path(game)), noop_max
        self._starts_lives = starts_lives
        ale.setFloat("repeat_action_probability", stickiness)
        ale.setInt("max_num_frames_per_episode", _FRAMES_A_STEP * LONGEST_GAME)
        ale.loadROM(self._rom)
        self._actions = ale.getLegalActionSet() if all_actions else ale.getMinimalActionSet()
        self.action_count = len(self._actions)
        self._start_actions = self._actions[1:3] if Action.FIRE in self._actions else []
        """FIRE and the action after it, since some games wait for that one."""
        height, width = ale.getScreenDims()
        self._screens = np.zeros((2, height, width, 3), np.uint8)
        self._shrink = _Shrinker(height, width)
        self._unpaid = 0.0
        """The score that no step has given as its reward yet."""

    @property
    def lives(self) -> int:
        return self._ale.lives()

    def reset(self, seed: int) -> Array:
        ale = self._ale
        ale.setInt("random_seed", seed)
        ale.loadROM(self._rom)  # Only this takes the seed, and forgets all of the last game.
        ale.reset_game()
        self._unpaid = 0.0
        noops = np.random.default_rng(seed).integers(self._noop_max) + 1 if self._noop_max else 0
        for _ in range(noops):
            self._unpaid += ale.act(Action.NOOP)
            if ale.game_over():
                ale.reset_game()
                self._unpaid = 0.0
        self._screens[:] = ale.getScreenRGB()
        for action in self._start_actions:
            self._play(action)
        return self._frame()

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        lives = self.lives
        self._play(self._actions[action])
        if self._starts_lives and 0 < self.lives < lives:
            for each in (Action.NOOP, *self._start_actions):
                self._play(each)
        reward, self._unpaid = self._unpaid, 0.0
        terminated = self._ale.game_over(with_truncation=False)
        return self._frame(), reward, terminated, self._ale.game_truncated() and not terminated

    def screen(self) -> Array:
        return self._ale.getScreenRGB()

    def close(self) -> None:
        """It holds nothing but memory."""

    def _play(self, action: Action) -> None:
        """The frames of one step, of which the last two are kept. A game that is over stays so."""
        for left in reversed(range(_FRAMES_A_STEP)):
            self._unpaid += self._ale.act(action)
            if left < len(self._screens):
                self._ale.getScreenRGB(self._screens[left])

    def _frame(self) -> Array:
        return self._shrink(np.maximum(*self._screens))


class _Shrinker:
    """Turns a colour screen into a grey frame, each of whose pixels is the mean of an area.

    Every sum is a whole number that its float holds exactly, so all machines agree on it. The
    products are stacks of small ones, since BLAS would start threads for a large one.
    """

    def __init__(self, height: int, width: int) -> None:
        shares = _overlaps(height, _SIDE)
        most = int(np.count_nonzero(shares, axis=1).max())
        self._rows = np.argsort(-shares, axis=1)[:, :most]
        """[84, most]: the screen's rows that each of the frame's covers."""
        self._row_shares = np.take_along_axis(shares, self._rows, 1)[:, None].astype(np.float32)
        blocks = math.gcd(width, _SIDE)  # The columns' overlaps repeat this many times.
        self._column_shares = _overlaps(width // blocks, _SIDE // blocks).T.copy()
        self._total = int(_LUMA.sum()) * height * (width // blocks)

    def __call__(self, screen: Array) -> Array:
        covered = screen.reshape(len(screen), -1)[self._rows].astype(np.float32)
        rows = (self._row_shares @ covered).reshape(_SIDE, -1, 3)
        grey = (rows.astype(np.float64) @ _LUMA).reshape(_SIDE, -1, len(self._column_shares))
        means = grey @ self._column_shares / self._total
        return np.asarray(np.rint(means), np.uint8).reshape(_SIDE, _SIDE)


def _overlaps(pixels: int, cells: int) -> Array:
    """[cells, pixels]: how much of each pixel each cell covers, when both fill one line. A pixel is
    `cells` long, so these are whole numbers, and each row sums to `pixels`."""
    cell_edges, pixel_edges = np.arange(cells + 1)[:, None] * pixels, np.arange(pixels + 1) * cells
    starts = np.maximum(cell_edges[:-1], pixel_edges[:-1])
    ends = np.minimum(cell_edges[1:], pixel_edges[1:])
    return np.asarray(np.maximum(ends - starts, 0), np.float64)


class _VectorEnvOfOne:
    """A game under the protocol of ale-py's vector env, which presses FIRE before its no-ops."""

    def __init__(
        self, game: str, stickiness: float, all_actions: bool, noop_max: int, draws: bool
    ) -> None:
        how: dict[str, Any] = {"num_threads": 1, "stack_num": 1, "reward_clipping": False}
        how |= {"repeat_action_probability": stickiness, "noop_max": noop_max}
        how |= {"full_action_space": all_actions}
        self._games = [AtariVectorEnv(game, 1, **how)]
        if draws:  # It cannot, so a second game plays along and observes the whole screen.
            how |= {"img_height": 210, "img_width": 160, "grayscale": False, "maxpool": False}
            self._games.append(AtariVectorEnv(game, 1, **how))
        self.action_count = len(self._games[0].ale.get_action_set())
        self._results: list[Any] = []

    @property
    def lives(self) -> int:
        return int(self._results[0][-1]["lives"][0])

    def reset(self, seed: int) -> Array:
        self._results = [game.reset(seed=seed) for game in self._games]
        return np.asarray(self._results[0][0][0, 0])

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        self._results = [game.step(np.full(1, action, np.int64)) for game in self._games]
        frames, rewards, terminated, truncated, _ = self._results[0]
        return frames[0, 0], float(rewards[0]), bool(terminated[0]), bool(truncated[0])

    def screen(self) -> Array:
        return np.asarray(self._results[1][0][0, 0])

    def close(self) -> None:
        self._games = []  # Their threads end with them.


def connectors_of(env: Any) -> tuple[str, ...]:
    """Less FrameStack, if a wrapper does that."""
    is_stacked = any("FrameStack" in type(layer).__name__ for layer in layers_of(env))
    return tuple(env.unwrapped.connectors[is_stacked:])
