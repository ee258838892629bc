"""What `flame doctor` checks. The checks run on executors, so they see what training would."""

import functools
import os
import platform
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from flame_rl.viz import rendering
from flame_runner.resources import visible_gpus
from flame_sdk import FlameError, Runner

CHECK_SECONDS = 120


class Finding(NamedTuple):
    """The result of one check on one node."""

    verdict: Literal["ok", "note", "FAIL"]
    """A note is something that training can do without."""
    subject: str
    detail: str
    remedy: str = ""


def examine(backend: str | None, address: str | None) -> dict[str, list[Finding]]:
    """The findings of each node that has an executor, by host name."""
    try:
        with Runner(
            "doctor", dependencies=["flame-rl"], backend=backend, address=address
        ) as runner:
            return _check_nodes(runner, _find_nodes(runner))
    except FlameError as error:
        remedy = "No executor ran a function, so nothing else was checked. Fix this first."
        return {socket.gethostname(): [Finding("FAIL", "function", str(error), remedy)]}


def _find_nodes(runner: Runner) -> dict[str, int]:
    """An affinity key for each node. Keys spread over a cluster's executors as those start."""
    ask = runner.service(lambda: (socket.gethostname(), os.getpid()), timeout=CHECK_SECONDS)
    keys, deadline = range(max(runner.workers, 1)), time.monotonic() + CHECK_SECONDS
    while True:
        answers = runner.get([runner.submit(ask, affinity=key) for key in keys])
        if len(set(answers)) == len(keys) or time.monotonic() > deadline:
            return {host: key for key, (host, _) in enumerate(answers)}
        time.sleep(0.1)


def _check_nodes(runner: Runner, keys: dict[str, int]) -> dict[str, list[Finding]]:
    # Executors import this module too, and lack the packages of this one.
    from flame_runner.provision.job import COLLECTOR_NEEDS, EXECUTOR_NEEDS

    checks = {
        "python": _python,
        "packages": functools.partial(_packages, [*EXECUTOR_NEEDS, *COLLECTOR_NEEDS]),
        "library path": _library_path,
        "episode": _episode,
        "rendering": _rendering,
        "gpus": _gpus,
    }
    findings = {host: [Finding("ok", "function", "ran")] for host in sorted(keys)}
    # A call for each check, so that one which crashes its executor hides none of the others.
    futures = []
    for subject, check in checks.items():
        service = runner.service(check, timeout=CHECK_SECONDS, retries=0)
        for host, key in keys.items():
            future = runner.submit(service, [subject], affinity=key, label="The check")
            futures.append((host, subject, future))
    for host, subject, future in futures:
        try:
            findings[host].append(future.get())
        except FlameError as error:
            remedy = "Reinstall flame-rl, or run `flame cache prune` to have uv build afresh."
            findings[host].append(Finding("FAIL", subject, str(error).partition("\n")[0], remedy))
    return findings


def _python(subject: str) -> Finding:
    return Finding("ok", subject, f"{platform.python_version()} at {sys.executable}")


def _packages(required: list[str], subject: str) -> Finding:
    versions = {name: _version(name) for name in [*required, "mujoco", "torch"]}
    if missing := " ".join(name for name in required if not versions[name]):
        return Finding("FAIL", subject, f"missing: {missing}", f"Run: pip install {missing}")
    listing = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return Finding("ok", subject, listing)


def _library_path(subject: str) -> Finding:
    name = "DYLD_FALLBACK_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    path = os.environ.get(name, "")
    if absent := [entry for entry in path.split(":") if entry and not Path(entry).is_dir()]:
        remedy = f"Take {', '.join(absent)} out of {name}: there is no such folder."
        return Finding("note", subject, path, remedy)
    return Finding("ok", subject, path or "empty")


def _episode(subject: str) -> Finding:
    import gymnasium

    from flame_rl.data.episode import Episode

    names, lengths = ["CartPole-v1"], []
    if _version("mujoco"):
        names.append(max(name for name in gymnasium.registry if name.startswith("Hopper-v")))
    for name in names:
        with gymnasium.make(name) as env:
            env.action_space.seed(0)
            episode = Episode(env.reset(seed=0)[0])
            while not episode.done:
                action = env.action_space.sample()
                obs, reward, terminated, truncated, _ = env.step(action)
                episode.add(action, obs, float(reward), terminated, truncated)
        lengths.append(f"{len(episode)} steps of {name}")
    return Finding("ok", subject, ", ".join(lengths))


def _rendering(subject: str) -> Finding:
    if not _version("mujoco"):
        return Finding("note", subject, "no MuJoCo", "Run: pip install 'gymnasium[mujoco]'")
    chosen, names = os.environ.get("MUJOCO_GL"), rendering.backends()
    with ThreadPoolExecutor() as threads:
        faults = dict(zip(names, threads.map(rendering.fault, names), strict=True))
    working = [name for name in names if not faults[name]]
    if not working:
        detail = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
        remedy = f"Only videos and pixel observations need it. {rendering.INSTALL}"
        return Finding("note", subject, detail, remedy)
    if chosen and faults[chosen]:
        detail = f"MUJOCO_GL={chosen} fails: {faults[chosen]}"
        return Finding("note", subject, detail, f"Set MUJOCO_GL={working[0]}, which works.")
    return Finding("ok", subject, f"works with MUJOCO_GL={' or '.join(working)}")


def _gpus(subject: str) -> Finding:
    if not (gpus := visible_gpus()):
        remedy = "Training uses the CPU. For a GPU, check nvidia-smi and CUDA_VISIBLE_DEVICES."
        return Finding("note", subject, "none", remedy)
    detail = f"{len(gpus)} visible: {', '.join(gpus)}"
    if _version("torch").endswith("+cpu"):
        return Finding("note", subject, detail, "This torch is CPU-only. Install a CUDA build.")
    return Finding("ok", subject, detail)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
