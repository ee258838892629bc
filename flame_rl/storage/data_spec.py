"""The settings `data` and `demos`: where the episodes are that a run learns from."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from flame_rl.data.episode import Episode
from flame_rl.data.recordings import Recording
from flame_rl.envs.info import EnvInfo
from flame_rl.errors import InputError
from flame_rl.spaces import trees
from flame_rl.storage import datasets, declarations, minari_datasets
from flame_rl.storage.minari_datasets import PREFIX
from flame_sdk.internal import usable_memory

_COPIES = 3
"""As it is read, as it is joined, and as the learner keeps it."""
_BESIDE_A_STEP = 32
"""The bytes of its rewards, and of the learner's links to its neighbours."""


@dataclass(frozen=True, eq=False, repr=False)
class DataSpec:
    """Episodes in folders, in Minari's datasets or in memory.

    Attributes:
        name: Of the setting.
        record: As `config.toml` has it.
        parts: Each is a folder's absolute path, `minari:ID`, or a Recording.
        declared: What the datasets said of their envs, once they have been read into Recordings.
    """

    name: str
    record: str | list[str]
    parts: Sequence[Any]
    declared: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, given: Any) -> "DataSpec":
        """This reads no file."""
        if isinstance(given, DataSpec):
            return given
        parts: list[Any] = []
        for item in _items(name, given):
            place = f"episode {len(parts)} of {name}"
            parts.append(item if isinstance(item, str) else Recording.of(item, place))
        if not parts:
            raise InputError(f"{name} is empty. Give it at least one episode.")
        paths = [part for part in parts if isinstance(part, str)]
        held = [part for part in parts if not isinstance(part, str)]
        record = paths + ([f"<{summary(held)}>"] if held else [])
        return cls(name, record[0] if len(record) == 1 else record, parts)

    def recordings(self, is_held: bool = True) -> Iterator[Recording]:
        """Those that have steps. `is_held` says that they will all be in memory at once."""
        needed, room = sum(map(_size, self.parts)), usable_memory()
        if is_held and _COPIES * needed > room:
            raise InputError(
                f"{self} holds about {needed / 1e9:,.2f} GB, and loading it takes {_COPIES} times "
                f"that. This machine has {room / 1e9:,.2f} GB. Give fewer episodes."
            )
        is_empty = True
        for recording in (x for part in self.parts for x in _read(part) if len(x.rewards)):
            is_empty = False
            yield recording
        if is_empty:
            raise InputError(f"{self} has no steps. Give it episodes that have some.")

    def check_env(self, env: Any, info: EnvInfo | None = None) -> None:
        """Refuses a dataset of another of Gymnasium's tasks, or one that declares other units."""
        ours = _stock_task(env)
        for part, declared in self._declarations().items():
            if ours and _stock_task(declared.get("env")) not in ("", ours):
                raise InputError(
                    f"{part} was recorded on {declared['env']}, and this run is on {env}. Train on "
                    "that env, or give data of this one. Episodes given as a list name no env."
                )
            if info and (problem := declarations.difference(declared, info)):
                raise InputError(
                    f"{part} may be in other units than the env: {problem}. Record it on this env, "
                    "or if its numbers mean the same here, give its episodes as a list."
                )

    def in_memory(self) -> "DataSpec":
        """With its episodes read, for a process that lacks its files."""
        return DataSpec(self.name, self.record, list(self.recordings()), self._declarations())

    def _declarations(self) -> dict[str, Any]:
        found = dict(self.declared)
        for part in (part for part in self.parts if isinstance(part, str)):
            if part.startswith(PREFIX):
                found[part] = minari_datasets.declared(part.removeprefix(PREFIX))
            else:
                found[part] = datasets.read_manifest(Path(part))
        return found

    def __repr__(self) -> str:
        return f"{self.name}={self.record}"


def summary(recordings: Sequence[Recording]) -> str:
    steps = sum(len(each.rewards) for each in recordings)
    mean = np.mean([each.rewards.sum() for each in recordings])
    digest = hashlib.sha256()
    for each in recordings:
        held = each.observations, each.actions, each.rewards, each.infos, each.terminated
        for array in map(np.asarray, trees.leaves(held)):
            if not array.dtype.hasobject:
                digest.update(array.tobytes())
    counts = f"{len(recordings)} episodes, {steps} steps, mean return {mean:.8g}"
    return f"{counts}, fingerprint {digest.hexdigest()[:12]}"


def _stock_task(env: Any) -> str:
    """The name of one of Gymnasium's own ids, less its version. Empty for any other env."""
    known = gymnasium.registry.get(env) if isinstance(env, str) else None
    return known.name if known and str(known.entry_point).startswith("gymnasium.") else ""


def _items(name: str, given: Any) -> Iterator[str | Episode]:
    if isinstance(given, datasets.StoredEpisodes) and given.is_as_stored():
        given = given.folder
    if isinstance(given, Episode) or (isinstance(given, str) and given.startswith((PREFIX, "<"))):
        yield given
    elif isinstance(given, str | os.PathLike) and os.fspath(given):
        yield os.path.abspath(os.path.expanduser(given))
    elif isinstance(given, Sequence | Iterator) and not isinstance(given, str | bytes):
        for item in given:
            yield from _items(name, item)
    else:
        raise InputError(
            f"{name} takes a folder that collect(out=...) wrote, minari:ID, Episodes, or a list "
            f"of those, not {given!r:.60}."
        )


def _size(part: str | Recording) -> int:
    if isinstance(part, Recording):
        arrays = trees.leaves((part.observations, part.actions, part.infos))
        return sum(x.nbytes for x in arrays) + _BESIDE_A_STEP * len(part.rewards)
    if part.startswith(PREFIX):
        steps, each = minari_datasets.size(part.removeprefix(PREFIX))
        return steps * (each + _BESIDE_A_STEP)
    return datasets.stored_bytes(Path(part))


def _read(part: str | Recording) -> Iterable[Recording]:
    if isinstance(part, Recording):
        return [part]
    if part.startswith(PREFIX):
        return minari_datasets.read(part.removeprefix(PREFIX))
    episodes = enumerate(datasets.load_episodes(part))
    return (Recording.of(episode, f"episode {number} of {part}") for number, episode in episodes)
