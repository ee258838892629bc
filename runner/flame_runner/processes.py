"""Child processes that cannot outlive this one, nor leave any of their own behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_shielded = False


def shield_supervisors() -> None:
    """For a process that kills its children as it exits, as a Ray worker does."""
    global _shielded
    _shielded = True


class SupervisedProcess:
    """A command under a supervisor. It has a session of its own, so Ctrl-C does not reach it."""

    def __init__(self, command: Sequence[str], **popen: Any) -> None:
        self.lifeline, theirs = socket.socketpair()
        """Becomes readable when the command and all that it started have ended."""
        owner = "0" if _shielded else str(os.getpid())
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-I", "-S", str(_SUPERVISOR), owner, *command],
                stdin=theirs.fileno(),
                start_new_session=True,
                **popen,
            )

    def stop(self, *, at_once: bool) -> None:
        """Asks for the end: by SIGKILL, or by SIGTERM with a few seconds to clean up."""
        with contextlib.suppress(OSError):
            self.lifeline.send(b"k" if at_once else b"t")
            if (
                self.popen.returncode is None
            ):  # After SIGSTOP, the supervisor would never read that.
                os.killpg(self.popen.pid, signal.SIGCONT)

    def wait(self) -> int:
        """Waits for the end, and returns the command's return code."""
        if self.popen.returncode is None:
            with contextlib.suppress(OSError):
                self.lifeline.recv(1)
            with contextlib.suppress(OSError):  # Matters only if the supervisor itself was killed.
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.lifeline.close()
        return self.popen.wait()
