"""Episodes on disk, in shards that are read only when needed."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from flame_rl.data.batch import Batch, Episodes
from flame_rl.data.episode import Episode
from flame_rl.errors import InputError
from flame_rl.storage import tensors
from flame_rl.storage.files import SHARDS, holding


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob(SHARDS))


def _shard(folder: Path, number: int) -> Path:
    return folder / SHARDS.replace("*", f"{number:08d}")


def write_episodes(folder: Path, batches: Iterable[Batch]) -> None:
    with holding(folder):
        if _shards(folder):
            raise InputError(f"{folder} already holds episodes. Choose another folder.")
        for number, batch in enumerate(batches):
            tensors.write(_shard(folder, number), batch.to_data(), summary={"episodes": len(batch)})


def check_whole(folder: Path) -> None:
    """Refuses a gap in the shards' numbers, as a copy that was cut short may leave."""
    for number in range(len(_shards(folder))):
        if not (shard := _shard(folder, number)).exists():
            raise InputError(
                f"{shard} is missing. Copy the folder again, or to learn from what is left, give "
                "list(load_episodes(folder))."
            )


def stored_bytes(folder: Path) -> int:
    return sum(shard.stat().st_size for shard in _shards(folder))


def load_episodes(folder: str | os.PathLike[str]) -> Sequence[Episode]:
    """The episodes that `collect(out=folder)` has written so far. One shard is held at a time."""
    if not (found := _shards(Path(folder).expanduser().absolute())):
        raise InputError(f"{folder} holds no episodes. Name a folder that collect(out=...) wrote.")
    return StoredEpisodes(found)


class StoredEpisodes(Episodes):
    """What `load_episodes` gives."""

    def __init__(self, shards: list[Path]) -> None:
        self._shards, self.folder = shards, shards[0].parent
        counts = (tensors.read_summary(shard)["episodes"] for shard in shards)
        self._starts = [0, *itertools.accumulate(counts)]
        self._held: dict[int, Batch] = {}

    def _batch(self, part: int) -> Batch:
        if part not in self._held:
            self._held = {part: Batch(**tensors.read(self._shards[part]))}
        return self._held[part]

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {self.folder}>"
