"""The cache folder, and the locks that say which of its entries are in use."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from flame_runner.errors import SetupError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
"""What flock gives on Lustre or NFS, when mounted without locking."""


def home_folder() -> Path | None:
    """None for a user with no HOME and no passwd entry, as under `docker run --user`."""
    home = Path(os.path.expanduser("~"))
    return home if home.is_absolute() else None


def cache_folder() -> Path:
    """FLAME_CACHE_DIR or the user's cache folder; a private temporary one if that is unusable."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flame")
    chosen = os.path.expanduser(os.environ.get("FLAME_CACHE_DIR") or usual)
    fallback = Path(tempfile.gettempdir(), f"flame-{os.getuid()}")
    for folder in [fallback] if chosen.startswith("~") else [Path(chosen).absolute(), fallback]:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        ours = folder.lstat().st_uid == os.getuid()
        # Search paths are split at colons.
        if os.access(folder, os.W_OK) and (ours or folder != fallback) and ":" not in str(folder):
            return folder
    raise SetupError(f"Cannot use {chosen} as a cache. Set FLAME_CACHE_DIR to a folder of yours.")


def section(name: str) -> Path:
    folder = cache_folder() / name
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def use(entry: Path) -> IO[bytes]:
    """Marks an entry as in use, until the returned file is closed or this process dies."""
    while True:
        lock = _open_lock(_lock_path(entry))
        _lock(lock, fcntl.LOCK_SH)
        if _is_in_place(lock):  # Else it was removed while we waited.
            os.utime(lock.fileno())
            return lock
        lock.close()


@contextlib.contextmanager
def alone(entry: Path) -> Iterator[None]:
    """Lets one process at a time fill an entry that it has in use."""
    with _open_lock(Path(f"{entry}.filling")) as lock:
        _lock(lock, fcntl.LOCK_EX)
        yield


def claim(entry: Path) -> IO[bytes] | None:
    """Takes an entry for this process alone, until the file is closed. None if another has it."""
    lock = _open_lock(_lock_path(entry))
    try:
        _lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def is_in_use(entry: Path) -> bool:
    try:
        with _lock_path(entry).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def last_used(entry: Path) -> float:
    for path in (_lock_path(entry), entry):
        with contextlib.suppress(OSError):
            return path.stat().st_mtime
    return 0.0


def remove_unused(entry: Path, first: Callable[[Path], None] = lambda _: None) -> bool:
    """Removes an entry unless it is in use, and says whether it did. `first` may rescue files."""
    with _open_lock(_lock_path(entry)) as lock:
        try:
            _lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if not _is_in_place(lock):  # Another process removed it first.
            return False
        first(entry)
        (entry / "flame-ready").unlink(missing_ok=True)
        shutil.rmtree(entry, ignore_errors=True)
        for suffix in ("install", "filling"):
            Path(f"{entry}.{suffix}").unlink(missing_ok=True)
        _lock_path(entry).unlink(missing_ok=True)
    return True


def _open_lock(path: Path) -> IO[bytes]:
    """NFS gives a shared lock only to a reader, and an exclusive one only to a writer."""
    return path.open("a+b")


def _lock(file: IO[bytes], operation: int) -> None:
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise SetupError(
            f"The file system of {cache_folder()} cannot lock files ({error.strerror}). Set "
            "FLAME_CACHE_DIR to a folder on a local disk."
        ) from None


def _is_in_place(lock: IO[bytes]) -> bool:
    """Not by its link count: NFS renames an open file in place of removing it."""
    try:
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    except OSError:
        return False


def _lock_path(entry: Path) -> Path:
    return Path(f"{entry}.use")
