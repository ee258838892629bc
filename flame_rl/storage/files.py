"""Writes files so that a crash or a full disk leaves the old version whole, and locks folders."""

import contextlib
import errno
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from flame_rl.errors import InputError
from flame_sdk import FlameError, FlameErrorCode

MARKER = ".flame"
"""The lock, and what keeps a folder out of the code that is sent to executors."""
CONFIG, SHARDS, SWEEP = "config.toml", "episodes-*.safetensors", "sweep.json"

log = logging.getLogger("flame")


def write_atomically(path: Path, *chunks: bytes | memoryview) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
                raise
        finally:
            os.close(folder)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def cannot_write(path: Path, error: OSError) -> FlameError:
    return FlameError(
        FlameErrorCode.INVALID_STATE,
        f"Cannot write {path}: {error.strerror}. What was written before is whole. Make room, or "
        "choose another folder.",
    )


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes and locks a folder. Undoes both if in the end it holds no run, sweep or episodes."""
    if "/runtime_resources/working_dir_files/" in f"{folder.resolve()}/":
        raise InputError(
            f"{folder} is in Ray's copy of the job's working folder, which Ray deletes when the "
            "job ends. Give out= (--out) an absolute path on lasting storage."
        )
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    with _lock(folder):
        try:
            yield
        finally:
            if not any(any(folder.glob(pattern)) for pattern in (CONFIG, SHARDS, SWEEP)):
                (folder / MARKER).unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    for path in made:
                        path.rmdir()


def _lock(folder: Path) -> contextlib.AbstractContextManager[object]:
    """The kernel frees the lock when its holder closes it or dies."""
    import filelock  # Executors and deployed policies import this module, and lock nothing.

    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()
    except OSError as error:
        raise InputError(f"Cannot use {folder}: {error.strerror}. Choose another folder.") from None
    try:
        return filelock.FileLock(folder / MARKER, 0, preserve_lock_file=True).acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:  # Such as Lustre, when mounted without locking.
        log.warning("Cannot lock %s (%s). Keep other writers out of it.", folder, error.strerror)
        return contextlib.nullcontext()


def check_name(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes or path.expanduser().is_dir():
        raise InputError(f"Cannot write {path}. Name a file that ends in {' or '.join(suffixes)}.")


@contextlib.contextmanager
def output_file(path: Path, *suffixes: str) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`."""
    check_name(path := path.expanduser(), *suffixes)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".flame-", dir=path.parent) as folder:
            yield (draft := Path(folder, f"draft{path.suffix.lower()}").absolute())
            draft.replace(path)
    except OSError as error:
        if not error.strerror:
            raise
        raise cannot_write(path, error) from None
