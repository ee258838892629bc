"""Accounts for the resources of one machine, GPU by GPU."""

import functools
import math
from collections import Counter

from flame_runner.resources import Amounts, usable_cores, usable_memory, visible_gpus

_ROUNDING = 1e-9


class ResourceLedger:
    """What this machine has of each resource, and how much executors hold."""

    def __init__(self, declared: Amounts) -> None:
        self._declared = declared
        self._used: Counter[str] = Counter()
        self._gpu_use: Counter[str] = Counter()

    @functools.cached_property
    def _gpus(self) -> list[str]:
        found = visible_gpus()
        count = int(self._declared.get("gpu", len(found)))
        return found[:count] if count <= len(found) else [str(index) for index in range(count)]

    def capacity(self, resource: str) -> float:
        if resource == "gpu":
            return len(self._gpus)
        if resource in self._declared:
            return self._declared[resource]
        return {"cpu": usable_cores, "memory": usable_memory}.get(resource, int)()

    def take(self, needs: Amounts) -> list[str] | None:
        """Reserves `needs` and returns the GPUs given, or None if they are not free."""
        if any(self._used[name] + n > self.capacity(name) + _ROUNDING for name, n in needs.items()):
            return None
        gpus = []
        if share := min(needs.get("gpu", 0), 1):
            roomy = [gpu for gpu in self._gpus if self._gpu_use[gpu] + share <= 1 + _ROUNDING]
            # The fullest first, which leaves whole GPUs for those who need one.
            gpus = sorted(roomy, key=lambda gpu: -self._gpu_use[gpu])[: math.ceil(needs["gpu"])]
            if len(gpus) < math.ceil(needs["gpu"]):
                return None
        self._used.update(needs)
        self._gpu_use.update(dict.fromkeys(gpus, share))
        return gpus

    def give_back(self, needs: Amounts, gpus: list[str]) -> None:
        self._used.subtract(needs)
        self._gpu_use.subtract(dict.fromkeys(gpus, min(needs.get("gpu", 0), 1)))
