"""An episode, or a piece of one, with a lookback into what came before it."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flame_rl.errors import ContractError, InputError
from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.checks import InvalidValue, as_reward
from flame_rl.spaces.infos import info_value
from flame_sdk.internal import suggest

Index = int | np.integer[Any] | Sequence[int] | Array | slice | None


class LookbackBuffer:
    """Values are appended to `pending`, and become arrays when they are first read."""

    __slots__ = ("_settled", "_size", "pending")

    def __init__(self, settled: Tree = None, size: int = 0) -> None:
        self._settled = settled
        self._size = size
        self.pending: list[Tree] = []

    def __len__(self) -> int:
        return self._size + len(self.pending)

    def array(self) -> Tree:
        """All values, lookback included."""
        if pending := self.pending:
            if isinstance(pending[0], dict | tuple):
                new = trees.tree_map(lambda *values: np.array(values), *pending)
            else:
                new = np.array(pending)
            self._settled = trees.concatenate([self._settled, new]) if self._size else new
            self._size += len(pending)
            pending.clear()
        return np.zeros(0) if self._settled is None else self._settled

    def as_given(self, position: int) -> Tree:
        """One value, lookback included. This works even where the values do not stack."""
        if position < self._size:
            return trees.take(self._settled, position)
        return self.pending[position - self._size]

    def part(self, start: int, stop: int) -> "LookbackBuffer":
        return LookbackBuffer(
            trees.copy(trees.take(self.array(), slice(start, stop))), stop - start
        )

    def get(self, index: Index, lookback: int, back: bool, fill: Any) -> Tree:
        values = self.array()
        if index is None:
            return trees.take(values, slice(lookback, None))
        if fill is None and isinstance(index, slice):
            span = self._span(index, lookback, back)
            # As a list clips them, but a negative end lies before the start.
            start, stop = (at if at >= 0 else -len(self) - 1 for at in (span.start, span.stop))
            return trees.copy(trees.take(values, slice(start, stop, span.step)))
        positions = self._positions(index, lookback, back)
        inside = (positions >= 0) & (positions < len(self))
        if inside.all():
            return trees.take(values, positions)
        if fill is None:
            raise self._out_of_range(index, lookback)

        def filled(leaf: Array) -> Array:
            with np.errstate(invalid="ignore"):
                fits = leaf.dtype.kind == "f" or (np.asarray(fill).astype(leaf.dtype) == fill).all()
            dtype = leaf.dtype if fits else np.result_type(leaf, np.asarray(fill).dtype)
            result = np.full(positions.shape + leaf.shape[1:], fill, dtype)
            result[inside] = leaf[positions[inside]]
            return result[()]

        return trees.tree_map(filled, values)

    def set(self, new: Tree, index: Index, lookback: int, back: bool) -> None:
        index = slice(None) if index is None else index
        if isinstance(index, slice) and len(self._span(index, lookback, back)) > len(self):
            raise self._out_of_range(index, lookback)
        positions = self._positions(index, lookback, back)
        if ((positions < 0) | (positions >= len(self))).any():
            raise self._out_of_range(index, lookback)

        def checked(leaf: Array, value: Any) -> Array:
            array, shape = np.asarray(value), positions.shape + leaf.shape[1:]
            if array.shape != shape and (array.size or positions.size):
                raise ValueError(f"Expected values of shape {shape}, not {array.shape}.")
            if leaf.dtype.kind != "f" and (array.astype(leaf.dtype) != array).any():
                raise ValueError(f"This field is {leaf.dtype}, which cannot hold {value!r:.60}.")
            return array.reshape(shape)

        trees.put(self.array(), positions, trees.tree_map(checked, self.array(), new))

    def _span(self, index: slice, lookback: int, back: bool) -> range:
        def place(at: Any, otherwise: int) -> int:
            if at is None:
                return otherwise
            return operator.index(at) + (lookback if at >= 0 or back else len(self))

        step = 1 if index.step is None else operator.index(index.step)
        start, stop = (lookback, len(self)) if step > 0 else (len(self) - 1, lookback - 1)
        return range(place(index.start, start), place(index.stop, stop), step)

    def _positions(self, index: Index, lookback: int, back: bool) -> Array:
        if isinstance(index, slice):
            span = self._span(index, lookback, back)
            return np.arange(span.start, span.stop, span.step)
        indices = np.asarray(index)
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"Index with an integer, a list of them or a slice, not {index!r}.")
        indices = indices.astype(np.int64)
        return np.asarray(indices + np.where((indices >= 0) | back, lookback, len(self)))

    def _out_of_range(self, index: Index, lookback: int) -> IndexError:
        return IndexError(
            f"{index} is out of range for {len(self) - lookback} values after a lookback of "
            f"{lookback}."
        )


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
        self._observations = LookbackBuffer()
        self._actions = LookbackBuffer()
        self._rewards = LookbackBuffer()
        self._extras: dict[str, LookbackBuffer] = {}
        self._infos: dict[str, LookbackBuffer] = {}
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
        """An empty piece that continues from here, and can read up to `lookback` earlier steps."""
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
        """A new episode of this piece and the one that continues from it."""
        last, first = self.get_observations(-1), later.get_observations(0)
        meet = all(trees.leaves(trees.tree_map(np.array_equal, last, first)))
        if self.done or not meet or later.start != self.start + len(self):
            raise InputError(f"{later} does not continue from {self}: they must meet at one step.")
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

        def track(column: Tree, stop: int) -> LookbackBuffer:
            return LookbackBuffer(trees.take(column, slice(first, stop)), stop - first)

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
        except InvalidValue as invalid:
            raise ContractError(
                f"At step {self.start + len(self) + 1}, {invalid}. The order is "
                "add(action, observation, reward, terminated, truncated)."
            ) from None

    def _add_extras(self, extras: Mapping[str, Any]) -> None:
        if len(self._rewards) and extras.keys() != self._extras.keys():
            raise ContractError(
                f"Step {self.start + len(self) + 1} has the extras {sorted(extras)}, but earlier "
                f"steps have {sorted(self._extras)}. Give the same ones at every step."
            )
        for key, value in extras.items():
            self._extras.setdefault(key, LookbackBuffer()).pending.append(trees.copy(value))

    def _add_info(self, info: Mapping[str, Any]) -> None:
        for key in self._info_keys:
            if key in info:
                value = info_value(info[key])
                track = self._infos.setdefault(key, LookbackBuffer())
                earlier = len(self._observations) - 1 - len(track)
                track.pending += [np.zeros_like(value)] * earlier + [value]
            elif track := self._infos.get(key, LookbackBuffer()):
                track.pending.append(np.zeros_like(track.array()[0]))


def _named(tracks: dict[str, LookbackBuffer], key: str, kind: str) -> LookbackBuffer:
    if key not in tracks:
        hint = suggest(key, tracks) if tracks else "It has none."
        raise KeyError(f"This episode has no {kind} {key!r}. {hint}")
    return tracks[key]
