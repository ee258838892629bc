"""The one path from raw observations to env actions, for a batch of episodes."""

from typing import Any

import numpy as np

from flame_rl.connectors.steps import Copies, Source
from flame_rl.envs import trees
from flame_rl.envs.boundary import Boundary, Misfit, check_finite
from flame_rl.envs.spaces import Space
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.recorder import Table
from flame_rl.rollout.blueprint import Blueprint, Network
from flame_rl.rollout.heads import HEADS, Rng, Weights, under
from flame_rl.rollout.history import History
from flame_rl.rollout.layout import ActionLayout
from flame_rl.rollout.memory import NumpyMemory
from flame_rl.rollout.mlp import NumpyMLP


class Decider:
    def __init__(self, blueprint: Blueprint) -> None:
        self.preprocessor = blueprint.preprocessor()
        self._layout = ActionLayout(blueprint.action_space)
        self._actions = Boundary(blueprint.action_space, "action")
        network = blueprint.network
        self._head = HEADS[network.head]
        self._weights: Weights = {}
        self._body = _runner_of(*network.after_memory(self.preprocessor.input_space))
        self._state_size, self._memory = network.state_size, None
        if size := network.memory_size:
            encoder = _runner_of(network.encoder(size), self.preprocessor.input_space)
            self._memory = NumpyMemory(network, encoder)

    def load(self, weights: Weights) -> None:
        """Takes the actor's state dict under "actor.", and the connectors' under "connectors."."""
        self.preprocessor.load_state_dict(under(weights, "connectors."))
        self.load_actor(under(weights, "actor."))

    def load_actor(self, weights: Weights) -> None:
        self._weights = weights
        for part, prefix in ((self._body, "body."), (self._memory, "memory.")):
            if part:
                part.load(under(weights, prefix))

    def history(self, rows: int) -> History:
        return History(rows, self.preprocessor.lookback, self._actions.zeros(1), self._state_size)

    def act(self, history: History, observations: Tree, infos: dict[str, Array], rng: Rng) -> Table:
        """One step for each row, less its rewards. Raises Misfit for a row that cannot act."""
        history.now = {"observations": observations, "infos": infos}
        source: Source = Copies(history) if self.preprocessor.has_own else history
        extras = {}
        if self._body:
            inputs = self.preprocessor.inputs(source)
            if self._memory:
                extras["memory"] = np.where(history.elapsed[:, None] > 0, history.memory, 0)
                inputs, history.memory = self._memory(inputs, extras["memory"])
            outputs = self._body(inputs)
            _check(outputs, "the network's output")
        else:
            outputs = np.zeros((len(history.elapsed), 0), np.float32)
        masks = self.preprocessor.masks(source)
        samples, log_probs = self._head(self._layout, self._weights, outputs, masks, rng)
        actions = self.preprocessor.actions(self._layout.decode(samples))
        for path, leaf in trees.named_leaves(actions, "action"):
            _check(leaf, path)
        actions = self._layout.cast(actions)
        if self.preprocessor.has_own:
            self._actions.check(actions)
        extras |= {"sample": samples, "log_prob": log_probs}
        step = {**history.now, "actions": actions, "extras": extras}
        history.push(step)
        return step


def _runner_of(network: Network, space: Space) -> Any:
    if network.needs_torch:
        from flame_rl.networks.acting import TorchBody

        return TorchBody(network, space)
    return NumpyMLP(network.activation) if network.kind == "mlp" else None


def _check(values: Array, name: str) -> None:
    try:
        check_finite(values, name)
    except Misfit as misfit:
        problem = f"{misfit}, so there is no action. Look at the connectors and the network"
        raise Misfit(problem, misfit.row) from None
