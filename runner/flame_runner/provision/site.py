"""A job that is in place on this machine, and how Python is started in it."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from flame_runner.processes import SupervisedProcess
from flame_runner.provision import cache
from flame_runner.provision.building import script


@dataclass(frozen=True)
class Layout:
    """The driver's folders. A relative one lies in the copy of the project."""

    working_folder: str
    import_path: list[str]
    endpoint: str
    """Names the driver's object store."""


class Site:
    """`workspace` holds our own code in `flame` and the project's copy in `code`.

    Shared libraries are looked for under `project`.
    """

    def __init__(
        self, python: Path, built: bool, workspace: Path, layout: Layout, project: Path | None
    ) -> None:
        own_code, code = str(workspace / "flame"), workspace / "code"
        self.prefix = str(python.parents[1]) if built else sys.prefix
        self._endpoint = layout.endpoint
        self._working_folder = code / layout.working_folder
        if not self._working_folder.is_dir():  # The driver's own, which another machine may lack.
            self._working_folder = code
        entries = [code / entry for entry in layout.import_path]
        if built:  # It has installed packages of its own.
            entries = [e for e in entries if {"site-packages", "dist-packages"}.isdisjoint(e.parts)]
        self._import_path = [own_code, *map(str, entries)]
        self.variables = os.environ | {
            "FLAME_PYTHON": str(python),
            "FLAME_CACHE_DIR": str(cache.cache_folder()),
            "FLAME_CODE": str(project or ""),
            "FLAME_CODE_LINKS": str(workspace / "libraries"),
            "PYTHONPATH": ":".join(filter(None, [own_code, os.environ.get("PYTHONPATH")])),
        }
        if built:
            self.variables["VIRTUAL_ENV"] = self.prefix
            self.variables["PATH"] = f"{python.parent}:{os.environ.get('PATH', os.defpath)}"

    def command(self, *arguments: str) -> list[str]:
        """Runs Python with these arguments, once flame-env.sh has set the library path."""
        shell = 'source "$0" && exec "$FLAME_PYTHON" "$@"'
        return ["bash", "--norc", "-c", shell, str(script("flame-env.sh")), *arguments]

    def start_executor(
        self, variables: dict[str, str], *, shares_memory: bool
    ) -> tuple[SupervisedProcess, socket.socket]:
        """The process, with pipes for its output, and a non-blocking socket to it."""
        ours, theirs = socket.socketpair()
        settings = json.dumps([self._endpoint, self._import_path, shares_memory])
        with theirs:
            process = SupervisedProcess(
                self.command("-P", "-m", "flame_runner.executor", str(theirs.fileno()), settings),
                pass_fds=[theirs.fileno()],
                cwd=self._working_folder,
                env=self.variables | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        ours.setblocking(False)
        return process, ours
