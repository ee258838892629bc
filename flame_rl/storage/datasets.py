"""Episodes on disk, in shards that are read only when needed."""

import bisect
import itertools
import operator
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import overload

from flame_rl.episodes.batch import Batch
from flame_rl.episodes.episode import Episode
from flame_rl.errors import InputError
from flame_rl.storage import tensors
from flame_rl.storage.files import SHARDS, holding


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob(SHARDS))


def write_episodes(folder: Path, batches: Iterable[Batch]) -> None:
    with holding(folder):
        if _shards(folder):
            raise InputError(f"{folder} already holds episodes. Choose another folder.")
        for number, batch in enumerate(batches):
            path = folder / SHARDS.replace("*", f"{number:08d}")
            tensors.write(path, batch.to_data(), summary={"episodes": len(batch)})


def load_episodes(folder: str | os.PathLike[str]) -> Sequence[Episode]:
    """The episodes that `collect(out=folder)` has written so far. One shard is held at a time."""
    if not (found := _shards(Path(folder).expanduser().absolute())):
        raise InputError(f"{folder} holds no episodes. Name a folder that collect(out=...) wrote.")
    return _Dataset(found)


class _Dataset(Sequence[Episode]):
    def __init__(self, shards: list[Path]) -> None:
        self._shards = shards
        counts = (tensors.read_summary(shard)["episodes"] for shard in shards)
        self._starts = [0, *itertools.accumulate(counts)]
        self._held: dict[int, Batch] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        position = range(len(self))[operator.index(index)]
        shard = bisect.bisect_right(self._starts, position) - 1
        if shard not in self._held:
            self._held = {shard: Batch(**tensors.read(self._shards[shard]))}
        return self._held[shard][position - self._starts[shard]]

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {self._shards[0].parent}>"
