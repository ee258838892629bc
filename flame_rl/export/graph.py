"""Writes a whole policy, from raw observations to env actions, as an ONNX graph.

Inputs and outputs are named, and take a batch of any size. All that the policy remembers between
steps goes in and out as one vector, which starts as zeros.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from flame_rl.connectors import NormalizeObservations
from flame_rl.errors import InputError
from flame_rl.nn.actors import LogitPadder, PolicyNetwork
from flame_rl.policy.distributions import with_prefix
from flame_rl.policy.policy import Policy
from flame_rl.policy.torch_networks import load_weights
from flame_rl.seeding import isolated
from flame_rl.spaces import ActionLayout, Array, Tree, as_tree, leaves, tree_map
from flame_rl.storage.files import output_file


class ExportStep:
    """One step of a policy on tensors. Each connector's `_export` reads it, and may add to it.

    Args:
        inputs: The graph's inputs besides the observation, by name. Any that is missing is added.
        state: What the policy remembers, or None for zeros.
        dtype: Of the state, and of observations until they are normalized.
    """

    def __init__(
        self,
        observations: Tree,
        inputs: dict[str, Tensor],
        state: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        self.dtype = dtype
        self.observations, self.inputs, self.masks = observations, inputs, None
        self._state, self._read = state, 0
        self._like = leaves(observations)[0]
        self.left: list[Callable[[], Tensor]] = []
        self.actions: Tree = None

    def input(self, name: str, example: Array) -> Tensor:
        if name not in self.inputs:
            self.inputs[name] = self.constant(np.stack([example] * self._like.shape[0]))
        return self.inputs[name]

    def constant(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None)

    def precise(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=self.dtype)

    def rows(self, leaf: Tensor) -> Tensor:
        return leaf.flatten(1) if leaf.ndim > 1 else leaf[:, None]

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

    def carry(self, size: int, next_value: Callable[[], Tensor]) -> Tensor:
        """The part [n, size] that `next_value` gave at the step before. With no state, zeros."""
        self.left.append(next_value)
        self._read += size
        if self._state is None:
            return torch.zeros(self._like.shape[0], size, dtype=self.dtype)
        return self._state[:, self._read - size : self._read]

    def has_begun(self) -> Tensor:
        """[n, 1]: false at an episode's first step."""
        return self.carry(1, lambda: torch.ones(self._like.shape[0], 1)) > 0


class PolicyGraph(nn.Module):
    """A policy's connectors and network, which give its deterministic action."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        spec, preprocessor = policy._spec, policy._batched.preprocessor
        network, space = spec.network, preprocessor.input_space
        self._pipelines, self._head = preprocessor.pipelines, network.head
        self._layout, self._actions = ActionLayout(spec.action_space), as_tree(spec.action_space)
        for connector in (*self._pipelines.env_to_policy, *self._pipelines.policy_to_env):
            if "_export" not in vars(type(connector)):
                raise InputError(
                    f"The connector {connector!r} cannot be exported, as only built-in ones have "
                    "an ONNX form. Do its work in an env wrapper or in the network."
                )
        if network.kind == "none":
            raise InputError("That policy acts at random, so there is nothing to export.")
        self.actor = PolicyNetwork.build(network, space, 1.0)
        self.groups = LogitPadder(self._layout)
        self._state_size = network.state_size
        weights = with_prefix(policy._weights, "actor.")
        load_weights(self.actor, {k: x for k, x in weights.items() if "." in k})  # Less its noise.
        self._tree = as_tree(policy._seen)
        normalizers = (c for c in self._pipelines.env_to_policy if type(c) is NormalizeObservations)
        self.dtype = (
            torch.float64 if any(c._needs_float64() for c in normalizers) else torch.float32
        )
        seen = tree_map(
            lambda x: torch.zeros(2, *x.shape, dtype=dtype_of(x, self.dtype)), self._tree
        )
        self._others: dict[str, Tensor] = {}
        actions, state = self._run(ExportStep(seen, self._others, None, self.dtype))
        inputs = [*_name(seen, "" if isinstance(seen, dict) else "observation")]
        inputs += [*self._others.items(), *((STATE, part) for part in state)]
        outputs = [*_name(actions, "action"), *((f"next_{STATE}", part) for part in state)]
        names = [name for name, _ in inputs + outputs]
        if taken := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two ends of the graph would be named {taken[0]}. Rename that key.")
        self.inputs, self.outputs = dict(inputs), dict(outputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)
        seen = tree_map(lambda _: next(given), self._tree)
        others = {name: next(given) for name in self._others}
        actions, state = self._run(ExportStep(seen, others, next(given, None), self.dtype))
        return *leaves(actions), *state

    def _run(self, step: ExportStep) -> tuple[Tree, list[Tensor]]:
        """The actions, and the next state if there is one."""
        for connector in cast(Any, self._pipelines.env_to_policy):
            step.observations = connector._export(step)
        features = tree_map(lambda x: x.float() if x.is_floating_point() else x, step.observations)
        if self.actor.memory:
            before = step.carry(self._state_size, lambda: after)
            features, after = self.actor.memory.step(features, before.float())
        step.actions = self._decode(self.actor.body(features), step.masks)
        for connector in cast(Any, self._pipelines.policy_to_env):
            step.actions = connector._export(step)
        step.actions = tree_map(_cast, self._actions, step.actions)
        state = [part().to(self.dtype) for part in step.left]
        return step.actions, [step.join(state)] if state else []

    def _decode(self, outputs: Tensor, masks: Tensor | None) -> Tree:
        """The deterministic action, shaped like the space."""
        layout, split = self._layout, self._layout.continuous
        values = chosen = outputs[:, :split]
        if self._head in ("squashed", "deterministic"):
            values = values.tanh().where(torch.tensor(layout.bounded), values)
        if layout.choices:
            chosen = self.groups(outputs[:, split : split + layout.choices], masks).argmax(dim=2)

        def leaf(plan: list[Any]) -> Tensor:
            columns, shape, first = plan
            if first is None:
                return values[:, columns].reshape(-1, *shape)
            indices = chosen[:, columns.start - split : columns.stop - split]
            return (indices + torch.tensor(first)).reshape(-1, *shape)

        return tree_map(leaf, layout.plans)


def dtype_of(space: Any, widest: torch.dtype = torch.float32) -> torch.dtype:
    """What its space says, but floats are float32 unless `widest` allows a space's float64."""
    own = torch.from_numpy(np.zeros(0, space.dtype)).dtype
    return torch.float32 if own.is_floating_point and own != widest else own


def _cast(space: Any, leaf: Tensor) -> Tensor:
    rounds = leaf.is_floating_point() and space.dtype.kind != "f"
    return (leaf.round() if rounds else leaf).to(dtype_of(space))


STATE = "policy_state"
_OPSET = 18


def export(policy: Policy, path: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns an example of each input and each output, by name."""
    with output_file(path, ".onnx") as draft, isolated(0), torch.no_grad(), _quietly():
        model = PolicyGraph(policy).eval()
        example, batch = tuple(model.inputs.values()), torch.export.Dim("batch")
        try:
            torch.onnx.export(
                model,
                example,
                draft,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                opset_version=_OPSET,
                dynamo=True,
                external_data=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"torch cannot export the network: {reason:.300}. Its forward must not branch on "
                "values, and should use x.shape[0] in place of len(x)."
            ) from None
        _finish(draft, [*model.inputs, *model.outputs])
    return model.inputs, model.outputs


def _finish(path: Path, names: list[str]) -> None:
    """Names the ends, which the exporter would let clash with its own names, and drops the notes
    that hold this machine's paths."""
    graph = (model := onnx.load(path)).graph
    ends = [*graph.input, *graph.output]
    changes = {name: f"inner/{name}" for name in names}
    changes |= {end.name: name for end, name in zip(ends, names, strict=True)}
    for value in (*ends, *graph.initializer, *graph.value_info):
        value.name = changes.get(value.name, value.name)
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [changes.get(name, name) for name in values]
    for part in (graph, *graph.node, *ends, *graph.initializer, *graph.value_info):
        del part.metadata_props[:]
    onnx.checker.check_model(model)
    onnx.save(model, path)


def _name(tree: Tree, name: str) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(tree, dict | tuple):
        yield name, tree
        return
    for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _name(part, f"{name}.{key}" if name else str(key))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on torch's own insides, such as the packages that it could also use."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
