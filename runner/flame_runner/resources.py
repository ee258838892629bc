"""What an executor needs, and what this machine has."""

import contextlib
import math
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from flame_runner.errors import FlameError, FlameErrorCode

Amounts = Mapping[str, float]


@dataclass(frozen=True)
class ResourceRequirement:
    """What each executor of a service reserves. `memory` is in bytes; `gpu` may be a share."""

    cpu: float = 0
    memory: int = 0
    gpu: float = 0
    resources: Amounts = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_amounts({"cpu": self.cpu, "memory": self.memory, "gpu": self.gpu, **self.resources})
        if self.gpu > 1 and self.gpu % 1:
            raise _invalid(f"gpu={self.gpu} is neither a share of one GPU nor a whole number.")

    @classmethod
    def from_string(cls, text: str) -> "ResourceRequirement":
        """Reads `cpu=1,mem=1g,gpu=0`. Any other name is a named resource."""
        amounts: dict[str, float] = {}
        for item in filter(str.strip, text.split(",")):
            match = re.fullmatch(
                r"\s*([\w.-]+)\s*=\s*(\d*\.?\d+)\s*(?:([kmgt])i?)?b?\s*", item, re.I
            )
            if not match:
                raise _invalid(f"Cannot read {item!r} in {text!r}. Write it as 'cpu=1,mem=1g'.")
            name = "memory" if match[1].lower() == "mem" else match[1]
            name = name.lower() if name.lower() in ("cpu", "memory", "gpu") else name
            if name in amounts or (match[3] and name != "memory"):
                raise _invalid(f"In {text!r}, give {name} once, and a unit only for memory.")
            amounts[name] = float(match[2]) * 1024 ** " kmgt".index((match[3] or " ").lower())
        cpu, memory, gpu = (amounts.pop(name, 0) for name in ("cpu", "memory", "gpu"))
        return cls(cpu, int(memory), gpu, amounts)

    def _amounts(self) -> dict[str, float]:
        everything = {"cpu": self.cpu, "memory": self.memory, "gpu": self.gpu, **self.resources}
        return {name: amount for name, amount in everything.items() if amount}


def check_amounts(amounts: Amounts) -> None:
    for name, amount in amounts.items():
        if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            raise _invalid(f"The amount of {name} must be a number, 0 or more, not {amount!r}.")


def _invalid(message: str) -> FlameError:
    return FlameError(FlameErrorCode.INVALID_ARGUMENT, message)


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, by its affinity and its control group's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for folder in _cgroup_folders(cgroups, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def usable_memory(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroup_folders(cgroups, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """This process's control groups and those above them, in both versions of the layout."""
    folders = [root, root / controller]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                top = root / controller if controllers else root
                folders += [top / level for level in (group, *group.parents)]
    return folders


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, chosen.split(",")) if name and name != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"^GPU (\d+):", listing, re.MULTILINE)
