"""Real Ray clusters that reach no outside address, and leave nothing behind.

Where namespaces cannot be made, a cluster of one node runs on loopback instead.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from namespaces import Host, end, free_port, why_no_namespaces


class Cluster:
    """A head, to which nodes can be added. Drivers run on the head, through `command`."""

    def __init__(self, cpus, python=sys.executable, *, nodes=False, resources=None, gpus=0):
        self._closing = contextlib.ExitStack()
        # Short, for the sockets that Ray puts there.
        self.folder = Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks cloud metadata.
        self.head = None if why_no_namespaces() else Host("head")
        self.hosts = []
        ip, port = "10.77.0.1" if nodes else "127.0.0.1", free_port()
        self.address = f"{ip}:{port}"
        self._quiet = {
            "HOME": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if nodes else "0",
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_timeout_ms": "2000",
            "RAY_health_check_failure_threshold": "3",
        }
        self.variables = self._quiet | {"RAY_ADDRESS": self.address, "RAY_TMPDIR": str(self.folder)}
        try:
            if self.head:
                self._closing.callback(self.head.kill)
            if nodes:
                self.head.shell(
                    f"ip link add hub type bridge; ip address add {ip}/24 dev hub; "
                    "ip link set hub up; ip route add default dev hub"
                )
            options = ["--head", f"--port={port}", "--include-dashboard=false"]
            options += [f"--temp-dir={self.folder}/ray", f"--num-gpus={gpus}"]
            options += [f"--resources={json.dumps(resources or {})}"]
            self._start(self.head, python, ip, cpus, options, os.environ | self._quiet)
        except BaseException:
            self.close()
            raise

    def add_node(self, python, cpus=1, hidden=(), variables=None):
        """A node that sees empty folders in place of the `hidden` ones."""
        number = len(self.hosts) + 2
        host, ip = Host(f"node{number}"), f"10.77.0.{number}"
        self.hosts.append(host)
        self._closing.callback(host.kill)
        ends = f"{host.name} netns {self.head.pid} type veth peer name eth0 netns {host.pid}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        self.head.shell(f"ip link set {host.name} master hub up")
        host.shell(
            f"ip address add {ip}/24 dev eth0; ip link set eth0 up; ip route add default dev eth0; "
            'for folder; do [[ ! -d $folder ]] || mount -t tmpfs none "$folder"; done; '
            'echo {} >"$1/ray_bootstrap_config.yaml"',
            *(self.folder, *hidden),
        )
        bare = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"} | self._quiet | (variables or {})
        self._start(host, python, ip, cpus, [f"--address={self.address}"], bare)
        return host

    def cut_off(self, host):
        self.head.shell(f"ip link set {host.name} nomaster")

    def command(self, *command, cwd):
        return self.head.command(*command, cwd=cwd) if self.head else list(map(str, command))

    def popen(self, *command, cwd, variables=None, **options):
        env = os.environ | self.variables | (variables or {})
        return subprocess.Popen(self.command(*command, cwd=cwd), cwd=cwd, env=env, **options)

    def close(self):
        self._closing.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self, host, python, ip, cpus, options, variables):
        command = [python, "-m", "ray.scripts.scripts", "start", "--block", *options]
        command += [f"--node-ip-address={ip}", f"--num-cpus={cpus}", "--disable-usage-stats"]
        command += ["--object-store-memory=500000000", "--include-log-monitor=false"]
        log = self.folder / f"{host.name if host else 'head'}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                host.command(*command) if host else command,
                env=variables | {"PYTHONUNBUFFERED": "1"},
                executable=shutil.which("nsenter") if host else None,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._closing.callback(end, process)
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
