"""The three lists of connectors, and how a user's choices change the default ones."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame_rl.connectors.actions import ClipActions, RescaleActions
from flame_rl.connectors.base import (
    ActionConnector,
    Connector,
    LearnerConnector,
    ObservationConnector,
    StepReader,
    Steps,
)
from flame_rl.connectors.observations import (
    ActionMask,
    Flatten,
    HideKeys,
    Moments,
    NormalizeObservations,
)
from flame_rl.errors import ContractError, InputError
from flame_rl.seeding import isolated
from flame_rl.spaces import ActionLayout, Array, Space, Tree, check_supported, trees
from flame_rl.spaces.checks import InvalidValue, SpaceChecker
from flame_rl.spaces.images import ImageRule, interpret

KINDS = {
    "env_to_policy": ObservationConnector,
    "policy_to_env": ActionConnector,
    "learner": LearnerConnector,
}

_AT_BOUND = 1 - 1e-6


@dataclass(repr=False)
class Pipelines:
    """Three plain lists, each run in order. Insert, remove and reorder as in any list."""

    env_to_policy: list[ObservationConnector] = field(default_factory=list)
    policy_to_env: list[ActionConnector] = field(default_factory=list)
    learner: list[LearnerConnector] = field(default_factory=list)

    def __repr__(self) -> str:
        chains = {name: " -> ".join(map(repr, getattr(self, name))) for name in KINDS}
        return "\n".join(f"{name}: {chain or 'nothing'}" for name, chain in chains.items())


Choice = Sequence[Connector] | Callable[[Pipelines], Any] | None


def customize(defaults: Pipelines, choice: Choice) -> Pipelines:
    """A copy of the defaults, edited by a function or extended by a list.

    A listed connector replaces a default of its class. Otherwise it goes before the defaults that
    normalize, flatten and bound, but after all that were listed before it.
    """
    pipelines = copy.deepcopy(defaults)
    if isinstance(choice, Connector):
        choice = [choice]
    if callable(choice) and not isinstance(choice, type):
        returned = choice(pipelines)
        pipelines = returned if isinstance(returned, Pipelines) else pipelines
    elif isinstance(choice, list | tuple):
        _extend(pipelines, choice)
    elif choice is not None:
        raise _not_a_connector(choice, "connectors")
    for name, kind in KINDS.items():
        for connector in getattr(pipelines, name):
            if not isinstance(connector, kind):
                raise InputError(f"{name} takes instances of {kind.__name__}, not {connector!r}.")
    # One by one, so that no two places, or runs, share a connector's state.
    return Pipelines(*([copy.deepcopy(c) for c in getattr(pipelines, name)] for name in KINDS))


def _extend(pipelines: Pipelines, added: Sequence[Any]) -> None:
    for connector in added:
        if not isinstance(connector, tuple(KINDS.values())):
            raise _not_a_connector(connector, "Each of connectors")
    for name, kind in KINDS.items():
        chain = getattr(pipelines, name)
        # The default HideKeys keeps the critic's keys from the actor, whatever else is hidden.
        defaults = {type(c): index for index, c in enumerate(chain) if type(c) is not HideKeys}
        last = NormalizeObservations | Flatten | ActionConnector
        at = sum(not isinstance(connector, last) for connector in chain)
        for connector in (c for c in added if isinstance(c, kind)):
            if (index := defaults.pop(type(connector), None)) is not None:
                chain[index], at = connector, max(at, index + 1)
            else:
                chain.insert(at, connector)
                defaults = {key: i + (i >= at) for key, i in defaults.items()}
                at += 1


def _not_a_connector(given: Any, what: str) -> InputError:
    return InputError(
        f"{what} cannot be {given!r:.60}. Give a list of instances, such as [FrameStack(4)], or a "
        "function that edits the Pipelines."
    )


def is_own(connector: Connector) -> bool:
    return not type(connector).__module__.startswith("flame_rl.connectors.")


def _check_output(connector: Connector, after: Steps, space: Space) -> None:
    state = copy.deepcopy(connector.state)
    checker, output = SpaceChecker(space, "observation"), after.observations()
    for key, value in connector.state.items():
        if key not in state or not np.array_equal(value, state[key], equal_nan=True):
            raise ContractError(
                f"{connector!r} changed state[{key!r}] in __call__, which runs many times for one "
                "step, and on copies. Set it in setup, and change it in update(steps)."
            )
    try:
        parts = trees.leaves(output)
        if not all(isinstance(x, np.ndarray) and x.shape[:1] == (len(after),) for x in parts):
            raise InvalidValue(f"{output!r:.60} is not arrays of {len(after)} row(s)")
        checker.write(checker.zeros(1), 0, trees.take(output, 0))
    except InvalidValue as invalid:
        raise ContractError(
            f"{connector!r} gave what does not fit the space that its setup returned: {invalid}. "
            "Give a row for each of the steps, and have setup return the space of one row."
        ) from None


def _checked_actions(connector: ActionConnector, actions: Tree) -> Tree:
    def shapes(tree: Tree) -> Tree:
        return trees.tree_map(lambda x: x.shape if isinstance(x, np.ndarray) else type(x), tree)

    # A copy, since the first actions are views of the samples that the learner will see.
    output = connector(trees.copy(actions))
    if shapes(output) != shapes(actions):
        raise ContractError(
            f"{connector!r} gave {shapes(output)!s:.80} for actions of shape "
            f"{shapes(actions)!s:.80}. Return arrays of the shapes that it is given."
        )
    return output


class Preprocessor:
    """Pipelines that have been set up for an env's spaces."""

    def __init__(
        self, pipelines: Pipelines, observation_space: Space, action_space: Space, images: ImageRule
    ) -> None:
        self.pipelines, observation_space = pipelines, interpret(observation_space, images)
        self._layout = ActionLayout(action_space)
        self._chain = chain = tuple(pipelines.env_to_policy)
        self._unchecked: list[Space] = []
        self.has_own = any(map(is_own, (*chain, *pipelines.policy_to_env)))
        """Whether a connector of the user's takes part in acting, which costs copies and checks."""
        # One seed, so that what `setup` draws is the same in every process and at every load.
        with isolated(0) if self.has_own else contextlib.nullcontext():
            for connector in chain:
                observation_space = connector.setup(observation_space, action_space)
                check_supported(observation_space, f"The space that {connector!r}.setup returned")
                observation_space = interpret(observation_space, images)
                self._unchecked.append(observation_space)
            for action_connector in pipelines.policy_to_env:
                action_connector.setup(action_space)
        self.input_space = observation_space
        self.learns_from_moments = not any(map(is_own, chain))
        """Whether `absorb` does all that `update` would."""
        self.has_own_update = any(
            is_own(x) and type(x).update is not ObservationConnector.update for x in chain
        )
        self.normalizers = {
            i: x for i, x in enumerate(chain) if isinstance(x, NormalizeObservations)
        }
        self.lookback = sum(connector.lookback for connector in chain)
        self._masks = [(i, c) for i, c in enumerate(chain) if isinstance(c, ActionMask)]
        self.has_masks = bool(self._masks)
        self.info_keys = tuple(c.key for _, c in self._masks if c.source == "info")

    def inputs(self, source: StepReader) -> Tree:
        if self._unchecked:  # Only the first batch pays for this.
            for count, space in enumerate(self._unchecked, 1):
                _check_output(self._chain[count - 1], Steps(source, self._chain[:count], 0), space)
            self._unchecked = []
        return Steps(source, self._chain, 0).observations()

    def masks(self, source: StepReader) -> Array | None:
        allowed = None
        for index, connector in self._masks:
            mask = connector.mask(Steps(source, self._chain[:index], 0))
            allowed = mask if allowed is None else allowed & mask
        return allowed

    def actions(self, actions: Tree) -> Tree:
        for connector in self.pipelines.policy_to_env:
            actions = _checked_actions(connector, actions) if self.has_own else connector(actions)
        return actions

    def unclipped(self, actions: Tree) -> Tree:
        """As `actions`, before they are brought within their bounds."""
        rescaler = self._rescaler()
        return rescaler(actions) if rescaler else actions

    def samples_of(self, actions: Tree, is_clipped: bool = False) -> Array:
        """The samples that would give these actions of the env's.

        Args:
            is_clipped: One that is at its bound, to rounding, or past it, is put exactly there.
        """
        rescaler, layout = self._rescaler(), self._layout
        samples = layout._encode(rescaler._undo(actions) if rescaler else actions)
        if is_clipped:
            values = samples[:, : layout.continuous]
            np.copyto(values, np.sign(values), where=layout.bounded & (abs(values) >= _AT_BOUND))
        return samples

    def _rescaler(self) -> RescaleActions | None:
        connectors: Any = self.pipelines.policy_to_env
        has_box = self._layout.continuous
        if [*map(type, connectors)] != ([RescaleActions, ClipActions] if has_box else []):
            raise InputError(
                f"Data, a teacher and a mirror give actions in the env's units, and the connectors "
                f"{connectors} cannot be undone. Keep the default ones for actions, and put your "
                "change in a wrapper."
            )
        return connectors[0] if has_box else None

    def update(self, source: StepReader) -> None:
        # The last first, so that each sees what it saw during collection.
        for index, connector in reversed(list(enumerate(self._chain))):
            connector.update(Steps(source, self._chain[:index], connector.lookback))

    def moments(self, source: StepReader) -> dict[int, list[Moments]]:
        """What `update` would tell each normalizer, for `absorb` to take in another process."""
        return {
            index: normalizer._measure(Steps(source, self._chain[:index], 0))
            for index, normalizer in self.normalizers.items()
        }

    def absorb(self, moments: dict[int, list[Moments]]) -> None:
        for index, measured in moments.items():
            self.normalizers[index]._absorb(measured)

    def state_dict(self) -> dict[str, Array]:
        state = {}
        for prefix, connector in self._connectors():
            for key, value in connector.state.items():
                state[f"{prefix}{key}"] = array = np.array(value)
                if not isinstance(key, str) or array.dtype.kind not in "biuf":
                    raise InputError(
                        f"{connector!r} has state[{key!r}] = {value!r:.60}, which cannot be saved. "
                        "Keep numbers and arrays there, under keys that are text."
                    )
        return state

    def load_state_dict(self, state: dict[str, Array]) -> None:
        for prefix, connector in self._connectors():
            own = {k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)}
            connector.state = {key: value.copy()[()] for key, value in own.items()}

    def _connectors(self) -> Iterator[tuple[str, Connector]]:
        for name in KINDS:
            for index, connector in enumerate(getattr(self.pipelines, name)):
                yield f"{name}.{index}.", connector
