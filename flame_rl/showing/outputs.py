"""Output files, which are checked before any work and appear only once they are whole."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from flame_rl.errors import InputError
from flame_rl.storage.files import cannot_write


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
