"""Flame clusters on this machine: the real servers that FLAME_HOME names, or a stand-in for them.

Flame listens on every interface, with no authentication, so the real ones run only in a Host.
"""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import uv

from bare_nodes import copy_packages
from namespaces import Host, end, why_no_namespaces
from process_watch import is_gone, until

INSTALLATION = os.environ.get("FLAME_HOME")
LEASE_SECONDS = 8
_SURVEY = """
import json, re, flamepy, grpc
# pyarrow cannot read Flame's listing, whose entries have no descriptor.
cache = grpc.insecure_channel(flamepy.FlameContext().cache_endpoint.partition("//")[2])
try:
    flights = list(cache.unary_stream("/arrow.flight.protocol.FlightService/ListFlights")(b""))
except grpc.RpcError as error:
    assert error.code() == grpc.StatusCode.UNIMPLEMENTED  # As from a newer Flame.
    flights = []
print(json.dumps({
    "applications": [a.name for a in flamepy.list_applications() if a.name[:3] != "flm"],
    "sessions": [session.id for session in flamepy.list_sessions()],
    "events": [event.message for session in flamepy.list_sessions() for event in session.events],
    "executors": [executor.metadata.id for executor in flamepy.list_executors()],
    "objects": [re.search(rb"[\\w-]+/[\\w-]+/\\w+", info)[0].decode() for info in flights],
    "nodes": [node.metadata.name for node in flamepy.list_nodes() if node.status.state == 1],
}))
"""


def why_no_flame():
    if not INSTALLATION:
        return "FLAME_HOME does not name an installation of Flame's servers"
    return why_no_namespaces()


class _Cluster:
    """Drivers run beside the servers, through `popen`. Workers have this Python, or `python`."""

    def __init__(self, cpus=2, gpus=0, python=sys.executable, variables=None, **options):
        self._closing = contextlib.ExitStack()
        # Short, for the sockets that Flame puts there.
        self.home = Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="flame")))
        self.packages = self.home / "lib/python{}.{}/site-packages".format(*sys.version_info)
        self.packages.mkdir(parents=True)
        copy_packages(self.packages, "flamepy")
        (self.home / "bin").mkdir()
        (self.home / "bin/uv").symlink_to(uv.find_uv_bin())
        self.host = None if why_no_namespaces() else Host("head")
        ports = (8080, 9090) if self.host else _free_ports()
        self.address = f"127.0.0.1:{ports[0]}"
        self.variables = {
            "HOME": str(self.home),
            "FLAME_ENDPOINT": f"http://{self.address}",
            "FLAME_CACHE_ENDPOINT": f"grpc://127.0.0.1:{ports[1]}",
            "FLAME_LEASE_SECONDS": str(LEASE_SECONDS),
        }
        self._node_variables = self.variables | {
            "PATH": f"{Path(python).parent}:/usr/bin:/bin:/usr/sbin:/sbin",
            "FLAME_HOME": str(self.home),
            "FLAME_SOCKET_DIR": str(self.home / "sockets"),
            "UV_PYTHON_DOWNLOADS": "never",
            "RUST_LOG": "off",  # After some faults Flame logs in a tight loop.
        }
        self._node_variables |= variables or {}
        try:
            if self.host:
                self._closing.callback(self.host.kill)
            self._start_servers(cpus, gpus, **options)
        except BaseException:
            self.close()
            raise

    def popen(self, *command, cwd, variables=None, **options):
        env = os.environ | self.variables | (variables or {})
        return subprocess.Popen(self._inside(command, cwd), cwd=cwd, env=env, **options)

    def start(self, *arguments, **variables):
        """A Python in the current folder, whose Runners are on this cluster."""
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE) | {"stderr": subprocess.STDOUT}
        variables = {"FLAME_BACKEND": "flame"} | variables
        command = sys.executable, "-u", *arguments
        process = self.popen(*command, cwd=Path.cwd(), variables=variables, text=True, **pipes)
        self._closing.callback(end, process)
        return process

    def drive(self, source, **variables):
        return self.start("-c", f"import os, time\nfrom flame_sdk import *\n{source}", **variables)

    def survey(self):
        """What the cluster holds, or None while it does not answer."""
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        printed = self.popen(sys.executable, "-c", _SURVEY, cwd=self.home, **pipes).communicate()[0]
        return json.loads(printed or "null")

    def leftovers(self):
        """What runs have left, after a moment for Flame to release their workers."""
        for _ in range(4):
            if not (left := [x for k, xs in self.survey().items() for x in xs if k != "nodes"]):
                break
        return left

    def processes(self, word):
        """Those on its nodes with this word in their last arguments."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline", "name"])
            if (process.info["environ"] or {}).get("FLAME_HOME") == str(self.home)
            and process.info["name"].startswith("python")
            and "-I" not in process.info["cmdline"]
            and word in " ".join(process.info["cmdline"][-3:])
        ]

    def workers(self):
        return self.processes("FLAME_RL_BOOT")

    def executors(self):
        return self.processes("flame_runner.executor")

    def kill_workers(self):
        """With the shells that would start them again. Their sockets stay behind."""
        for group in {os.getpgid(worker.pid) for worker in self.workers()}:
            os.killpg(group, signal.SIGKILL)

    def close(self):
        self._closing.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _inside(self, command, cwd):
        return self.host.command(*command, cwd=cwd) if self.host else list(map(str, command))

    def _serve(self, *command, **variables):
        with (self.home / "servers.log").open("a") as log:
            process = subprocess.Popen(
                self._inside(command, self.home),
                cwd=self.home,
                env=self._node_variables | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._closing.callback(end, process)
        return process

    def _wait_for_nodes(self, count):
        until(lambda: len((self.survey() or {"nodes": ()})["nodes"]) == count)


class RealFlame(_Cluster):
    """Flame gives a node the machine's cores, so more CPUs take more nodes. Storage is on disk."""

    def _start_servers(
        self, cpus, gpus, cache_megabytes=None, policies=("priority", "drf", "gang")
    ):
        cache = {"endpoint": self.variables["FLAME_CACHE_ENDPOINT"], "network_interface": "lo"}
        if cache_megabytes:
            cache["eviction"] = {"max_memory": f"{cache_megabytes}M"}
        else:
            cache["storage"] = str(self.home / "cache")
        cluster = {"name": "test", "endpoint": self.variables["FLAME_ENDPOINT"]}
        cluster["policies"] = policies
        cluster |= {"storage": f"fs://{self.home}/data", "executors": {"shim": "host"}}
        (self.home / "cluster.yaml").write_text(json.dumps({"cluster": cluster, "cache": cache}))
        self._gpus, self._managers = gpus, []
        self._cache = self._serve(*self._server("object-cache"))
        self._session_manager = self._serve(*self._server("session-manager"))
        self._wait_for_nodes(0)
        for number in range(math.ceil(cpus / len(os.sched_getaffinity(0)))):
            self._managers.append(self._start_manager(number))
        self._wait_for_nodes(len(self._managers))

    def leftovers(self):
        """With the sessions on disk, which Flame would list again after a restart."""
        listed = super().leftovers()
        return sorted({*listed, *(path.name for path in self.home.glob("data/sessions/*"))})

    def restart_managers(self, *, after_draining=True):
        """Flame drops a node's workers once its executor manager has been away for 30 s."""
        bound = set(self.survey()["executors"] if after_draining else ())
        for manager in self._managers:
            _kill_server(manager)
        until(lambda: not bound.intersection(self.survey()["executors"]), 120)
        self._managers = list(map(self._start_manager, range(len(self._managers))))

    def restart_cache(self):
        _kill_server(self._cache)
        self._cache = self._serve(
            "bash", "-c", 'sleep 2; exec "$@"', "-", *self._server("object-cache")
        )

    def restart_session_manager(self):
        _kill_server(self._session_manager)
        self._session_manager = self._serve(*self._server("session-manager"))

    def _start_manager(self, number):
        named = ["unshare", "--uts", "bash", "-c", 'hostname "$0" && exec "$@"', f"node{number}"]
        gpus = ",".join(map(str, range(0 if number else self._gpus)))
        return self._serve(*named, *self._server("executor-manager"), CUDA_VISIBLE_DEVICES=gpus)

    def _server(self, name):
        return Path(INSTALLATION, "bin", f"flame-{name}"), "--config", self.home / "cluster.yaml"


class StandIn(_Cluster):
    """tests/flame_stand_in.py, behind the real flamepy."""

    def _start_servers(self, cpus, gpus, cache_megabytes=1024, is_newer=False):
        program = Path(__file__).with_name("flame_stand_in.py")
        gpus = ",".join(map(str, range(gpus)))
        command = [sys.executable, program, cpus, cache_megabytes]
        if is_newer:
            command.append("newer")
        self._serve(*command, CUDA_VISIBLE_DEVICES=gpus)
        self._wait_for_nodes(1)

    def add_surplus_workers(self):
        self._signal(signal.SIGUSR2)

    def restart_managers(self, *, after_draining=True):
        workers = self.workers()
        self._signal(signal.SIGUSR1 if after_draining else signal.SIGHUP)
        until(lambda: all(is_gone(worker.pid) for worker in workers))

    def restart_session_manager(self):
        self._signal(signal.SIGWINCH)

    def _signal(self, number):
        (server,) = self.processes("flame_stand_in.py")
        server.send_signal(number)


def _free_ports():
    """For the session manager, which also takes the next one, and for the cache."""
    while True:
        with (
            contextlib.suppress(OSError, OverflowError),
            socket.create_server(("127.0.0.1", 0)) as first,
        ):
            port = first.getsockname()[1]
            with (
                socket.create_server(("127.0.0.1", port + 1)),
                socket.create_server(("127.0.0.1", port + 2)),
            ):
                return port, port + 2


def _kill_server(process):
    """Only the server itself, and not the workers that it has started."""
    psutil.Process(process.pid).children()[0].kill()
    process.wait()


needs_flame = pytest.mark.skipif(bool(why_no_flame()), reason=why_no_flame())
KINDS = [
    pytest.param(RealFlame, marks=needs_flame, id="real"),
    pytest.param(StandIn, id="stand-in"),
]
