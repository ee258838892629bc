"""The engine for `engine="vector"`: a whole group is one Gymnasium VectorEnv of the user's."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from flame_rl.envs import masks
from flame_rl.envs.engine import Engine, StepResult
from flame_rl.envs.spec import EnvSpec, close_env
from flame_rl.envs.wrappers import call_method
from flame_rl.errors import ContractError, InputError
from flame_rl.spaces import ActionLayout, Array, Tree, check_supported, trees, with_blanks
from flame_rl.spaces.checks import InvalidValue
from flame_rl.spaces.infos import keep_infos
from flame_rl.spaces.mask_parts import join_mask

_MODES = NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
_SEED_FORMS: tuple[Callable[[Array, Array], Any], ...] = (
    lambda seeds, mask: seeds.tolist(),  # Gymnasium's: one for every slot.
    lambda seeds, mask: seeds[mask],  # ale-py's: one for each slot that is reset.
    lambda seeds, mask: int(seeds[0]),  # Any env's, where there is one slot.
)


class VectorEngine(Engine):
    """A vector env steps all its slots at once, so one that is not in use gets a filler action.

    If the env can reset one slot with a seed, every episode starts so, and its own autoresets
    are thrown away. Otherwise episodes start where it starts them.
    """

    kind = "its vector env"
    size_matters = True

    def __init__(self, spec: EnvSpec, size: int, seed: int) -> None:
        if spec.needs_subprocess:
            raise InputError(
                'engine="vector" does not go with step_timeout or env_retries. Leave them out, or '
                "give a single env."
            )
        self._env = env = spec.make_vector(size, seed)
        try:
            self._mode = _autoreset_mode(env, spec.name, size)
            seen, self.blanks = with_blanks(env.single_observation_space)
            check_supported(seen, f"{spec.name}'s single_observation_space")
            check_supported(env.single_action_space, f"{spec.name}'s single_action_space")
            super().__init__(spec, size, seen, env.single_action_space)
            self._info_keys, self._info_shapes = spec.info_keys, dict[str, tuple[int, ...]]()
            self._all = np.arange(size)
            self._mask_keys, self._layout = spec.mask_keys, ActionLayout(self.action_space)
            self._is_fresh, self._is_over = np.zeros((2, size), bool)
            """Which slots stand at a first observation, and which at a final one."""
            self._seed_form = None if spec.is_foreign else self._find_seed_form()
            self.is_seedable = bool(self._seed_form)
            self.notes, self.warnings = self._remarks(spec.takes_seed or spec.is_foreign)
            self._has_begun = False
        except BaseException:
            self.close()
            raise

    def can_reset(self, slots: Array) -> Array:
        if self.is_seedable or self._mode == DISABLED or len(slots) == len(self._all):
            return super().can_reset(slots)
        return self._is_fresh[slots]

    def catch_up(self, count: int) -> None:
        for call in self.calls[self.applied[0] : count]:
            call_method(self._env, *call)
            self.applied += 1

    def apply(self, function: Callable[[Any], Any]) -> Any:
        return function(self._env)

    def close(self) -> None:
        close_env(self._env)

    def _reset(self, slots: Array, seeds: Array) -> tuple[Tree, dict[str, Array]]:
        mask = np.isin(self._all, slots)
        if self._seed_form and (mask.all() or not self._has_begun):
            self._restart(self._all >= 0, self._seed_form(self.seeds, self._all >= 0))
        elif self._seed_form:
            self._restart(mask, self._seed_form(self.seeds, mask))
        elif not self._has_begun or (mask.all() and not self._is_fresh.all()):
            self._restart(self._all >= 0, int(seeds[0]))
        elif (stale := mask & ~self._is_fresh).any():
            if self._mode != DISABLED:
                raise InputError(f"{self.name} cannot reset only some slots, as this needs.")
            self._restart(stale, None)
        self._has_begun, self._is_fresh[slots] = True, False
        self.reset_infos = [_row(self._infos, slot) for slot in slots]
        return trees.take(self._now, slots), self._keep(self.reset_infos)

    def _step(self, slots: Array, actions: Tree) -> StepResult:
        if self._mode == DISABLED and self._is_over.any():  # Slots that are not in use.
            self._restart(self._is_over.copy(), None)
        if len(slots) < len(self._all):
            every = self._filler(idle=np.delete(self._all, slots))
        else:
            every = self.actions.zeros(len(slots))
        trees.put(every, slots, actions)
        with self._noting():
            given, *columns, self._infos = self._env.step(every)
        self._now = self._as_batch(given)
        rewards, terminated, truncated = (self._column(x) for x in columns)
        ended = np.logical_or(terminated, truncated)
        observations = trees.take(self._now, slots)
        infos = [_row(self._infos, i) if self._info_keys or ended[i] else {} for i in slots]
        if self._mode == SAME_STEP:
            self._is_fresh = ended
            for row in np.flatnonzero(ended[slots]).tolist():
                infos[row] = self._write_final(observations, row, slots[row])
        else:
            self._is_fresh, self._is_over = self._is_over, ended
        flags = terminated[slots].astype(bool), truncated[slots].astype(bool)
        return StepResult(
            observations, self._keep(infos), rewards[slots].astype(float), *flags, (), infos
        )

    def _filler(self, idle: Array) -> Tree:
        """An action for every slot. That of an idle one obeys its mask, if it has one."""
        if not (mask := self._mask):
            return trees.copy(self._unmasked_filler)
        allowed = np.zeros((len(self._all), self._layout.choices), bool)
        for slot in idle.tolist():
            if mask.source == "info":
                given = _row(self._infos, slot).get(mask.key)
            else:
                given = trees.take(self._now[mask.key], slot)
            with contextlib.suppress(InvalidValue):  # An episode's end needs no mask.
                allowed[slot] = join_mask(self.actions.tree, given, mask.key)[0]
        return masks.first_allowed(self.action_space, self._layout, allowed)

    @functools.cached_property
    def _unmasked_filler(self) -> Tree:
        allowed = np.ones((len(self._all), self._layout.choices), bool)
        return masks.first_allowed(self.action_space, self._layout, allowed)

    @functools.cached_property
    def _mask(self) -> masks.Mask | None:
        first = trees.take(self._now, 0), _row(self._infos, 0)
        return masks.first_usable(self.observation_space, self.action_space, *first)

    def _write_final(self, observations: Tree, row: int, slot: int) -> Any:
        """Puts in the observation that an autoreset has replaced, and returns its info."""
        info = _row(self._infos, slot)
        if (final := info.get("final_obs", info.get("final_observation"))) is None:
            raise InvalidValue('it resets in the same step, but gives no info["final_obs"]', row)
        self.observations.write(observations, row, final)
        return info.get("final_info", info)

    def _restart(self, mask: Array, seed: Any) -> None:
        options = {} if mask.all() else {"options": {"reset_mask": mask.copy()}}
        with self._noting(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")  # The run's first lines say so.
            given, self._infos = self._env.reset(seed=seed, **options)
        now = self._as_batch(given)
        if options and not _equal(trees.take(now, ~mask), trees.take(self._now, ~mask)):
            raise ContractError(
                f'{self.name} changed slots that reset(options={{"reset_mask": ...}}) did not '
                "name. Have it obey that mask, or raise an error when it is given one."
            )
        self._now = now
        self._is_fresh, self._is_over = self._is_fresh | mask, self._is_over & ~mask

    def _find_seed_form(self) -> Callable[[Array, Array], Any] | None:
        """How it takes a seed for each slot, if one slot's reset repeats and spares the rest."""
        seeds, everything = self._all + 1, self._all >= 0
        for form in _SEED_FORMS[: 2 + (len(seeds) == 1)]:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                self._restart(everything, form(seeds, everything))
                first = trees.take(self._now, -1)
                self._step(self._all, self._filler(idle=self._all))
                self._restart(mask := self._all == 0, form(seeds[::-1], mask))
                if _equal(first, trees.take(self._now, 0)):
                    return form
        return None

    def _remarks(self, takes_seed: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if self.is_seedable:
            return (), ()
        note = (
            f"{self.name} cannot reset one slot with a seed of its own. So after a crash or a "
            "resume its episodes start afresh, and the weights differ from an unbroken run's."
        )
        firsts = []
        for _ in range(0 if takes_seed else 2):
            self._restart(self._all >= 0, 1)
            firsts.append(self._now)
        warning = (
            f"{self.name} does not follow reset(seed=...), so all groups and runs may start alike. "
            "Give its factory a parameter `seed`, and seed the env with that."
        )
        return (note,), (warning,) * bool(firsts and not _equal(*firsts))

    def _as_batch(self, given: Any) -> Tree:
        """A copy, since the env may write to its arrays again."""
        try:
            return self.observations.cast(given, len(self._all))
        except InvalidValue as error:
            raise ContractError(
                f"{self.name}'s observations do not fit its single_observation_space: {error}. "
                "Give NumPy arrays with a row for each slot, through a wrapper if need be."
            ) from None

    def _column(self, values: Any) -> Array:
        if (column := np.asarray(values)).size != len(self._all) or column.dtype.kind not in "biuf":
            raise ContractError(
                f"{self.name}'s step gave {values!r:.60} for its rewards or endings. Give an array "
                "with one value for each slot."
            )
        return column.reshape(-1)

    def _keep(self, infos: Sequence[Any]) -> dict[str, Array]:
        return keep_infos(
            infos, self._info_keys, self._info_shapes, self.actions.tree, self._mask_keys
        )

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"In {self.name}.")
            raise


def _autoreset_mode(env: Any, name: str, size: int) -> str:
    if not hasattr(env, "single_observation_space") or getattr(env, "num_envs", None) != size:
        raise InputError(
            f'For engine="vector", {name} must give a Gymnasium VectorEnv of num_envs={size}, '
            f"not {env!r:.80}."
        )
    # The attribute comes first: some envs write their mode to metadata that others share.
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
    if not mode and not hasattr(gymnasium.vector, "AutoresetMode"):  # Before Gymnasium 1.1.
        mode = SAME_STEP if gymnasium.__version__.startswith("0.") else NEXT_STEP
    if (mode := getattr(mode, "value", mode)) not in _MODES:
        raise InputError(
            f"{name} does not say when it resets a slot. Set its metadata['autoreset_mode'] to a "
            "gymnasium.vector.AutoresetMode."
        )
    return str(mode)


def _row(infos: Mapping[str, Any] | list[dict[str, Any]], slot: int) -> dict[str, Any]:
    """One slot's info. A key such as "_score" says which slots have "score"."""
    if isinstance(infos, list):  # As from the wrapper DictInfoToList.
        return infos[slot]
    return {
        key: _row(values, slot) if isinstance(values, Mapping) else values[slot]
        for key, values in infos.items()
        if not key.startswith("_")
        and (f"_{key}" not in infos or infos[f"_{key}"][slot])
        and (isinstance(values, Mapping | list) or np.ndim(values))
    }


def _equal(ours: Tree, theirs: Tree) -> bool:
    return all(map(np.array_equal, trees.leaves(ours), trees.leaves(theirs)))
