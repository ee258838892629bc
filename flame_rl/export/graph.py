"""Writes a whole policy, from raw observations to env actions, as an ONNX graph.

Inputs and outputs are named, and take a batch of any size. All that the policy remembers between
steps goes in and out as one vector, which starts as zeros.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from flame_rl.connectors import NormalizeObservations
from flame_rl.envs.tensors.base import dtype_of
from flame_rl.errors import InputError
from flame_rl.nn.tensor_connectors import TensorStep, has_tensor_form
from flame_rl.nn.tensor_policy import TensorPolicy
from flame_rl.policy.policy import Policy
from flame_rl.seeding import isolated
from flame_rl.spaces import Tree, as_tree, leaves, tree_map
from flame_rl.storage.files import output_file


class PolicyGraph(nn.Module):
    """A policy's connectors and network, which give its deterministic action."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        pipelines = policy._batched.preprocessor.pipelines
        for connector in (*pipelines.env_to_policy, *pipelines.policy_to_env):
            if not has_tensor_form(connector):
                raise InputError(
                    f"The connector {connector!r} cannot be exported, as only built-in ones have "
                    "an ONNX form. Do its work in an env wrapper or in the network."
                )
        if policy._spec.network.kind == "none":
            raise InputError("That policy acts at random, so there is nothing to export.")
        self.policy = TensorPolicy.of(policy)
        self._tree = as_tree(policy._seen)
        normalizers = (c for c in pipelines.env_to_policy if type(c) is NormalizeObservations)
        share = 1e-6 if policy._spec.is_converted else 0.01  # To give its original's actions.
        is_precise = any(c._needs_float64(share) for c in normalizers)
        self.dtype = torch.float64 if is_precise else torch.float32
        seen = tree_map(
            lambda x: torch.zeros(2, *x.shape, dtype=dtype_of(x, self.dtype)), self._tree
        )
        self._others: dict[str, Tensor] = {}
        actions, state = self._run(seen, self._others, None)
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
        actions, state = self._run(seen, others, next(given, None))
        return *leaves(actions), *state

    def _run(
        self, observations: Tree, others: dict[str, Tensor], state: Tensor | None
    ) -> tuple[Tree, list[Tensor]]:
        """The actions, and the next state if there is one."""
        step = TensorStep(observations, others, state, self.dtype, [])
        self.policy.act(step)
        state = step.next_state()
        return step.actions, [] if state is None else [state]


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
