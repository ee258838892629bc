"""A run folder: its configuration, its metrics, and the lock that keeps it to one writer."""

import contextlib
import importlib.util
import itertools
import json
import logging
import os
import platform
import re
import shutil
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import tomli_w

from flame_rl.errors import InputError
from flame_rl.storage import checkpoints, migrations, tensorboard, tensors
from flame_rl.storage.files import CONFIG, SWEEP, cannot_write, holding, write_atomically
from flame_rl.storage.tracking import TRACKED_FILES, Status, Trackers
from flame_sdk.internal import __version__

METRICS = "metrics.jsonl"
_OURS = (CONFIG, METRICS, checkpoints.POLICY, checkpoints.FOLDER)
_LIBRARIES = ("numpy", "torch", "gymnasium", "mujoco")

log = logging.getLogger("flame")


class RunFolder:
    """A run folder that is open for writing. It is locked until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = contextlib.ExitStack()
        self._lock.enter_context(holding(path))
        self._tracking = self._lock.enter_context(contextlib.ExitStack())
        self.ending: Status = "FINISHED"
        """What trackers are told when it is closed."""
        self._metrics: IO[bytes] | None = None
        self._events: tensorboard.TensorBoardWriter | None = None

    @classmethod
    def numbered(cls, name: str) -> "RunFolder":
        """A new folder such as `runs/ppo-CartPole-v1-2`."""
        stem = re.sub(r"[^\w.]+", "-", name).strip("-")[:100]
        for number in itertools.count(1):
            path = Path("runs", f"{stem}-{number}").absolute()
            if not os.path.lexists(path):
                with contextlib.suppress(InputError):
                    return cls(path)
                if not path.exists():  # Else another run took this number first.
                    return cls(path)
        raise AssertionError

    def check_is_free(self) -> None:
        if (self.path / SWEEP).exists():
            raise InputError(f"{self.path} holds a sweep. Choose another folder.")
        if taken := [name for name in _OURS if os.path.lexists(self.path / name)]:
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume (resume=True), or "
                "choose another folder."
                if CONFIG in taken
                else f"{self.path} already holds a run's {taken[0]}, but no {CONFIG} to resume it "
                "by. Restore that file, or choose another folder and start from this with --init."
            )

    def write_config(self, record: dict[str, Any]) -> None:
        config = {"format": migrations.FORMAT, **record, "versions": versions()}
        write_atomically(self.path / CONFIG, tomli_w.dumps(config).encode())
        try:
            (self.path / checkpoints.FOLDER).mkdir(exist_ok=True)
        except OSError as error:
            raise cannot_write(self.path / checkpoints.FOLDER, error) from None

    def open_metrics(self, iterations: int) -> list[dict[str, Any]]:
        """Drops the rows after a checkpoint's, which are about to be made again."""
        rows = [row for row in read_metrics(self.path) if row["iteration"] <= iterations]
        write_atomically(self.path / METRICS, b"".join(map(_line, rows)))
        self._metrics = (self.path / METRICS).open("ab", buffering=0)
        return rows

    def has_events(self) -> bool:
        return bool(tensorboard.files(self.path)) and bool(importlib.util.find_spec("tensorboard"))

    def open_events(self, rows: list[dict[str, Any]]) -> None:
        self._events = tensorboard.TensorBoardWriter(self.path, rows)

    def track(self, trackers: Sequence[str]) -> None:
        self._tracking.callback((following := Trackers(trackers)).close)
        following.tell(self.path, "RUNNING")
        self._tracking.callback(lambda: following.tell(self.path, self.ending))

    def append(self, row: dict[str, Any]) -> None:
        assert self._metrics
        line = _line(row)
        try:
            while line:
                line = line[self._metrics.write(line) :]
        except OSError as error:
            raise cannot_write(self.path / METRICS, error) from None
        if self._events:
            self._events.append(row)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the metrics, even after a power cut."""
        assert self._metrics
        try:
            os.fsync(self._metrics.fileno())
        except OSError as error:
            raise cannot_write(self.path / METRICS, error) from None

    def say_stopped(self) -> None:
        if saved := checkpoints.iterations(self.path):
            log.warning(
                "Stopped, with a checkpoint at iteration %d. Resume the run in %s to continue.",
                *(saved[-1], self.path),
            )
        else:
            log.warning("Stopped during set-up, before any training.")

    def erase(self) -> None:
        """Removes a run that failed before its first iteration, so that it can be tried again."""
        self._tracking.close()
        shutil.rmtree(self.path / checkpoints.FOLDER, ignore_errors=True)
        if self._events:
            self._events.erase()
        for name in (METRICS, checkpoints.POLICY, checkpoints.LEAGUE, *TRACKED_FILES, CONFIG):
            (self.path / name).unlink(missing_ok=True)

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        if self._events:
            self._events.close()
        self._lock.close()


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        if os.path.exists(folder / SWEEP):
            raise InputError(
                f"{folder} is a sweep, and each of its trials is a run. Name one of those, or "
                "continue the sweep with `flame resume` or the call that began it."
            ) from None
        raise InputError(f"{folder} is not a run folder: for {CONFIG}, {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise tensors.DamagedError(path, error) from None
    tensors.check_format(path, config.get("format"))
    if missing := {"algorithm", "env", "settings"} - config.keys():
        raise tensors.DamagedError(path, f"it has no {missing.pop()}")
    texts = dict.fromkeys(("algorithm", "env", "eval_env"), str)
    for key, kind in (texts | {"settings": dict, "versions": dict, "contents": dict}).items():
        if not isinstance(config.get(key, kind()), kind):
            wanted = "text in quotes" if kind is str else "a table"
            raise InputError(f"In {path}, {key} is {config[key]!r:.60}. It must be {wanted}.")
    algorithm = config["algorithm"] = migrations.upgrade_algorithm(config["algorithm"])
    about = algorithm, config["env"], config["format"], config.get("eval_env")
    migrations.upgrade_settings(config["settings"], *about)
    config.setdefault("contents", {})
    return config


def read_settings(path: Path) -> dict[str, Any]:
    """Those of a run, or none for a path that has only a policy."""
    folder = path.expanduser()
    return read_config(folder)["settings"] if (folder / CONFIG).is_file() else {}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole rows, so that a run in progress can be read."""
    try:
        return parse_metrics((folder / METRICS).read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {folder / METRICS}: {error.strerror}.") from None


def parse_metrics(data: bytes) -> list[dict[str, Any]]:
    rows = []
    for line in data.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and type(row.get("iteration")) is int]


def versions() -> dict[str, str]:
    found = {"flame-rl": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"
