"""The public vector env: same-step resets over any engine."""

import contextlib
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from flame_rl.envs.engines import open_engine
from flame_rl.envs.spec import EnvLike, EnvSpec
from flame_rl.errors import InputError
from flame_rl.seeding import EpisodeSeeds, Purpose, check_seed
from flame_rl.spaces import Array, Tree, trees
from flame_rl.spaces.checks import InvalidValue


class VectorStep(NamedTuple):
    """Every field has a row for each slot. A slot that was not stepped has no reward or ending."""

    observations: Tree
    """What to act on next: the first observation of a new episode, where one has ended."""
    rewards: Any
    terminated: Any
    truncated: Any
    final_observations: Tree
    """What the step itself led to, before any reset."""
    stepped: Any
    infos: dict[str, Any]
    """The kept info keys that go with `observations`."""


class VectorEnv:
    """Steps copies of an env together in this process, the same under any Gymnasium version.

    Args:
        env: An id, `module:id`, `module:function`, an env class or a function.
        size: How many slots.
        episodes: How many episodes each slot plays before it is no longer stepped.
        device: Hand outputs over as torch tensors on this device.
        info_keys: Keys of `info` to keep, with zeros where a step has none.
        engine: "gymnasium" rules out a batched engine.
    """

    def __init__(
        self,
        env: EnvLike,
        size: int,
        *,
        episodes: int | None = None,
        device: Any = None,
        info_keys: Sequence[str] = (),
        env_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
    ) -> None:
        for name, value in (("size", size), ("episodes", 1 if episodes is None else episodes)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        self.size = size
        self._budget = np.inf if episodes is None else episodes
        self._device, self._closed = device, False
        try:
            self._hand_over(np.zeros(1))
        except (RuntimeError, AssertionError, TypeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise InputError(f"Cannot use device {device!r}: {reason:.200}.") from None
        keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        self._engine = open_engine(EnvSpec(env, env_kwargs, engine=engine, info_keys=keys), size, 0)
        self.observation_space = self._engine.observation_space
        self.action_space = self._engine.action_space
        self._left = np.zeros(size)
        self._infos: dict[str, Array] = {}

    @property
    def active(self) -> Array:
        """Which slots the next `step` will step."""
        return self._left > 0

    def reset(self, seed: int = 0) -> tuple[Tree, dict[str, Any]]:
        """Starts every slot, with a full budget. Returns the observations and the kept infos."""
        if self._closed:
            raise InputError("This VectorEnv is closed. Make a new one.")
        self._seeds = EpisodeSeeds(check_seed(seed), Purpose.TRAINING, range(2**62))
        self._left[:] = self._budget
        slots = np.arange(self.size)
        self._observations, self._infos = self._engine.reset(slots, self._seeds.take(self.size))
        return self._hand_over(self._observations), self._hand_over(self._infos)

    def step(self, actions: Tree) -> VectorStep:
        """`actions` has a row for every slot, active or not, as arrays or tensors."""
        stepped = self.active
        if not stepped.any():
            raise InputError("No slot is active. Call reset() to start new episodes.")
        slots = np.flatnonzero(stepped)
        outcome = self._engine.step(slots, self._accept(actions, slots))
        trees.put(self._observations, slots, outcome.observations)
        trees.put_infos(self._infos, self.size, slots, outcome.infos)
        final = self._hand_over(self._observations)
        columns = [np.zeros(self.size, dtype) for dtype in (np.float64, bool, bool)]
        trees.put(tuple(columns), slots, (outcome.rewards, outcome.terminated, outcome.truncated))
        ended = columns[1] | columns[2]
        self._left -= ended
        if len(again := np.flatnonzero(ended & self.active)):
            observations, infos = self._engine.reset(again, self._seeds.take(len(again)))
            trees.put(self._observations, again, observations)
            trees.put_infos(self._infos, self.size, again, infos)
        now, rewards, terminated, truncated, stepped, infos = self._hand_over(
            (self._observations, *columns, stepped, self._infos)
        )
        return VectorStep(now, rewards, terminated, truncated, final, stepped, infos)

    def close(self) -> None:
        self._left[:], self._closed = 0, True
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self, actions: Tree, slots: Array) -> Tree:
        checker = self._engine.actions
        accepted, rows = checker.zeros(len(slots)), range(len(slots))
        try:
            given = trees.tree_map(lambda _, leaf: _as_array(leaf), accepted, actions)
            sizes = {len(leaf) for leaf in trees.leaves(given)}
        except (TypeError, ValueError, KeyError, IndexError):
            sizes = set()
        if sizes != {self.size}:
            raise InputError(
                f"Expected {self.size} actions of {self.action_space}, stacked along the first "
                f"axis of each array, not {actions!r:.80}."
            )
        try:
            with contextlib.suppress(InvalidValue), np.errstate(over="ignore"):
                accepted, rows = checker.cast(trees.take(given, slots), len(slots)), range(0)
            for row in rows:  # As for whole numbers that come as floats, or to find a fault.
                checker.write(accepted, row, trees.take(given, slots[row]))
            checker.check(accepted)
        except InvalidValue as invalid:
            slot = slots[invalid.row]
            raise InputError(
                f"For slot {slot}, at {self._engine.moment(slot, 1)}: {invalid}."
            ) from None
        return accepted

    def _hand_over(self, tree: Tree) -> Tree:
        if self._device is None:
            return trees.copy(tree)
        torch = importlib.import_module("torch")  # Only for those who ask for tensors.

        def convert(leaf: Array) -> Any:
            dtype = torch.float32 if leaf.dtype.kind == "f" else None
            return torch.tensor(leaf, dtype=dtype, device=self._device)

        return trees.tree_map(convert, tree)


def _as_array(leaf: Any) -> Array:
    return np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
