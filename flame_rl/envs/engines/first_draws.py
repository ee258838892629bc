"""`default_rng(seed).random(count)` for many seeds at once, with no generator for each.

NumPy keeps the streams of SeedSequence and PCG64 (O'Neill, 2014) the same in every release.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from flame_rl.spaces import Array

_WORTH_IT = 32
_POOL = 4
_HIGH, _LOW = map(np.uint64, (0x2360ED051FC65DA4, 0x4385DF649FCCF645))
"""The halves of PCG64's multiplier."""


def first_draws(seeds: Sequence[int], count: int) -> Array:
    """Uniform numbers [seeds, count] from 0 to 1."""
    if len(seeds) < _WORTH_IT or max(seeds) >= 2**32:
        return np.array([np.random.default_rng(seed).random(count) for seed in seeds])
    high, low, stream_high, stream_low = _spread(np.array(seeds, np.uint32))
    increment = stream_high << 1 | stream_low >> 63, stream_low << 1 | 1
    state, draws = _advance(_add(increment, (high, low)), increment), []
    for _ in range(count):
        state = _advance(state, increment)
        folded, turn = state[0] ^ state[1], state[0] >> 58
        draws.append((folded >> turn | folded << (-turn & 63)) >> 11)
    return np.transpose(draws) * 2.0**-53


def _spread(seeds: Array) -> list[Array]:
    """The four 64-bit words that SeedSequence makes of each one-word seed."""
    stir = _hasher(0x43B0D7E5, 0x931E8875)
    pool = [stir(seeds if index == 0 else np.zeros_like(seeds)) for index in range(_POOL)]
    for source, target in itertools.permutations(range(_POOL), 2):
        stirred = stir(pool[source])
        mixed: Array = np.uint32(0xCA01F9DD) * pool[target] - np.uint32(0x4973F715) * stirred
        pool[target] = mixed ^ mixed >> 16
    stir = _hasher(0x8B51F9DD, 0x58F38DED)
    halves = [stir(word).astype(np.uint64) for word in pool * 2]
    return [low | high << 32 for low, high in zip(halves[::2], halves[1::2], strict=True)]


def _hasher(key: int, factor: int) -> Callable[[Array], Array]:
    def stir(words: Array) -> Array:
        nonlocal key
        words = words ^ np.uint32(key)
        key = key * factor % 2**32
        words *= np.uint32(key)
        return words ^ words >> 16

    return stir


def _advance(state: tuple[Array, Array], increment: tuple[Array, Array]) -> tuple[Array, Array]:
    """One step of the 128-bit congruence, on (high, low) pairs."""
    high, low = state
    top, bottom = low >> 32, low & 0xFFFFFFFF
    upper, lower = map(np.uint64, divmod(int(_LOW), 2**32))
    middle = top * lower + (bottom * lower >> 32)
    carried = top * upper + (middle >> 32) + ((middle & 0xFFFFFFFF) + bottom * upper >> 32)
    return _add((carried + high * _LOW + low * _HIGH, low * _LOW), increment)


def _add(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    low = first[1] + second[1]
    return first[0] + second[0] + (low < first[1]), low
