"""Writes a policy as an ONNX file, with named inputs and outputs and a batch of any size."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from flame_rl import connectors
from flame_rl.envs.spaces import as_tree
from flame_rl.envs.trees import Tree, leaves, tree_map
from flame_rl.errors import InputError
from flame_rl.rollout.policy import Policy
from flame_rl.seeding import isolated
from flame_rl.showing.graph import Graph, Pass, dtype_of
from flame_rl.showing.outputs import output_file

STATE = "policy_state"
_OPSET = 18


def export(policy: Policy, path: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns an example of each input and each output, by name."""
    with output_file(path, ".onnx") as draft, isolated(0), torch.no_grad(), _quietly():
        model = _Named(policy).eval()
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


class _Named(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.whole, self._tree = Graph(policy), as_tree(policy._seen)
        seen = tree_map(lambda x: torch.zeros(2, *x.shape, dtype=dtype_of(x)), self._tree)
        self._others = {}
        for connector in policy.connectors.env_to_policy:
            if isinstance(connector, connectors.ActionMask) and connector.source == "info":
                self._others[connector.key] = torch.ones(2, connector._size, dtype=torch.bool)
            if isinstance(connector, connectors.PreviousReward):
                self._others["previous_reward"] = torch.zeros(2)
        actions, state = self._run(Pass(seen, self._others, None))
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
        actions, state = self._run(Pass(seen, others, next(given, None)))
        return *leaves(actions), *state

    def _run(self, now: Pass) -> tuple[Tree, list[Tensor]]:
        self.whole.step(now)
        return now.actions, [torch.cat([part() for part in now.left], dim=1)] if now.left else []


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
