"""Episodes on disk, in shards that are read only when needed, and a manifest that counts them."""

import dataclasses
import itertools
import json
import os
import uuid
import weakref
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.data.batch import Batch, Episodes
from flame_rl.data.episode import Episode
from flame_rl.errors import InputError
from flame_rl.spaces import Array, trees
from flame_rl.storage import tensors
from flame_rl.storage.files import SHARDS, holding, write_atomically
from flame_rl.storage.migrations import FORMAT

MANIFEST = "dataset.json"
_TAKE_THE_REST = (
    "Copy the folder again, or take what is there with load_episodes(folder, partial=True)."
)


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob(SHARDS))


def _shard(folder: Path, number: int) -> Path:
    return folder / SHARDS.replace("*", f"{number:08d}")


def write_episodes(folder: Path, batches: Iterable[Batch], about: dict[str, Any]) -> None:
    """The manifest follows each shard, so that those already written survive a failure.

    Args:
        about: What it declares of the env. That need be known only once a batch has come.
    """
    with holding(folder):
        if _shards(folder):
            raise InputError(f"{folder} already holds episodes. Choose another folder.")
        manifest = {"format": FORMAT, "id": uuid.uuid4().hex}
        for number, batch in enumerate(batches):
            summary = {"episodes": len(batch), "dataset": manifest["id"], "number": number}
            tensors.write(_shard(folder, number), batch.to_data(), summary)
            text = json.dumps(manifest | about | {"shards": number + 1})
            write_atomically(folder / MANIFEST, text.encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if there is none, as up to format 3."""
    path = folder / MANIFEST
    try:
        manifest = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise tensors.DamagedError(path, error) from None
    tensors.check_format(path, manifest.get("format"))
    if not isinstance(manifest.get("shards"), int):
        raise tensors.DamagedError(path, "it does not count the shards")
    return manifest


def stored_bytes(folder: Path) -> int:
    return sum(shard.stat().st_size for shard in _shards(folder))


def load_episodes(folder: str | os.PathLike[str], *, partial: bool = False) -> Sequence[Episode]:
    """The episodes that `collect(out=folder)` has written so far. One shard is held at a time.

    A change to an episode lasts as long as this sequence, and is not written to the folder.

    Args:
        partial: Take whatever shards are there. Otherwise a missing or a stray one is refused.
    """
    path = Path(folder).expanduser().absolute()
    manifest = {} if partial else read_manifest(path)  # First, as `collect` may still be writing.
    if not (shards := _shards(path)):
        raise InputError(f"{folder} holds no episodes. Name a folder that collect(out=...) wrote.")
    summaries = [tensors.read_summary(shard) for shard in shards]
    if not partial:
        _check_whole(shards, summaries, manifest)
    return StoredEpisodes(shards, [summary["episodes"] for summary in summaries], partial)


def _check_whole(shards: list[Path], summaries: list[Any], manifest: dict[str, Any]) -> None:
    folder = shards[0].parent
    for shard, summary in zip(shards, summaries, strict=True):
        digits = shard.stem.partition("-")[2]
        is_named_right = digits.isdigit() and shard == _shard(
            folder, summary.get("number", int(digits))
        )
        if not is_named_right or (manifest and summary.get("dataset") != manifest.get("id")):
            raise InputError(
                f"{shard} is a copy of a shard, or is from another dataset. Move it out of the "
                "folder. To learn from several datasets, give a list of their folders."
            )
    missing = [] if manifest or "dataset" not in summaries[0] else [folder / MANIFEST]
    expected = (
        _shard(folder, number) for number in range(max(manifest.get("shards", 0), len(shards)))
    )
    if missing := missing or sorted({*expected} - {*shards}):
        raise InputError(f"{missing[0]} is missing. {_TAKE_THE_REST}")


class _HeldShard:
    """A shard in memory. Once nothing reads it any more, it is dropped unless it was changed."""

    def __init__(self, batch: Batch, part: int, edited: dict[int, Batch]) -> None:
        self.batch, self._part, self._edited = batch, part, edited
        self._as_read = self._checksum()

    def keep_if_edited(self) -> None:
        if self._checksum() != self._as_read:
            self._edited[self._part] = self.batch

    __del__ = keep_if_edited

    def _checksum(self) -> list[int]:
        return [zlib.crc32(leaf.reshape(-1).data) for leaf in trees.leaves(self.batch.table)]


class _Column:
    """The base of a column's views, through which each of them keeps its shard held."""

    def __init__(self, array: Array, shard: _HeldShard) -> None:
        self.__array_interface__, self._held = array.__array_interface__, (array, shard)


class StoredEpisodes(Episodes):
    """What `load_episodes` gives."""

    def __init__(self, shards: list[Path], counts: list[int], partial: bool) -> None:
        self._shards, self._counts, self._partial = shards, counts, partial
        self.folder, self._starts = shards[0].parent, [0, *itertools.accumulate(counts)]
        self._held = weakref.WeakValueDictionary[int, _HeldShard]()
        self._latest: tuple[int, Batch] | None = None
        self._edited: dict[int, Batch] = {}

    def is_as_stored(self) -> bool:
        """Whether reading the folder again would give just these episodes."""
        for held in list(self._held.values()):
            held.keep_if_edited()
        return not (self._edited or self._partial)

    def _batch(self, part: int) -> Batch:
        """An episode's arrays are views, which may be written to for as long as they last."""
        if self._latest and self._latest[0] == part:
            return self._latest[1]
        if (held := self._held.get(part)) is None:
            batch = self._edited.get(part) or Batch(**tensors.read(self._shards[part]))
            held = self._held[part] = _HeldShard(batch, part, self._edited)
        table = trees.tree_map(lambda column: np.asarray(_Column(column, held)), held.batch.table)
        self._latest = part, dataclasses.replace(held.batch, table=table)
        return self._latest[1]

    def __reduce__(self) -> tuple[Any, ...]:
        self.is_as_stored()
        return (
            StoredEpisodes,
            (self._shards, self._counts, self._partial),
            {"_edited": self._edited},
        )

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {self.folder}>"
