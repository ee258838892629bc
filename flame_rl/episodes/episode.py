"""An episode, or a piece of one, with a lookback into what came before it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.boundary import Misfit, as_reward, info_value
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.track import Index, Track
from flame_rl.errors import ContractError, InputError
from flame_runner.errors import suggest


class Episode:
    """T actions and rewards, and T + 1 observations. Everything added is copied.

    Every `get_*` and `set_*` takes an integer, a list or a slice, or None for all but the lookback.
    Index 0 is the first value after the lookback. A negative index counts from the end, or with
    `back=True` from 0 into the lookback. Given `fill`, what is out of range reads as that value.

    Args:
        info_keys: The keys of each `info` to keep. A step that lacks one reads as zeros.
    """

    def __init__(
        self,
        observation: Any,
        info: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        info_keys: Sequence[str] = ("action_mask",),
    ) -> None:
        self.seed = seed
        self.terminated = self.truncated = False
        self.start = 0
        """How many steps of the episode came before this piece."""
        self.lookback = 0
        """How many of those steps can still be read."""
        self._observations, self._actions, self._rewards = Track(), Track(), Track()
        self._extras: dict[str, Track] = {}
        self._infos: dict[str, Track] = {}
        self._info_keys = (info_keys,) if isinstance(info_keys, str) else info_keys
        self._observations.pending.append(trees.copy(observation))
        if info:
            self._add_info(info)

    def add(
        self,
        action: Any,
        observation: Any,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
        *,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Records an action and what it led to. `extras` are other outputs of the policy."""
        if self.terminated or self.truncated:
            raise ContractError(
                f"Step {self.start + len(self) + 1} was added to an episode that had ended. "
                "Stop the loop when episode.done is true."
            )
        if type(reward) is not float:
            reward = self._as_reward(reward)
        if extras or self._extras:
            self._add_extras(extras or {})
        self._actions.pending.append(action if type(action) is int else trees.copy(action))
        self._observations.pending.append(trees.copy(observation))
        self._rewards.pending.append(reward)
        if info or self._infos:
            self._add_info(info or {})
        self.terminated, self.truncated = bool(terminated), bool(truncated)

    @property
    def done(self) -> bool:
        """False for a piece that was cut before its episode ended."""
        return self.terminated or self.truncated

    @property
    def observations(self) -> Tree:
        return self.get_observations()

    @property
    def actions(self) -> Tree:
        """As the env got them."""
        return self.get_actions()

    @property
    def rewards(self) -> Array:
        return self.get_rewards()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._rewards) - self.lookback

    def get_observations(self, index: Index = None, *, back: bool = False, fill: Any = None) -> Any:
        return self._observations.get(index, self.lookback, back, fill)

    def get_actions(self, index: Index = None, *, back: bool = False, fill: Any = None) -> Any:
        return self._actions.get(index, self.lookback, back, fill)

    def get_rewards(self, index: Index = None, *, back: bool = False, fill: Any = None) -> Any:
        return self._rewards.get(index, self.lookback, back, fill)

    def get_extras(
        self, key: str, index: Index = None, *, back: bool = False, fill: Any = None
    ) -> Any:
        """An output of the policy for each action, such as "log_prob"."""
        return _named(self._extras, key, "extra").get(index, self.lookback, back, fill)

    def get_infos(
        self, key: str, index: Index = None, *, back: bool = False, fill: Any = None
    ) -> Any:
        """A kept info key for each observation."""
        return _named(self._infos, key, "kept info key").get(index, self.lookback, back, fill)

    def set_observations(self, values: Any, index: Index = None, *, back: bool = False) -> None:
        self._observations.set(values, index, self.lookback, back)

    def set_actions(self, values: Any, index: Index = None, *, back: bool = False) -> None:
        self._actions.set(values, index, self.lookback, back)

    def set_rewards(self, values: Any, index: Index = None, *, back: bool = False) -> None:
        self._rewards.set(values, index, self.lookback, back)

    def set_extras(self, key: str, values: Any, index: Index = None, *, back: bool = False) -> None:
        _named(self._extras, key, "extra").set(values, index, self.lookback, back)

    def cut(self, lookback: int = 0) -> "Episode":
        """An empty piece that goes on from here, and can read up to `lookback` earlier steps."""
        if self.done or lookback < 0:
            raise InputError("Only an episode that is not done can be cut, with a lookback >= 0.")
        return self._piece(len(self), len(self), lookback)

    def __getitem__(self, steps: slice) -> "Episode":
        """A copy of some steps, with as long a lookback. Only the last step has the ending."""
        if not isinstance(steps, slice) or steps.step not in (None, 1):
            raise TypeError(f"Slice an episode as [start:stop], not [{steps}]; or use get_*().")
        start, stop, _ = steps.indices(len(self))
        return self._piece(start, max(start, stop), self.lookback)

    def concatenate(self, later: "Episode") -> "Episode":
        """A new episode of this piece and the one that goes on from it."""
        last, first = self.get_observations(-1), later.get_observations(0)
        meet = all(trees.leaves(trees.tree_map(np.array_equal, last, first)))
        if self.done or not meet or later.start != self.start + len(self):
            raise InputError(f"{later} does not go on from {self}: they must meet at one step.")
        joined = self[:]
        for step in range(len(later)):
            joined.add(
                later.get_actions(step),
                later.get_observations(step + 1),
                later.get_rewards(step),
                info={key: later.get_infos(key, step + 1) for key in later._infos},
                extras={key: later.get_extras(key, step) for key in later._extras},
            )
        joined.terminated, joined.truncated = later.terminated, later.truncated
        return joined

    def __repr__(self) -> str:
        ending = "terminated" if self.terminated else "truncated" if self.truncated else "not done"
        start = f" from step {self.start}" if self.start else ""
        return f"<Episode of {len(self)} steps{start}, return {self.rewards.sum():g}, {ending}>"

    @classmethod
    def _of(cls, table: dict[str, Tree], first: int, last: int, lookback: int) -> "Episode":
        """A view of a batch's rows from `first` to the final observation at `last`."""

        def track(column: Tree, stop: int) -> Track:
            return Track(trees.take(column, slice(first, stop)), stop - first)

        episode = cls(0, info_keys=tuple(table["infos"]))
        episode.lookback = lookback
        episode._observations = track(table["observations"], last + 1)
        episode._actions = track(table["actions"], last)
        episode._rewards = track(table["rewards"], last)
        episode._extras = {key: track(column, last) for key, column in table["extras"].items()}
        episode._infos = {key: track(column, last + 1) for key, column in table["infos"].items()}
        return episode

    def _piece(self, start: int, stop: int, lookback: int) -> "Episode":
        piece = Episode(0, seed=self.seed, info_keys=self._info_keys)
        piece.start, piece.lookback = self.start + start, min(lookback, self.lookback + start)
        first, last = self.lookback + start - piece.lookback, self.lookback + stop
        piece._observations = self._observations.part(first, last + 1)
        piece._actions = self._actions.part(first, last)
        piece._rewards = self._rewards.part(first, last)
        piece._extras = {key: track.part(first, last) for key, track in self._extras.items()}
        piece._infos = {key: track.part(first, last + 1) for key, track in self._infos.items()}
        if stop == len(self):
            piece.terminated, piece.truncated = self.terminated, self.truncated
        return piece

    def _as_reward(self, reward: Any) -> float:
        try:
            return float(reward) if isinstance(reward, float) else as_reward(reward)
        except Misfit as misfit:
            raise ContractError(
                f"At step {self.start + len(self) + 1}, {misfit}. The order is "
                "add(action, observation, reward, terminated, truncated)."
            ) from None

    def _add_extras(self, extras: Mapping[str, Any]) -> None:
        if len(self._rewards) and extras.keys() != self._extras.keys():
            raise ContractError(
                f"Step {self.start + len(self) + 1} has the extras {sorted(extras)}, but earlier "
                f"steps have {sorted(self._extras)}. Give the same ones at every step."
            )
        for key, value in extras.items():
            self._extras.setdefault(key, Track()).pending.append(trees.copy(value))

    def _add_info(self, info: Mapping[str, Any]) -> None:
        for key in self._info_keys:
            if key in info:
                value = info_value(info[key])
                track = self._infos.setdefault(key, Track())
                earlier = len(self._observations) - 1 - len(track)
                track.pending += [np.zeros_like(value)] * earlier + [value]
            elif track := self._infos.get(key, Track()):
                track.pending.append(np.zeros_like(track.array()[0]))


def _named(tracks: dict[str, Track], key: str, kind: str) -> Track:
    if key not in tracks:
        hint = suggest(key, tracks) if tracks else "It has none."
        raise KeyError(f"This episode has no {kind} {key!r}. {hint}")
    return tracks[key]
