"""The parts of a run that are particular to `engine="device"`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from flame_rl.algorithms.settings import Settings
from flame_rl.device.collector import DeviceCollector
from flame_rl.device.envs import as_on_device, within_memory
from flame_rl.device.source import DeviceSource
from flame_rl.envs.info import EnvInfo
from flame_rl.envs.spec import EnvSpec
from flame_rl.envs.tensors.foreign import ForeignEnvs
from flame_rl.errors import InputError
from flame_rl.policy.torch_networks import find_device
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.training import resolve
from flame_rl.training.config import RunConfig
from flame_rl.training.learner import PolicyLearner
from flame_rl.training.run_envs import RunEnvs

_INSPECTED_ENVS = 2


class DeviceRun:
    """Foreign envs are kept from their inspection, as a simulator may start only once in a process.

    Args:
        is_local: Whether any executors are on this machine.
    """

    def __init__(self, config: RunConfig, kind: type[Settings], is_local: bool) -> None:
        self._config, self._kind, self._options = config, kind, config.run_settings(kind)
        if is_local or not self._options.shards:
            find_device(config.device)
        self._foreign: ForeignEnvs | None = None
        self._collector: DeviceCollector | None = None

    def open_envs(self, *arguments: Any) -> RunEnvs:
        """Takes the arguments of a RunEnvs."""
        needs_gpus = self._options.shards and str(self._config.device) == "cuda"
        envs = RunEnvs(*arguments, inspect_foreign=self._inspect, gpus=1 if needs_gpus else 0)  # type: ignore[misc]
        spec = envs.specs["train"]
        if envs.settings.info_keys and not spec.is_foreign:
            raise InputError(f'{spec.name} has no info with engine="device". Leave info_keys out.')
        envs.infos["train"] = as_on_device(spec, envs.infos["train"], self._config.device)
        return envs

    def source(self, envs: RunEnvs, learner: PolicyLearner) -> DeviceSource:
        self._collector = self.collectors(envs, learner)(self._foreign)
        self._foreign = None
        return DeviceSource(envs, envs.settings, learner, self._collector)

    def collectors(self, envs: RunEnvs, learner: PolicyLearner) -> Callable[..., DeviceCollector]:
        """What builds one, in any process."""
        task = learner._task
        if self._options.symmetry and (task._for_actor.lookback or task._for_critic.lookback):
            raise InputError(
                'With engine="device", symmetry does not go with a connector that reads earlier '
                "steps. Keep those in the env's own observation."
            )
        spec, info = envs._served["train"], envs.infos["train"]
        spec = spec if self._options.shards else envs.specs["train"]
        return functools.partial(DeviceCollector, spec, info, self._options.deterministic_physics)

    def close(self) -> None:
        for opened in filter(None, (self._foreign, self._collector)):
            opened.close()  # type: ignore[attr-defined]
        self._foreign = self._collector = None

    def _inspect(self, spec: EnvSpec) -> EnvInfo:
        config, is_elsewhere = self._config, bool(self._options.shards)
        size = _INSPECTED_ENVS if is_elsewhere else resolve.foreign_envs(config, self._kind)
        device = torch.device("cpu" if is_elsewhere else config.device)
        seed = derive(config.seed or 0, Purpose.BUILDING, 1)
        with within_memory(size, device), isolated(seed):
            self._foreign = ForeignEnvs(spec, size, seed, device)
        info = self._foreign.describe()
        if is_elsewhere:
            self.close()
        return info
