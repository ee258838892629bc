"""Runs a command, and makes sure that neither it nor anything it starts outlives the owner.

    python -I -S supervisor.py OWNER_PID COMMAND...

Standard input is a socket to the owner. When it closes, or the owner dies, the command gets
SIGTERM and a moment to clean up; the byte "k" kills it at once. This then ends every process
left behind, even one that has made itself a daemon, and exits as the command did. It is a process
of its own because a command stuck in native code cannot watch for anything.

The command may make the folder $FLAME_SCRATCH, which is removed once it has ended.

With an OWNER_PID of 0, it runs behind a stand-in, which the owner may kill with no harm.
"""

import contextlib
import ctypes
import os
import resource
import select
import signal
import sys
import time

GRACE_SECONDS = 3.0
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes a descendant that loses its parent, as a daemon does, a child of this process."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)


def start(command: list[str]) -> int:
    adopt_orphans()
    if child := os.fork():
        return child
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error}", file=sys.stderr, flush=True)
        os._exit(127)


def watch(child: int, owner: int, signals: int) -> int:
    """Waits for the command to end, ending it if need be. Returns its wait status."""
    sources = [0, signals]
    deadline = None
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return ended[1]
        readable = select.select(sources, [], [], 0.5)[0]
        stopping = os.getppid() != owner
        if signals in readable:
            stopping |= signal.SIGTERM in os.read(signals, 64)
        if 0 in readable:
            order = os.read(0, 64)
            stopping = True
            if not order:
                sources.remove(0)
            elif b"k" in order:
                deadline = 0.0
        if stopping and deadline is None:
            deadline = time.monotonic() + GRACE_SECONDS
            os.kill(child, signal.SIGTERM)
            os.kill(child, signal.SIGCONT)
        if deadline is not None and time.monotonic() >= deadline:
            os.kill(child, signal.SIGKILL)


def end_orphans() -> None:
    """Kills adopted processes. Each death hands over its own children, until none is left."""
    with contextlib.suppress(ChildProcessError):
        while sys.platform == "linux":
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
                    if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.002)


def main(owner: int, command: list[str]) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # A stopped supervisor would not see its owner die.
    if not owner:
        stand_in = os.getpid()
        if supervisor := os.fork():
            signal.signal(signal.SIGCONT, lambda *_: resume(supervisor))
            exit_with(os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1]))
        main(stand_in, command)
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    name = f"flame-scratch-{os.urandom(8).hex()}"
    scratch = os.environ["FLAME_SCRATCH"] = os.path.join(os.environ.get("TMPDIR") or "/tmp", name)
    child = start(command)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    status = os.waitstatus_to_exitcode(watch(child, owner, signals))
    end_orphans()
    if os.path.isdir(scratch):
        import shutil  # It is slow to import, and most commands make no such folder.

        shutil.rmtree(scratch, ignore_errors=True)
    if os.getppid() != owner and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # Where orphans cannot be adopted, the group is what is left.
    exit_with(status)


def resume(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # It has just been waited for.
        os.kill(pid, signal.SIGCONT)


def exit_with(status: int) -> None:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
