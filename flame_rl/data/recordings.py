"""Recorded episodes from any source, checked against an env's spaces and joined as one Batch."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from flame_rl.data.batch import Batch
from flame_rl.data.episode import Episode
from flame_rl.errors import InputError
from flame_rl.spaces import Array, Space, Tree, as_tree, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, check_finite

_ROUNDING = 1e-5
"""How far past its bound an action may be, as a share of the bound's size or of 1."""
_REWARDS = spaces.Box(-np.inf, np.inf, (), np.float64)
_REMEDY = "Record the data on this env, with the same env_kwargs and wrappers."


class Recording(NamedTuple):
    """One episode's arrays, as yet unchecked. `place` is how a message names it."""

    place: str
    observations: Tree
    actions: Tree
    rewards: Array
    infos: dict[str, Array]
    terminated: bool
    truncated: bool
    seed: int | None
    start: int = 0

    @classmethod
    def of(cls, episode: Episode, place: str) -> "Recording":
        columns: list[Any] = []
        for name in ("observations", "actions", "rewards", "infos"):
            try:
                columns.append(_infos(episode) if name == "infos" else getattr(episode, name))
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f"In {place}, the {name} differ in shape or keys. Give each the same form."
                ) from None
        ending = episode.terminated, episode.truncated
        observations, actions, rewards, infos = columns
        return cls(
            place, observations, actions, rewards, infos, *ending, episode.seed, episode.start
        )


class RecordingChecker:
    """Turns recordings into batches of one episode, in the dtypes of an env's spaces."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._spaces = {"observations": observation_space, "actions": action_space}
        self._checkers = {name: SpaceChecker(x, name[:-1]) for name, x in self._spaces.items()}

    def batch(self, recording: Recording, info_keys: Iterable[str]) -> Batch:
        """Raises InputError, with the episode and the field, for what does not fit."""
        steps, table = len(recording.rewards), dict[str, Tree]()
        try:
            for name, space in self._spaces.items():
                rows = steps + (name == "observations")
                table[name] = _fit(as_tree(space), getattr(recording, name), rows, name[:-1])
                self._checkers[name].check(table[name])
            _check_bounds(as_tree(self._spaces["actions"]), table["actions"])
            table["rewards"] = _fit(_REWARDS, recording.rewards, steps, "reward")
            check_finite(table["rewards"], "reward")
        except InvalidValue as invalid:
            step = f", at step {recording.start + invalid.row}" if invalid.row >= 0 else ""
            remedy = _REMEDY if invalid.row < 0 else "Correct it, or leave that episode out."
            raise InputError(f"In {recording.place}{step}: {invalid}. {remedy}") from None
        for name in ("actions", "rewards"):  # A final observation has a row of its own.
            table[name] = trees.concatenate([table[name], trees.zeros_like(table[name], 1)])
        table |= {"infos": {k: recording.infos[k] for k in info_keys if k in recording.infos}}
        numbers = np.array([[0], [steps], [0], [(recording.seed or 0) % 2**63]], np.int64)
        endings = np.array([[recording.terminated], [recording.truncated]], bool)
        return Batch(table | {"extras": {}}, *numbers, *endings)

    def episode(self, recording: Recording) -> Episode:
        """As `batch` checks it, with all of its infos, and with no seed if it had none."""
        episode = self.batch(recording, recording.infos)[0]
        episode.seed = recording.seed
        return episode


def far_outside(space: Space, observations: Tree) -> str | None:
    """Names a value that is further outside its bounds than they are apart, as in other units."""
    for (name, box), values in zip(
        trees.named_leaves(as_tree(space), "observation"), trees.leaves(observations), strict=True
    ):
        if isinstance(box, spaces.Box):
            low, high = box.low.astype(np.float64), box.high.astype(np.float64)
            for extreme in (values.min(axis=0), values.max(axis=0)):
                is_far = (low < high) & (abs(extreme - extreme.clip(low, high)) > high - low)
                if is_far.any():
                    value, least, most = (
                        np.ravel(x)[is_far.argmax()] for x in (extreme, low, high)
                    )
                    return f"{name} holds {value:g}, where the env's is from {least:g} to {most:g}"
    return None


def fingerprint(batch: Batch) -> str:
    """Of all in a batch that learning reads."""
    digest = hashlib.sha256()
    for column in trees.leaves((batch.table, batch.lengths, batch.terminated)):
        digest.update(np.ascontiguousarray(column).reshape(-1).data)
    return digest.hexdigest()


def _infos(episode: Episode) -> dict[str, Array]:
    return {key: episode.get_infos(key) for key in episode._infos}


def _fit(space: Tree, given: Any, rows: int, name: str) -> Tree:
    if isinstance(space, dict):
        if missing := [k for k in space if not isinstance(given, Mapping) or k not in given]:
            raise InvalidValue(f"{name} has no key {missing[0]!r}, which the env's has", -1)
        return {k: _fit(x, given[k], rows, f"{name}[{k!r}]") for k, x in space.items()}
    if isinstance(space, tuple):
        if isinstance(given, np.ndarray) and given.ndim > 1:  # Each was added as a list.
            given = tuple(given.swapaxes(0, 1))
        if not isinstance(given, tuple) or len(given) != len(space):
            raise InvalidValue(f"{name} is not a tuple of {len(space)}, as the env's is", -1)
        return tuple(_fit(x, given[i], rows, f"{name}[{i}]") for i, x in enumerate(space))
    if space.shape == (0,):  # A blank, which stands for a value of any kind.
        return np.zeros((rows, 0), space.dtype)
    if isinstance(given, tuple) and space.shape and {np.ndim(x) for x in given} == {1}:
        given = np.stack(given, axis=1)  # Each was added as a tuple of numbers.
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "biuf":
        raise InvalidValue(f"{name} is not an array of numbers, as the env's {space} is", -1)
    if given.shape[1:] != space.shape:
        raise InvalidValue(
            f"{name} has shape {given.shape[1:]}, and the env's has {space.shape}", -1
        )
    if len(given) != rows:
        raise InvalidValue(f"there are {len(given)} of {name}, and its steps need {rows}", -1)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = given.astype(space.dtype, copy=False)
    if cast.dtype.kind != "f" and cast is not given and (lost := np.argwhere(cast != given)).size:
        problem = f"{name} holds {given[tuple(lost[0])]}, which the env's {cast.dtype} cannot"
        raise InvalidValue(problem, lost[0, 0])
    return cast


def _check_bounds(space: Tree, actions: Tree) -> None:
    for (name, box), values in zip(
        trees.named_leaves(space, "action"), trees.leaves(actions), strict=True
    ):
        if isinstance(box, spaces.Box):
            nearest = values.clip(box.low, box.high).astype(np.float64)
            if (
                past := np.argwhere(abs(values - nearest) > _ROUNDING * np.maximum(abs(nearest), 1))
            ).size:
                at = tuple(past[0])
                problem = f"{name} holds {values[at]:g}, past the env's bound of {nearest[at]:g}"
                raise InvalidValue(f"{problem}, to which it should be clipped", at[0])
