"""One shard's copy of the learner."""

import logging
import pickle
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn, optim

from flame_rl.data.batch import Batch
from flame_rl.data.rollout import Rollouts, join, step_reader
from flame_rl.errors import ContractError
from flame_rl.nn.collectives import BackwardAveraging, current_shard, gather
from flame_rl.policy.torch_networks import to_array
from flame_rl.rollout.request import MIRRORED, SOLE_POLICY, RolloutResult
from flame_rl.spaces import Array
from flame_rl.training.learner import PolicyLearner, steps_of

_OF_THE_SHARD = "connectors.learner."
"""These connectors may follow episodes, so each shard keeps its own."""

log = logging.getLogger("flame")


class ShardUpdate(NamedTuple):
    """What a shard's update has come to.

    Attributes:
        state: Its pickled weights and state, or None if they are those of shard 0.
    """

    steps: int
    metrics: dict[str, Any]
    state: bytes | None


class Replica(PolicyLearner):
    """Learns from one shard's steps, in step with the other shards."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        parameters = _parameters_in([self._actor, vars(self._algorithm)], depth=5)
        self._ordered_parameters = list(dict.fromkeys(parameters))
        self._averaging = BackwardAveraging(self._ordered_parameters)

    def learn_together(
        self, results: list[RolloutResult], iteration: int, progress: float
    ) -> ShardUpdate:
        shard, found = current_shard(), steps_of(results, SOLE_POLICY, MIRRORED)
        assert shard
        shard.weight, metrics = found[0].steps if found else 0, {}
        # Only envs that have failed leave a shard with no steps.
        if all(gather("the start of its update", shard.weight)) and found:
            metrics = self.update(*found, iteration, progress)
            metrics = {k: x.detach() if isinstance(x, Tensor) else x for k, x in metrics.items()}
        else:
            log.warning("Iteration %d has no update, as a shard's envs all failed.", iteration)
        self._agree()
        state = pickle.dumps({"weights": self.weights, "learner": self.state_dict()}, 5)
        checksums = gather("its state", zlib.crc32(state))
        is_own = not shard.index or checksums[shard.index] != checksums[0]
        return ShardUpdate(int(shard.weight), metrics, state if is_own else None)

    def _update_connectors(self, steps: Batch | Rollouts, moments: list[Any]) -> None:
        actor, critic = self._task._for_actor, self._task._for_critic
        if actor.has_own_update:  # A user's connector has no moments to send.
            super()._update_connectors(join(gather("its steps", steps.to_batch())), [])
            return
        for preprocessor in dict.fromkeys([actor, critic]):
            own = moments
            if preprocessor is not actor or not moments:
                own = [preprocessor.moments(step_reader(steps.to_batch(), 0))]
            for of_shard in gather("its observations' moments", own):
                for measured in of_shard:
                    preprocessor.absorb(measured)

    def _agree(self) -> None:
        """Checks the parameters, and gives every shard the first one's buffers."""
        shared = {k: x for k, x in self.weights.items() if not k.startswith(_OF_THE_SHARD)}
        own = _checksum(map(to_array, self._ordered_parameters)), _checksum(shared.values())
        parameters, policies = zip(*gather("the end of its update", own), strict=True)
        if len(set(parameters)) > 1:
            raise ContractError(
                "The shards' parameters differ after an update. With shards, change them only "
                "through FlatAdam, or backward and a torch optimizer, and at a learning rate that "
                "depends on no shard's own steps. mean_over_shards gives one figure to all. Or "
                "start a run with shards=0."
            )
        if len(set(policies)) > 1:
            shard = current_shard()
            first = gather("its buffers", {} if shard and shard.index else shared)[0]
            self._load_policy({"weights": self.weights | first})


def _parameters_in(value: Any, depth: int) -> Iterator[Tensor]:
    """Those of modules and optimizers, and bare ones, also within containers and other objects."""
    if isinstance(value, Tensor):
        if value.is_leaf and value.requires_grad:
            yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, optim.Optimizer):
        yield from (parameter for group in value.param_groups for parameter in group["params"])
    elif depth and not callable(value) and not type(value).__module__.startswith("flame_rl."):
        members = (
            value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        )
        for member in members.values() if isinstance(members, dict) else members:
            yield from _parameters_in(member, depth - 1)


def _checksum(arrays: Iterable[Array]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
