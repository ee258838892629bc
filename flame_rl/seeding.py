"""Where all randomness comes from, and how code is kept from what would change its bits."""

import contextlib
import contextvars
import enum
import functools
import importlib
import os
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import threadpoolctl

from flame_rl.errors import InputError
from flame_rl.spaces import Array, Space, as_tree, leaves


class Purpose(enum.IntEnum):
    """What a stream of random numbers is for. Each has seeds of its own."""

    TRAINING = 0
    EVALUATION = 1
    DATASET = 2
    PROBE = 3
    BUILDING = 4
    LEARNING = 5
    MUTATION = 6
    MATCHING = 7
    CALLBACK = 8


def check_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    return int(seed)


def derive(*key: int) -> int:
    """A 32-bit seed for a key such as (run seed, purpose, group, call)."""
    # The length goes in too, since SeedSequence takes trailing zeros for padding.
    return int(np.random.SeedSequence([len(key), *key]).generate_state(1)[0])


class EpisodeSeeds:
    """Hands out the seeds of the episodes numbered by `indices`.

    A run's first 2**30 seeds are all different. Training has the even ones and no other purpose
    has any, so an evaluation never meets an episode that was trained on.
    """

    def __init__(self, seed: int, purpose: Purpose, indices: Sequence[int]) -> None:
        self._offset, self._stride = derive(seed, purpose, 0), derive(seed, purpose, 1) | 1
        self._parity = int(purpose != Purpose.TRAINING)
        self._indices = indices
        self.taken = 0

    @property
    def left(self) -> int:
        return len(self._indices) - self.taken

    def take(self, count: int) -> Array:
        """The next `count`, or as many as are left."""
        indices = self._indices[self.taken : self.taken + count]
        self.taken += len(indices)
        # A product may wrap around, which leaves its low 30 bits as they are.
        numbers = np.fromiter(indices, np.int64, len(indices))
        return (self._offset + self._stride * numbers) % 2**30 * 2 + self._parity


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := _loaded_torch():
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


@contextlib.contextmanager
def isolated(seed: int, threads: int = 1) -> Iterator[None]:
    """Seeds the global generators and fixes the thread count, then puts the caller's back.

    Both belong to the whole process, so runs in different threads take turns in this block. A
    thread that is given a copy of the block's context shares its turn.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(_taking_turn())
        undo.enter_context(keeping_generators())
        if torch := _loaded_torch():
            undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            torch.set_grad_enabled(True)
        undo.enter_context(_blas(len(sys.modules) // 100).limit(limits=threads))
        seed_globals(seed)
        yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, then puts the caller's back.

    This is for code that may wait for another thread, so it holds the turn only at its two ends.
    """
    with _taking_turn():
        _kept.append(contextlib.ExitStack())
        _kept[-1].enter_context(keeping_generators())
        seed_globals(seed)
    try:
        yield
    finally:
        with _taking_turn():
            _kept.pop().close()


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """Puts the global generators back as they were."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := _loaded_torch():
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


def _loaded_torch() -> Any:
    """None unless it has been imported. If another thread is importing it, this waits."""
    return importlib.import_module("torch") if "torch" in sys.modules else None


@contextlib.contextmanager
def _taking_turn() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if not _has_turn.get():
            undo.enter_context(_turn)
            undo.callback(_has_turn.reset, _has_turn.set(True))
        yield


def _new_turn() -> None:
    global _turn
    _turn = threading.RLock()


_turn = threading.RLock()
_kept: list[contextlib.ExitStack] = []
"""What the open `seeded` blocks found. In whichever order they end, the last restores the first."""
_has_turn = contextvars.ContextVar("has_turn", default=False)
os.register_at_fork(after_in_child=_new_turn)  # Its holder may not have come along.


@functools.lru_cache(maxsize=1)
def _blas(_hundreds_of_modules: int) -> Any:
    """Finding the loaded libraries takes milliseconds, so it is redone only after large imports."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835


class SpaceSeeder:
    """Seeds an env's spaces for each episode, for the envs and loops that sample from them.

    `Space.seed` takes longer than a short episode, so this sets each generator's state.
    """

    def __init__(self, env: Any) -> None:
        layers = (env, getattr(env, "unwrapped", env))
        spaces = [
            getattr(e, n, None) for e in layers for n in ("action_space", "observation_space")
        ]
        found = [leaf for space in spaces for leaf in leaves(as_tree(space))]  # type: ignore[arg-type]
        self._leaves: list[Space] = list(
            {id(x): x for x in found if hasattr(x, "np_random")}.values()
        )
        for leaf in self._leaves:
            leaf.seed(0)  # So that each has a generator of its own, of the usual kind.

    def seed(self, seed: int) -> None:
        for index, leaf in enumerate(self._leaves):
            leaf.np_random.bit_generator.state = {
                "bit_generator": "PCG64",
                "state": {
                    "state": (seed + 1) * _SPREAD % 2**128,
                    "inc": (2 * index + 1) * _SPREAD % 2**128,
                },
                "has_uint32": 0,
                "uinteger": 0,
            }
