"""Fills a folder with links to the shared libraries that the loader would not otherwise find.

    python link_libraries.py LINKS [FOLDER]

It searches FOLDER, or else this interpreter's site-packages. Two kinds of library get no link,
because the library path would override a copy that works: those whose name the system knows, and
those that a Python extension reaches through its own run path, as torch's do.
"""

import fcntl
import mmap
import os
import re
import site
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib)$")
EXTENSION = re.compile(r"\.(cpython-[^.]+|abi3|pypy[^.]+)\.so$")
SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")
PT_LOAD, PT_DYNAMIC = 1, 2
DT_NEEDED, DT_STRTAB, DT_RPATH, DT_RUNPATH = 1, 5, 15, 29


def libraries_under(root: str) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        if folder != root and ("pyvenv.cfg" in files or "conda-meta" in folders):
            folders.clear()  # Another environment, whose libraries are not the project's.
            continue
        # A stub, such as CUDA's, is for linking against and fails when called.
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in ("__pycache__", "stubs"))
        yield from (Path(folder, name) for name in sorted(files) if LIBRARY.search(name))


def system_names() -> set[str]:
    names = {name for f in SYSTEM_FOLDERS if os.path.isdir(f) for name in os.listdir(f)}
    for ldconfig in ("/sbin/ldconfig", "ldconfig"):
        try:
            listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True).stdout
        except OSError:
            continue
        return names | set(re.findall(r"^\s+(\S+) \(", listing, re.MULTILINE))
    return names


def dynamic_section(library: Path) -> tuple[list[str], list[str]]:
    """The names that a 64-bit ELF file needs, and its run path. Empty for any other file."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
            if elf[:6] != b"\x7fELF\x02\x01":
                return [], []
            table, size, count = struct.unpack_from("<Q14xHH", elf, 32)
            segments = [
                struct.unpack_from("<I4xQQ8xQ", elf, table + i * size) for i in range(count)
            ]
            start, length = next((at, n) for kind, at, _, n in segments if kind == PT_DYNAMIC)
            entries = list(struct.iter_unpack("<qQ", elf[start : start + length]))
            address = dict(entries)[DT_STRTAB]
            strings = next(
                at + address - base
                for kind, at, base, n in segments
                if kind == PT_LOAD and base <= address < base + n
            )

            def texts(*tags: int) -> list[str]:
                starts = [strings + value for tag, value in entries if tag in tags]
                return [os.fsdecode(elf[at : elf.find(b"\0", at)]) for at in starts]

            return texts(DT_NEEDED), ":".join(texts(DT_RPATH, DT_RUNPATH)).split(":")
    except (OSError, ValueError, KeyError, StopIteration, struct.error):
        return [], []


def reached_by_extensions(libraries: list[Path]) -> set[str]:
    """The names that Python extensions find through run paths, directly or not."""
    reached: set[Path] = set()
    pending = [library for library in libraries if EXTENSION.search(library.name)]
    while pending:
        library = pending.pop()
        needed, run_path = dynamic_section(library)
        origin = str(library.parent)
        folders = [f.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for f in run_path if f]
        for name in needed:
            candidates = (Path(os.path.normpath(f), name) for f in folders)
            found = next((path for path in candidates if os.path.exists(path)), None)
            if found and found not in reached:
                reached.add(found)
                pending.append(found)
    return {library.name for library in reached}


def choose(roots: list[str]) -> dict[str, Path]:
    """Link names and their targets. Of two libraries with one name, the first found is taken."""
    libraries = [library for root in roots for library in libraries_under(root)]
    working = system_names() | reached_by_extensions(libraries)
    chosen: dict[str, Path] = {}
    for library in libraries:
        if library.name not in working and not EXTENSION.search(library.name):
            chosen.setdefault(library.name, library)
    return chosen


def main(links: Path, roots: list[str]) -> None:
    links.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (links / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        chosen = choose(roots)
        # Links that stay are never touched: a running executor may be loading through them.
        for link in links.iterdir():
            if link.is_symlink() and chosen.get(link.name) != link.readlink():
                link.unlink()
        for name, library in chosen.items():
            if not (links / name).is_symlink():
                (links / name).symlink_to(library)
        (links / ".searching").write_text("".join(f"{root}\n" for root in roots))
        (links / ".searching").replace(links / ".searched")


if __name__ == "__main__":
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    searched = sys.argv[2:] or [*user_site, *site.getsitepackages()]
    main(Path(sys.argv[1]), [os.path.abspath(root) for root in searched if os.path.isdir(root)])
