"""Hosts for test clusters: each has its own network, processes, mounts and name."""

import contextlib
import functools
import signal
import socket
import subprocess

import psutil

_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]


@functools.cache
def why_no_namespaces():
    trial = [*_UNSHARE, "ip", "link", "add", "type", "veth"]
    try:
        result = subprocess.run(trial, capture_output=True, text=True)
    except OSError as error:
        return f"namespaces cannot be made here: {error}"
    return f"namespaces cannot be made here: {result.stderr}" if result.returncode else ""


class Host:
    """Its first process waits on a pipe from us, so all in it ends if we do."""

    def __init__(self, name):
        self.name = name
        wait = 'hostname "$0" && ip link set lo up && echo up && cat; exit'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen([*_UNSHARE, "bash", "-c", wait, name], **pipes)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def command(self, *command, cwd="/"):
        enter = ["nsenter", "--target", self.pid, "--net", "--uts", "--pid", "--mount"]
        return [str(part) for part in (*enter, "env", f"--chdir={cwd}", *command)]

    def shell(self, script, *arguments):
        subprocess.run(self.command("bash", "-ec", script, "bash", *arguments), check=True)

    def kill(self):
        self._holder.communicate()


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)  # nsenter must reap its child, or that namespace can never end.
    process.send_signal(signal.SIGKILL)
    process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
