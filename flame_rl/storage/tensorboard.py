"""A run's metrics as TensorBoard events, against env steps."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flame_rl.storage.files import cannot_write

FOLDER = "tensorboard"


def files(run: Path) -> list[Path]:
    """Our own, and not any that the user's code has written beside them."""
    return list((run / FOLDER).glob("events.out.tfevents.*.flame"))


class TensorBoardWriter:
    """Starts from the rows that the run has, so a resume leaves none doubled or missing."""

    def __init__(self, run: Path, rows: Sequence[dict[str, Any]]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder = run / FOLDER
        self._began = time.time() - (rows[-1].get("seconds") or 0 if rows else 0)
        """As if the run had never stopped."""
        try:
            self.erase()
            self._folder.mkdir(exist_ok=True)
            # TensorBoard moves on to a new file only if its name sorts after the last one's.
            name = f"events.out.tfevents.{time.time_ns()}.flame"
            self._writer = RecordWriter((self._folder / name).open("wb", buffering=0))
        except OSError as error:
            raise cannot_write(self._folder, error) from None
        self._write(file_version="brain.Event:2")
        self._write(step=0, session_log={"status": "START"})  # Drops what a viewer had loaded.
        for row in rows:
            self.append(row)

    def append(self, row: dict[str, Any]) -> None:
        numbers = ((key, value) for key, value in row.items() if isinstance(value, int | float))
        values = [{"tag": key, "simple_value": float(value)} for key, value in numbers]
        self._write(
            row.get("seconds") or 0, step=int(row.get("env_steps") or 0), summary={"value": values}
        )

    def erase(self) -> None:
        for old in files(self._folder.parent):
            old.unlink()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def close(self) -> None:
        self._writer.close()

    def _write(self, seconds: float = 0, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        try:
            self._writer.write(Event(wall_time=self._began + seconds, **fields).SerializeToString())
        except OSError as error:
            raise cannot_write(self._folder, error) from None
