"""A user's own torch module, held to one rule wherever it runs. docs/networks.md states it."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from flame_rl.errors import ContractError, InputError
from flame_rl.policy.spec import NetworkBuilder
from flame_rl.seeding import isolated
from flame_rl.spaces import Space, Tree, as_tree, categories, leaves, tree_map, unbounded

_COMPILED = "_orig_mod"
_STATISTICS_ROWS = 256
_BAD_INPUT = (RuntimeError, IndexError, ValueError, AssertionError)
_in_use: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The parameters of every OwnNetwork, by their ids."""


class OwnNetwork(nn.Module):
    """Wraps what `builder` returns. Its state dict has that module's own keys.

    Args:
        copies: A `deepcopy` memo. Networks that are given one memo share what the builder shares.

    Attributes:
        learns_in_eval_mode: For an actor whose log_probs must be those that it acted with.
    """

    def __init__(
        self, builder: NetworkBuilder, space: Space, outputs: int, copies: dict[int, Any]
    ) -> None:
        super().__init__()
        self._recipe, self.learns_in_eval_mode = (builder, space, outputs), False
        self.module = _build(builder, space, outputs, copies)
        self._left_in_eval = [
            part for part in self.module.modules() if not getattr(part, "training", False)
        ]
        self._mode: tuple[bool, bool] | None = None
        self._check_output()
        self._adopted = self._adopt_tensors()

    def forward(self, inputs: Tree) -> Tensor:
        learns = torch.is_grad_enabled()
        self._set_mode(learns and self.training and not self.learns_in_eval_mode, learns)
        # Copies, since it may work in place on its inputs, or return a view of its weights.
        return self.module(tree_map(torch.clone, inputs)).to(torch.float32, copy=True)  # type: ignore[no-any-return]

    def train(self, mode: bool = True) -> Self:
        """The module's own mode is set at each pass."""
        self.training = mode
        return self

    @torch.no_grad()
    def update_statistics(self, inputs: Tree) -> None:
        """One pass in train mode, for the buffers of a network that learns in eval mode."""
        if any(True for _ in self.buffers()) and (rows := len(leaves(inputs)[0])) > 1:
            self._set_mode(True, False)
            for part in torch.randperm(rows).tensor_split(max(1, rows // _STATISTICS_ROWS)):
                self.module(tree_map(lambda leaf, part=part: leaf[part], inputs))

    def fault(self) -> str | None:
        """Why executors, which act on copies and in other batches, would act otherwise."""
        with isolated(0), self._without_zeros(), torch.no_grad():
            inputs, others = self._example(0), self._example(1)
            others = tree_map(lambda a, b: torch.cat([a[:1], b[1:]]), inputs, others)
            passes = (self, inputs), (self, inputs), (copy.deepcopy(self), inputs), (self, others)
            try:
                first, again, copied, mixed = (_seeded(*each) for each in passes)
            except _BAD_INPUT:
                return None  # It takes only real observations.
        if not _agree(first, again):
            return (
                "The network gives other outputs for the same inputs, in eval mode. It must keep "
                "nothing from one call to the next, not even a generator of its own. For a "
                'recurrent policy, set memory="lstm".'
            )
        if not _agree(first, copied):
            return (
                "A new copy of the network, given its state_dict, gives other outputs, so "
                "executors would act with another network. Keep layers in an nn.ModuleList, and "
                "all that is random or that changes in a buffer (register_buffer)."
            )
        if not _agree(first[0], mixed[0]):
            return (
                "The network's output for one observation depends on the others in its batch, in "
                "eval mode. Look for batch_first=False, a sum or softmax over dim 0, or "
                "track_running_stats=False."
            )
        return None

    def draws_in_eval_mode(self) -> bool:
        with isolated(0), self._without_zeros(), torch.no_grad(), contextlib.suppress(*_BAD_INPUT):
            return not _agree(self(inputs := self._example(0)), self(inputs))
        return False

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: Any, prefix: str, *_: Any) -> None:
        """Format 2 has a compiled module's keys, and lacks the adopted tensors."""
        ours = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
        given = {key[len(prefix) :].replace(f"{_COMPILED}.", ""): x for key, x in ours.items()}
        kept = {key: x for key, x in self.module.named_buffers() if key in self._adopted}
        for key in kept.keys() & given.keys():
            if kept[key].shape != given[key].shape:  # It is a cache that follows the batch.
                kept[key].data = kept[key].new_empty(given[key].shape)
        state.update({f"{prefix}module.{key}": x for key, x in (kept | given).items()})

    def __deepcopy__(self, memo: dict[int, Any]) -> "OwnNetwork":
        """Built afresh, since a copy's lambdas and hooks would still call the original."""
        with isolated(0):
            twin = OwnNetwork(*self._recipe, memo).to(self._device()).train(self.training)
        twin.load_state_dict(self.state_dict())
        twin.learns_in_eval_mode = self.learns_in_eval_mode
        return twin

    def _set_mode(self, trains: bool, learns: bool) -> None:
        if self._mode == (trains, learns):
            return
        self._mode = trains, learns
        self.module.train(trains)
        for part in self._left_in_eval:
            part.training = False
        for part in self.module.modules() if learns else ():
            if isinstance(part, nn.RNNBase) and not part.dropout:
                part.training = True  # cuDNN has no backward pass in eval mode.

    def _check_output(self) -> None:
        """Also gives lazy layers their shapes."""
        _, space, outputs = self._recipe
        self._set_mode(False, False)
        try:
            with torch.no_grad():
                given = self.module(self._example(None))
        except Exception as error:
            error.add_note(f"The network was given a batch of 2 from {space}.")
            raise
        if not (isinstance(given, Tensor) and given.shape == (2, outputs)):
            raise _wrong_output(given, outputs)
        for key, value in self.module.state_dict().items():
            if not isinstance(value, Tensor) or value.is_sparse or value.is_quantized:
                raise ContractError(
                    f"The network's state_dict has {key}, which is not a dense tensor, and cannot "
                    "be sent or saved. Keep such state in a buffer (register_buffer)."
                )

    def _adopt_tensors(self) -> set[str]:
        """Makes a saved buffer of each tensor that a pass leaves in place. Returns their keys."""
        before, saved = dict(self._unsaved()), set(self.module.state_dict())
        with isolated(0), torch.no_grad():
            self.module(self._example(None))
        for (part, name), tensor in dict(self._unsaved()).items():
            if before.get((part, name)) is tensor and not (
                tensor.requires_grad or tensor.is_sparse
            ):
                delattr(part, name)
                part.register_buffer(name, tensor.contiguous())
        return self.module.state_dict().keys() - saved

    def _unsaved(self) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
        for part in self.module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                members = vars(part) | {
                    n: part._buffers[n] for n in part._non_persistent_buffers_set
                }
                yield from (((part, n), x) for n, x in members.items() if type(x) is Tensor)

    def _example(self, seed: int | None) -> Tree:
        """Two rows: of the lowest choices and zeros, or with a seed, at random."""
        rng = np.random.default_rng(seed)

        def rows(leaf: Any) -> Tensor:
            values: Any = np.full(shape := (2, *leaf.shape), getattr(leaf, "start", 0))
            if seed is not None and isinstance(leaf, spaces.Box):
                low, high = (np.clip(x.astype(float), -255, 255) for x in (leaf.low, leaf.high))
                is_wide = high - low > 255
                values = rng.uniform(np.where(is_wide, -2, low), np.where(is_wide, 2, high), shape)
                values = values if leaf.dtype.kind == "f" else values.round()
            elif seed is not None:
                values = values + rng.integers(categories(leaf)[1].reshape(leaf.shape), size=shape)
            dtype = np.float32 if leaf.dtype.kind == "f" else leaf.dtype
            return torch.tensor(values.astype(dtype), device=self._device())

        return tree_map(rows, as_tree(self._recipe[1]))

    def _device(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    @contextlib.contextmanager
    def _without_zeros(self) -> Iterator[None]:
        """A last layer that starts at zero would hide every fault."""
        zeros = [parameter for parameter in self.parameters() if not parameter.any()]
        try:
            for parameter in zeros:
                parameter.data.copy_(0.1 * torch.randn(parameter.shape))
            yield
        finally:
            for parameter in zeros:
                parameter.data.zero_()


def _build(
    builder: NetworkBuilder, space: Space, outputs: int, copies: dict[int, Any]
) -> nn.Module:
    if isinstance(builder, nn.Module):
        raise InputError(
            f"network is an instance of {type(builder).__name__}. Give a class or function of "
            "(observation_space, output_space), which builds the actor's and the critic's."
        )
    new: set[Tensor] = set()
    with contextlib.ExitStack() as hooks:
        for kind in ("parameter", "buffer"):
            register = getattr(nn.modules.module, f"register_module_{kind}_registration_hook")
            hooks.enter_context(register(lambda _, __, tensor: new.add(tensor)))
        try:
            module = builder(space, unbounded(outputs))
        except Exception as error:
            error.add_note(f"The network was being built for {space} and {outputs} output(s).")
            raise
    if not isinstance(module, nn.Module):
        raise _wrong_output(module, outputs)

    def own(part: nn.Module) -> nn.Module:
        """Uncompiled, since kernels would depend on the batch sizes that each executor had met."""
        part = part.get_submodule(_COMPILED) if _COMPILED in part._modules else part
        if (tensors := {*part.parameters(), *part.buffers()}) and not tensors & new:
            part = copy.deepcopy(part, copies)  # Made earlier, so other networks may have it too.
            new.update(part.parameters(), part.buffers())
        if not isinstance(part, torch.jit.ScriptModule):
            for name, parameter in part.named_parameters(recurse=False, remove_duplicate=False):
                if id(parameter) in _in_use:  # One that was made earlier, outside any module.
                    parameter = part._parameters[name] = copy.deepcopy(parameter, copies)
                _in_use[id(parameter)] = copies[id(parameter)] = parameter
            vars(part).pop("_compiled_call_impl", None)
            part._modules.update({k: own(x) for k, x in part._modules.items() if x is not None})
        return part

    return own(module).cpu()


def _wrong_output(given: Any, outputs: int) -> ContractError:
    shown = f"shape {tuple(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
    return ContractError(
        "network(observation_space, output_space) must return an nn.Module that maps a batch of "
        f"observations to one tensor [batch, output_space.shape[0]]. Expected (2, {outputs}), but "
        f"got {shown}."
    )


def _seeded(network: OwnNetwork, inputs: Tree) -> Tensor:
    with isolated(0), torch.no_grad():
        return network(inputs)  # type: ignore[no-any-return]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    scale = float(ours.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(ours, theirs, rtol=0, atol=1e-4 * scale, equal_nan=True)
