"""A whole policy as one torch module, from raw observations to env actions, for tracing.

All that the policy remembers between steps goes in and out as one vector, which starts as zeros.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from flame_rl import connectors
from flame_rl.connectors.observations import Encoder
from flame_rl.envs.spaces import as_tree
from flame_rl.envs.trees import Tree, leaves, tree_map
from flame_rl.errors import InputError
from flame_rl.networks.actor import Acting, Groups
from flame_rl.rollout.heads import under
from flame_rl.rollout.layout import ActionLayout
from flame_rl.rollout.policy import Policy


class Pass:
    """One step's inputs, and the state that it reads and leaves, a part at a time."""

    def __init__(self, observations: Tree, others: dict[str, Tensor], state: Tensor | None) -> None:
        self.observations, self.others, self.masks = observations, others, None
        self._state, self._read = state, 0
        self._like = leaves(observations)[0]
        self.left: list[Callable[[], Tensor]] = []
        self.actions: Tree = None

    def carry(self, size: int, later: Callable[[], Tensor]) -> Tensor:
        """The part [n, size] that `later` gave at the step before. With no state, zeros."""
        self.left.append(later)
        self._read += size
        if self._state is None:
            return torch.zeros(self._like.shape[0], size)
        return self._state[:, self._read - size : self._read]

    def has_begun(self) -> Tensor:
        """[n, 1]: false at an episode's first step."""
        return self.carry(1, lambda: torch.ones(self._like.shape[0], 1)) > 0


class Graph(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        blueprint, preprocessor = policy._blueprint, policy._decider.preprocessor
        network, space = blueprint.network, preprocessor.input_space
        self._pipelines, self._head = preprocessor.pipelines, network.head
        self._layout, self._actions = (
            ActionLayout(policy.action_space),
            as_tree(policy.action_space),
        )
        for connector in (*self._pipelines.env_to_policy, *self._pipelines.policy_to_env):
            if type(connector) not in _TRANSLATIONS:
                raise InputError(
                    f"The connector {connector!r} cannot be exported, as only built-in ones have "
                    "an ONNX form. Do its work in an env wrapper or in the network."
                )
        if network.kind == "none":
            raise InputError("That policy acts at random, so there is nothing to export.")
        self.actor, self.groups = Acting.build(network, space, 1.0), Groups(self._layout)
        self._state_size = network.state_size
        weights = under(policy._weights, "actor.")
        self.actor.load_state_dict({k: torch.tensor(weights[k]) for k in self.actor.state_dict()})

    def step(self, now: Pass) -> None:
        """Fills in `now.actions`."""
        for connector in self._pipelines.env_to_policy:
            now.observations = _TRANSLATIONS[type(connector)](connector, now)
        features = now.observations
        if self.actor.memory:
            before = now.carry(self._state_size, lambda: after)
            features, after = self.actor.memory.step(features, before)
        now.actions = self._decode(self.actor.body(features), now.masks)
        for action_connector in self._pipelines.policy_to_env:
            now.actions = _TRANSLATIONS[type(action_connector)](action_connector, now)
        now.actions = tree_map(_cast, self._actions, now.actions)

    def _decode(self, outputs: Tensor, masks: Tensor | None) -> Tree:
        """The likeliest action, shaped like the space."""
        layout, split = self._layout, self._layout.continuous
        values = chosen = outputs[:, :split]
        if self._head == "squashed":
            values = values.tanh().where(torch.tensor(layout.bounded), values)
        if layout.choices:
            chosen = self.groups(outputs[:, split : split + layout.choices], masks).argmax(dim=2)

        def leaf(plan: list[Any]) -> Tensor:
            columns, shape, first = plan
            if first is None:
                return values[:, columns].reshape(-1, *shape)
            indices = chosen[:, columns.start - split : columns.stop - split]
            return (indices + torch.tensor(first)).reshape(-1, *shape)

        return tree_map(leaf, layout._plans)


def _hide(connector: connectors.HideKeys, now: Pass) -> Tree:
    return {key: part for key, part in now.observations.items() if key not in connector.keys}


def _mask(connector: connectors.ActionMask, now: Pass) -> Tree:
    rest = now.observations
    if connector.source == "info":
        given = now.others[connector.key]
    else:
        given = (rest := dict(rest)).pop(connector.key)
    mask: Any = torch.cat([_rows(part).float() for part in leaves(given)], dim=1) != 0
    now.masks = mask if now.masks is None else now.masks & mask
    return rest


def _stack(connector: connectors.FrameStack, now: Pass) -> Tree:
    def stacked(leaf: Tensor) -> Tensor:
        size, depth = _rows(leaf).shape[1], connector.lookback
        frame = _rows(leaf).float()
        earlier = now.carry(depth * size, lambda: frames[:, size:])
        frames = torch.cat([earlier.where(has_begun, frame.repeat(1, depth)), frame], dim=1)
        return frames.reshape(-1, depth + 1, *leaf.shape[1:]).to(leaf.dtype)

    if not connector.lookback:
        return tree_map(lambda leaf: leaf[:, None], now.observations)
    has_begun = now.has_begun()
    return tree_map(stacked, now.observations)


def _previous_action(connector: connectors.PreviousAction, now: Pass) -> Tree:
    def encoded() -> Tensor:
        return torch.cat(list(map(_encode, connector._encoders, leaves(now.actions))), dim=1)

    return now.observations, now.carry(sum(e.size for e in connector._encoders), encoded)


def _previous_reward(connector: connectors.PreviousReward, now: Pass) -> Tree:
    return now.observations, now.others["previous_reward"][:, None] * now.has_begun()


def _normalize(connector: connectors.NormalizeObservations, now: Pass) -> Tree:
    def scaled(number: int | None, leaf: Tensor) -> Tensor:
        if number is None:
            return leaf
        mean, factor = (_constant(part) for part in connector._scaling(number))
        return ((leaf.float() - mean) * factor).clamp(-connector._clip, connector._clip)

    return tree_map(scaled, connector._numbers, now.observations)


def _flatten(connector: connectors.Flatten, now: Pass) -> Tree:
    columns = leaves(now.observations)
    parts = [_encode(encoder, columns[i]) for i, encoder in connector._others.items()]
    vector = [torch.cat(parts, dim=1)] if parts else []
    return (*vector, *(columns[i] for i in connector._images)) if connector._images else vector[0]


def _rescale(connector: connectors.RescaleActions, now: Pass) -> Tree:
    def rescaled(scaling: Any, leaf: Tensor) -> Tensor:
        return leaf if scaling is None else _constant(scaling[0]) + _constant(scaling[1]) * leaf

    return tree_map(rescaled, connector._scalings, now.actions)


def _clip(connector: connectors.ClipActions, now: Pass) -> Tree:
    def clipped(space: Any, leaf: Tensor) -> Tensor:
        if not isinstance(space, spaces.Box):
            return leaf
        return leaf.maximum(_constant(space.low)).minimum(_constant(space.high))

    return tree_map(clipped, connector._space, now.actions)


_TRANSLATIONS: dict[type, Callable[[Any, Pass], Tree]] = {
    connectors.HideKeys: _hide,
    connectors.ActionMask: _mask,
    connectors.FrameStack: _stack,
    connectors.PreviousAction: _previous_action,
    connectors.PreviousReward: _previous_reward,
    connectors.NormalizeObservations: _normalize,
    connectors.Flatten: _flatten,
    connectors.RescaleActions: _rescale,
    connectors.ClipActions: _clip,
}


def dtype_of(space: Any) -> torch.dtype:
    """Floats are float32, and anything else is what its space says."""
    return torch.from_numpy(np.zeros(0, "f" if space.dtype.kind == "f" else space.dtype)).dtype


def _cast(space: Any, leaf: Tensor) -> Tensor:
    rounds = leaf.is_floating_point() and space.dtype.kind != "f"
    return (leaf.round() if rounds else leaf).to(dtype_of(space))


def _encode(encoder: Encoder, leaf: Tensor) -> Tensor:
    if not encoder._one_hot:
        return _rows(leaf).float()
    chosen = _rows(leaf).long()[:, torch.tensor(encoder._owners)]
    return (chosen == torch.tensor(encoder._values)).float()


def _rows(leaf: Tensor) -> Tensor:
    return leaf.flatten(1) if leaf.ndim > 1 else leaf[:, None]


def _constant(values: Any) -> Tensor:
    return torch.tensor(np.asarray(values, np.float64)).float()
