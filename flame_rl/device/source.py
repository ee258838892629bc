"""The Source that collects in the learner's own process."""

from flame_rl.algorithms.settings import Settings
from flame_rl.device.collector import DeviceCollector, on_host
from flame_rl.rollout.request import ActingPolicies, RolloutResult, RolloutState
from flame_rl.training.learner import PolicyLearner
from flame_rl.training.protocols import RolloutPlan
from flame_rl.training.run_envs import RunEnvs
from flame_rl.training.source import RolloutSource


class DeviceSource(RolloutSource):
    """It has one group, whose state stays on the device until a checkpoint asks for it."""

    def __init__(
        self, envs: RunEnvs, settings: Settings, learner: PolicyLearner, collector: DeviceCollector
    ) -> None:
        super().__init__(envs, settings)
        self._learner, self._collector = learner, collector

    def submit(self, plan: RolloutPlan, iteration: int) -> None:
        self._prepare(plan._replace(acting=ActingPolicies({})), iteration)

    def result(self) -> list[RolloutResult]:
        return [self._collector.collect(self._in_full(self._requests[0]), self._learner)]

    def state_dict(self) -> dict[int, RolloutState]:
        return on_host(super().state_dict())  # type: ignore[no-any-return]
