"""The one path from raw observations to env actions, for a batch of episodes."""

from typing import Any, cast

import numpy as np

from flame_rl.connectors.base import CopyingReader, StepReader
from flame_rl.data.batch import Table
from flame_rl.policy.distributions import (
    DISTRIBUTIONS,
    NOISE_REPEAT,
    WARMING_UP,
    RepeatedNoise,
    Rng,
    Weights,
    choice_probs,
    squashed,
    with_prefix,
)
from flame_rl.policy.numpy_networks import NumpyMemory, NumpyMLP, NumpyResidualNetwork
from flame_rl.policy.spec import NetworkSpec, PolicySpec
from flame_rl.spaces import ActionLayout, Array, Space, Tree, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker, check_finite


class BatchedPolicy:
    """Acts for many episodes at once: connectors, network, distribution, and connectors again."""

    def __init__(self, spec: PolicySpec, device: str = "cpu") -> None:
        self.spec = spec
        self.preprocessor = spec.preprocessor()
        self._layout = ActionLayout(spec.action_space)
        self.is_unmasked = bool(self._layout.choices) and not self.preprocessor.has_masks
        self.actions = SpaceChecker(spec.action_space, "action")
        network = spec.network
        self._head = DISTRIBUTIONS[network.head]
        self.actor_weights: Weights = {}
        self._noise_repeat = 1
        self._body = _network_of(*network.after_memory(self.preprocessor.input_space), device)
        self._state_size, self._memory = network.state_size, None
        if size := network.memory_size:
            encoder = _network_of(network.encoder(size), self.preprocessor.input_space, device)
            self._memory = NumpyMemory(network, encoder)

    def load(self, weights: Weights) -> None:
        """Takes the actor's state dict under "actor.", and the connectors' under "connectors."."""
        self.preprocessor.load_state_dict(with_prefix(weights, "connectors."))
        self.load_actor(with_prefix(weights, "actor."))
        self._head = DISTRIBUTIONS["uniform" if WARMING_UP in weights else self.spec.network.head]
        self._noise_repeat = int(weights.get(NOISE_REPEAT, 1))

    def load_actor(self, weights: Weights) -> None:
        self.actor_weights = weights
        for part, prefix in ((self._body, "body."), (self._memory, "memory.")):
            if part:
                part.load(with_prefix(weights, prefix))

    def history(self, rows: int) -> "StepHistory":
        return StepHistory(
            rows, self.preprocessor.lookback, self.actions.zeros(1), self._state_size
        )

    def act(
        self, history: "StepHistory", observations: Tree, infos: dict[str, Array], rng: Rng
    ) -> Table:
        """One step for each row, less its rewards. Raises InvalidValue for one that cannot act."""
        outputs, masks, memories = self._forward(history, observations, infos)
        extras = {"memory": memories[0]} if memories else {}
        history.memory = memories[1] if memories else history.memory
        if rng and self._noise_repeat > 1 and self._head is squashed:
            rng = history.noise = history.noise or cast(Rng, RepeatedNoise(rng, self._noise_repeat))
        samples, log_probs = self._head(self._layout, self.actor_weights, outputs, masks, rng)
        actions = self.preprocessor.actions(self._layout.decode(samples))
        for path, leaf in trees.named_leaves(actions, "action"):
            _check(leaf, path)
        actions = self._layout.cast(actions)
        if self.preprocessor.has_own:
            self.actions.check(actions)
        extras |= {"sample": samples, "log_prob": log_probs}
        step = {**history.now, "actions": actions, "extras": extras}
        history.push(step)
        return step

    def probs(self, history: "StepHistory", observations: Tree, infos: dict[str, Array]) -> Array:
        """[rows, choices]: of each choice, at the step that `act` would take next."""
        outputs, masks, _ = self._forward(history, observations, infos)
        return choice_probs(self._head, self._layout, self.actor_weights, outputs, masks)

    def _forward(
        self, history: "StepHistory", observations: Tree, infos: dict[str, Array]
    ) -> tuple[Array, Array | None, tuple[Array, Array] | None]:
        """The network's outputs, the masks, and any memory's state before and after."""
        history.now = {"observations": observations, "infos": infos}
        source: StepReader = CopyingReader(history) if self.preprocessor.has_own else history
        memories = None
        if self._body:
            inputs = self.preprocessor.inputs(source)
            if self._memory:
                before = np.where(history.elapsed[:, None] > 0, history.memory, 0)
                inputs, after = self._memory(inputs, before)
                memories = before, after
            outputs = self._body(inputs)
            _check(outputs, "the network's output")
        else:
            outputs = np.zeros((len(history.elapsed), 0), np.float32)
        return outputs, self.preprocessor.masks(source), memories


def _network_of(network: NetworkSpec, space: Space, device: str) -> Any:
    if network.needs_torch or (device != "cpu" and network.kind != "none"):
        from flame_rl.policy.torch_networks import TorchNetwork

        return TorchNetwork(network, space, device)
    if network.kind == "residual":
        return NumpyResidualNetwork()
    return NumpyMLP(network.activation) if network.kind == "mlp" else None


def _check(values: Array, name: str) -> None:
    try:
        check_finite(values, name)
    except InvalidValue as invalid:
        problem = f"{invalid}, so there is no action. Look at the connectors and the network"
        raise InvalidValue(problem, invalid.row) from None


class StepHistory:
    """What a policy remembers of its live episodes, a row for each. It is a StepReader."""

    def __init__(self, rows: int, depth: int, no_action: Tree, state_size: int) -> None:
        self.depth = depth
        self.elapsed = np.zeros(rows, np.int64)
        self.steps: list[Table] = []
        """The last `depth` steps. A row's entries from before its episode began mean nothing."""
        self.memory = np.zeros((rows, state_size), np.float32)
        """The recurrent state, which means nothing at an episode's start."""
        self.now: Table = {}
        self.noise: Rng = None
        """That which exploration repeats. It lasts no longer than one rollout."""
        self._blank = {"actions": no_action, "rewards": np.zeros(1)}

    def push(self, step: Table) -> None:
        self.elapsed += 1
        if self.depth:
            self.steps = [*self.steps, step][-self.depth :]

    def reward(self, rewards: Array) -> None:
        """Tells of the env's rewards for the last step, which the learner may be told otherwise."""
        if self.steps:
            self.steps[-1]["extras"]["env_reward"] = rewards

    def restart(self, rows: Array | list[int]) -> None:
        self.elapsed[rows] = 0

    def keep(self, rows: Array) -> None:
        self.elapsed, self.memory = self.elapsed[rows], self.memory[rows]
        self.steps = [trees.take(step, rows) for step in self.steps]

    def read(self, column: str, back: int) -> Tree:
        if not back:
            return self.now[column]
        if self.elapsed.min() >= back:
            return _column(self.steps[-back], column)
        if column in self.now:
            values = self.now[column]
        else:
            values = trees.zeros_like(self._blank[column], len(self.elapsed))
        for distance, step in enumerate(reversed(self.steps[-back:]), 1):
            older = _column(step, column)
            if column == "infos":  # Either may lack a key.
                zeros = trees.zeros_like(older | values, len(self.elapsed))
                older, values = zeros | older, zeros | values
            values = trees.where(self.elapsed >= distance, older, values)
        return values


def _column(step: Table, column: str) -> Tree:
    return step["extras"]["env_reward"] if column == "rewards" else step[column]
