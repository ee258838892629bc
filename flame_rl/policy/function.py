"""Any function from an observation to an action, as a policy that executors can play."""

import io
import pickle
import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flame_rl.connectors import ActionMask, Pipelines
from flame_rl.data.batch import Table
from flame_rl.envs.info import EnvInfo
from flame_rl.policy.batched import BatchedPolicy, StepHistory
from flame_rl.policy.distributions import Rng, Weights
from flame_rl.policy.spec import PolicySpec
from flame_rl.spaces import Array, Tree
from flame_rl.spaces.checks import InvalidValue, SpaceChecker

_GENERATORS = [("numpy.random._pickle", f"__{x}_ctor") for x in ("generator", "randomstate")]
_GENERATORS += [("random", "Random")]
_held: "weakref.WeakValueDictionary[int, InThisProcess]" = weakref.WeakValueDictionary()


class InThisProcess:
    """Stands for a function that cannot be pickled. Its pickle is only a way back to it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, _held[id(self)] = function, self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (id(self),)


def _find(key: int) -> Callable[..., Any]:
    return _held[key].function


@dataclass
class FunctionSpec(PolicySpec):
    pickled: bytes = b""

    @classmethod
    def of(cls, pickled: bytes, env: EnvInfo) -> "FunctionSpec":
        """Its episodes keep a mask that is in `info`, which learning from them needs."""
        masks: Any = [ActionMask("info", m.key) for m in [env.mask] if m and m.source == "info"]
        both = Pipelines(masks), Pipelines(masks)
        return cls(env.observation_space, env.action_space, *both, pickled=pickled)


class _Copy(pickle.Unpickler):
    """Notes the generators that a function holds, as all its copies would draw the same."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._generators: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) not in _GENERATORS:
            return found

        def build(*arguments: Any) -> Any:
            self._generators.append(found(*arguments))
            return self._generators[-1]

        return build

    def reseed(self) -> None:
        """Once, from its own state and the global generator, which each request seeds."""
        while self._generators:
            rng = self._generators.pop()
            seed = int(rng.random() * 2**32) ^ random.getrandbits(32)
            if isinstance(rng, np.random.Generator):
                rng.bit_generator.state = type(rng.bit_generator)(seed).state
            else:
                rng.seed(seed)


class FunctionPolicy(BatchedPolicy):
    """The function may keep state, so it is given one episode at a time."""

    spec: FunctionSpec

    def __init__(self, spec: FunctionSpec) -> None:
        super().__init__(spec)
        self._observations = SpaceChecker(spec.observation_space, "observation")
        self.is_unmasked = False

    def load(self, weights: Weights) -> None:
        """Each request has a copy of its own, so that none depends on what its executor ran."""
        self._copy = _Copy(io.BytesIO(self.spec.pickled))
        self._function = self._copy.load()

    def act(
        self, history: StepHistory, observations: Tree, infos: dict[str, Array], rng: Rng
    ) -> Table:
        self._copy.reseed()
        actions = self.actions.zeros(len(history.elapsed))
        if not history.elapsed.any() and callable(reset := getattr(self._function, "reset", None)):
            reset()
        try:
            for row, observation in enumerate(self._observations.split(observations)):
                self.actions.write(actions, row, self._function(observation))
            self.actions.check(actions)
        except InvalidValue as invalid:
            problem = f"the policy's {invalid}. It must return one of {self.spec.action_space}"
            raise InvalidValue(problem, invalid.row) from None
        step = {"observations": observations, "infos": infos, "actions": actions, "extras": {}}
        history.push(step)
        return step
