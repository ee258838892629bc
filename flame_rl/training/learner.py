"""An algorithm at work: its updates, and all of its state as plain data."""

import contextlib
import copy
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from flame_rl.algorithms import Algorithm
from flame_rl.algorithms.experience import Experience
from flame_rl.algorithms.returns import ReturnScale
from flame_rl.algorithms.settings import Settings
from flame_rl.algorithms.task import Task
from flame_rl.connectors.base import LearnerConnector
from flame_rl.envs import spaces, trees
from flame_rl.episodes.batch import Batch
from flame_rl.errors import ContractError, InputError
from flame_rl.rollout.blueprint import Network
from flame_rl.rollout.heads import under
from flame_rl.rollout.orders import Probe
from flame_rl.seeding import Purpose, derive, isolated
from flame_rl.storage import policies

_TENSOR = "torch.Tensor"
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")
_NOT_INHERITED = ("connectors.learner.", "actor.spread")

log = logging.getLogger("flame")


class _NotData(Exception):
    pass


class Learner:
    def __init__(self, kind: type[Algorithm], settings: Settings, task: Task, seed: int) -> None:
        self._task, self._seed, self._threads = task, seed, settings.learner_threads
        with self._isolated():
            self._algorithm = kind(settings, task)
        self.weights = task._weights()
        """The present policy, in arrays that are replaced and never changed."""
        self.blueprint = task._blueprint
        self._unsaved: set[str] = set()

    def update(self, batch: Batch, iteration: int, progress: float) -> dict[str, Any]:
        task = self._task
        with self._isolated(iteration):
            rewritten = batch.copy() if task._for_actor.pipelines.learner else batch
            for connector in task._for_actor.pipelines.learner:
                _rewrite(connector, rewritten)
            metrics = self._algorithm.update(Experience(rewritten, task), progress)
            task._observe(batch)  # Only now: the update had to see what the policy saw.
            return self._accept(metrics, iteration)

    def evolve(
        self, generation: Any, moments: list[Any], iteration: int, progress: float
    ) -> dict[str, Any]:
        """As `update`, for an evolution strategy. `moments` has those of each group."""
        with self._isolated(iteration):
            metrics = self._algorithm.update(generation, progress)
            for measured in moments:
                self._task._for_actor.absorb(measured)
            return self._accept(metrics, iteration)

    @property
    def actor_size(self) -> int:
        assert self._task._actor
        return sum(parameter.numel() for parameter in self._task._actor.parameters())

    @contextlib.contextmanager
    def _isolated(self, *iteration: int) -> Iterator[None]:
        try:
            with isolated(derive(self._seed, Purpose.LEARNING, *iteration), self._threads):
                yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
            raise InputError(
                f"The learner ran out of memory on {self._task.device}. Lower hidden, minibatch, "
                "capacity, envs or horizon, or use a smaller network."
            ) from error

    def _accept(self, metrics: Any, iteration: int) -> dict[str, Any]:
        task = self._task
        weights = task._weights()
        modules = [
            value for value in vars(self._algorithm).values() if isinstance(value, nn.Module)
        ]
        finite = all(np.isfinite(array).all() for array in weights.values()) and all(
            p.isfinite().all() for m in modules if m is not task._actor for p in m.parameters()
        )
        if not finite:
            raise ContractError(
                f"The update of iteration {iteration} made weights NaN or infinite, so they were "
                "not kept. Lower the learning rate, or look at the scale of observations and "
                "rewards."
            )
        if not isinstance(metrics, dict | None):
            raise ContractError(f"update must return a dict of metrics, not {metrics!r:.60}.")
        self.weights = weights
        return metrics or {}

    def state(self) -> dict[str, Any]:
        """All that the next update depends on, but for `weights`. That update may change it."""
        attributes = {}
        for name, value in vars(self._algorithm).items():
            try:
                attributes[name] = _save(value)
            except _NotData:
                constant = isinstance(value, Task | Settings | torch.device) or callable(value)
                if not constant and name not in self._unsaved:
                    self._unsaved.add(name)
                    log.warning(
                        "Checkpoints leave out the algorithm's %s, a %s. If it changes, give it "
                        "state_dict and load_state_dict.",
                        *(name, type(value).__name__),
                    )
        critic = self._task._preprocessors().get("critic")
        return {"attributes": attributes, "critic_connectors": critic and critic.state_dict()}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self._load_policy(checkpoint)
        for name, saved in checkpoint["learner"]["attributes"].items():
            setattr(self._algorithm, name, self._load(getattr(self._algorithm, name, None), saved))

    def start_from(self, stored: dict[str, Any], source: Path) -> None:
        """Takes another run's networks and normalizer, and leaves optimizers fresh."""
        self.check_fits(stored["blueprint"], source, bounds=False)
        fresh = {key: x for key, x in self.weights.items() if key.startswith(_NOT_INHERITED)}
        acting = {k: x for k, x in stored["weights"].items() if not k.startswith(_NOT_INHERITED)}
        self._load_policy(stored | {"weights": acting | fresh})
        for name, saved in stored.get("learner", {}).get("attributes", {}).items():
            # A critic's outputs mean nothing without their scale.
            ours = getattr(self._algorithm, name, None)
            if isinstance(ours, nn.Module | ReturnScale) and ours is not self._task._actor:
                try:
                    self._load(ours, saved)
                except RuntimeError:
                    log.warning(
                        "The %s of %s has another shape, so it starts afresh.", name, source
                    )

    def check_fits(self, described: dict[str, Any], source: Path, *, bounds: bool) -> None:
        if problem := spaces.mismatch(policies.spaces_of(described), self.blueprint, bounds=bounds):
            raise InputError(f"{source} is for another env: {problem}. Use one with its spaces.")
        policies.check_connectors(described, self.blueprint.pipelines, source)
        own = described["network"]["kind"] == "own"
        for name in (
            "kind",
            "head",
            "memory",
            "memory_size",
            *("hidden", "activation") * (not own),
        ):
            if (theirs := getattr(Network(**described["network"]), name)) != getattr(
                self.blueprint.network, name
            ):
                raise InputError(
                    f"The network of {source} has {name}={theirs!r}, and this run's has "
                    f"{getattr(self.blueprint.network, name)!r}. Use the same network and settings."
                )
        if described["network"]["outputs"] != self.blueprint.network.outputs:
            raise InputError(f"The network of {source} has other outputs. Use the same dueling.")

    def _load_policy(self, stored: dict[str, Any]) -> None:
        task, actor = self._task, under(stored["weights"], "actor.")
        assert task._actor
        try:
            task._actor.load_state_dict({key: torch.tensor(value) for key, value in actor.items()})
        except RuntimeError as error:
            raise InputError(f"The stored weights do not fit this network. {error}") from None
        task._for_actor.load_state_dict(under(stored["weights"], "connectors."))
        critic, saved = (
            task._preprocessors().get("critic"),
            stored.get("learner", {}).get("critic_connectors"),
        )
        if critic and saved and saved.keys() == critic.state_dict().keys():
            critic.load_state_dict(saved)
        self.weights = task._weights()

    def _load(self, present: Any, saved: Any) -> Any:
        """The saved value, put into the present one wherever others may refer to that."""
        if _has_state(present):
            present.load_state_dict(self._load(None, saved))
            return present
        if isinstance(present, np.random.Generator):
            present.bit_generator.state = saved
            return present
        if (
            isinstance(saved, tuple)
            and len(saved) == 2
            and isinstance(saved[0], str)
            and saved[0] == _TENSOR
        ):
            if isinstance(present, torch.Tensor) and present.shape == saved[1].shape:
                present.data.copy_(torch.tensor(saved[1]))
                return present
            return torch.tensor(saved[1], device=self._task.device)
        if isinstance(saved, dict):
            parts = present if isinstance(present, dict) else {}
            loaded = copy.copy(parts)  # A defaultdict or a Counter stays one.
            loaded.clear()
            for key, value in saved.items():
                loaded[key] = self._load(parts.get(key), value)
            return loaded
        if isinstance(saved, list | tuple):
            items = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
            return type(saved)(self._load(items.get(i), value) for i, value in enumerate(saved))
        return saved


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build a learner, anywhere."""

    algorithm: type[Algorithm]
    settings: Settings
    probe: Probe
    device: Any
    network: Any
    connectors: Any
    seed: int

    def build(self) -> Learner:
        task = Task(self.probe, self.settings, self.device, self.network, self.connectors)
        return Learner(self.algorithm, self.settings, task, self.seed)


def _has_state(value: Any) -> bool:
    """A class such as nn.Tanh has the methods too, but nothing to save."""
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def _rewrite(connector: LearnerConnector, batch: Batch) -> None:
    call: Any = connector
    if (returned := call(batch)) is not None and returned is not batch:
        raise ContractError(
            f"{connector!r} returned {returned!r:.60}, which would be ignored. Change the episodes "
            "in place, through their set_* calls, and return nothing."
        )
    for name, column in (("a reward", "rewards"), ("an observation", "observations")):
        if not all(np.isfinite(leaf).all() for leaf in trees.leaves(batch.table[column])):
            raise ContractError(f"{connector!r} made {name} NaN or infinite. Mend it.")


def _save(value: Any) -> Any:
    if _has_state(value):
        return _save(value.state_dict())
    if isinstance(value, torch.Tensor):
        return _TENSOR, value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, np.random.Generator):
        return _save(value.bit_generator.state)
    if isinstance(value, dict):
        return {_save(key): _save(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_save, value))
    if isinstance(value, int | float | str | None):
        return value
    raise _NotData
