"""Child processes that cannot outlive this one, nor leave any of their own behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_KEEPER = Path(__file__).with_name("keeper.py")
_shielded = False


def shield_keepers() -> None:
    """For a process that kills its children as it exits, as a Ray worker does."""
    global _shielded
    _shielded = True


class KeptProcess:
    """A command under a keeper, in a session of its own so that Ctrl-C reaches only its owner."""

    def __init__(self, command: Sequence[str], **popen: Any) -> None:
        self.lifeline, theirs = socket.socketpair()
        """Becomes readable when the command and all that it started have ended."""
        owner = "0" if _shielded else str(os.getpid())
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-I", "-S", str(_KEEPER), owner, *command],
                stdin=theirs.fileno(),
                start_new_session=True,
                **popen,
            )

    def stop(self, *, at_once: bool) -> None:
        """Asks for the end: by SIGKILL, or by SIGTERM with a few seconds to clean up."""
        with contextlib.suppress(OSError):
            self.lifeline.send(b"k" if at_once else b"t")
            if self.popen.returncode is None:  # After SIGSTOP, the keeper would never read that.
                os.killpg(self.popen.pid, signal.SIGCONT)

    def wait(self) -> int:
        """Waits for the end, and returns the command's return code."""
        if self.popen.returncode is None:
            with contextlib.suppress(OSError):
                self.lifeline.recv(1)
            with contextlib.suppress(OSError):  # Matters only if the keeper itself was killed.
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.lifeline.close()
        return self.popen.wait()


class ForkGuard:
    """A process that is forked inside this `with` block exits where it leaves the block.

    Otherwise it would go on as a second copy of its parent, and answer the parent's requests.
    """

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if os.getpid() == self._pid:
            return
        code = error.code if isinstance(error, SystemExit) else error
        try:
            if isinstance(code, BaseException):
                traceback.print_exception(code)
            elif not isinstance(code, int | None):
                print(code, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code & 255 if isinstance(code, int) else int(code is not None))
