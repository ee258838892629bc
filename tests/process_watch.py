"""Waits for conditions, and looks at what processes hold."""

import contextlib
import os
import time

import psutil


def until(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def open_files(pid="self"):
    """What each descriptor of a process refers to, such as "socket:[7]" or "/memfd:flame"."""
    targets = []
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return targets


def own_megabytes(pid):
    """Resident memory, less the pages of Ray's store that the process has ever touched.

    Those count as resident even once they are free, and how many there are depends on when Ray
    gets round to freeing objects.
    """
    mappings = psutil.Process(pid).memory_maps()
    return sum(mapping.rss for mapping in mappings if "/plasma" not in mapping.path) >> 20
