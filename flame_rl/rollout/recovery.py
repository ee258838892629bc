"""Rebuilds unfinished episodes from their seeds and actions, so that no env is ever pickled."""

import zlib
from collections import deque
from typing import Any

import numpy as np

from flame_rl.data.batch import Batch
from flame_rl.envs.engine import Engine
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.rollout.request import RolloutRequest, RolloutState
from flame_rl.spaces import Array, Tree, trees


class ActionLog:
    """The actions of a group's unfinished episodes. The driver keeps it, a fragment at a time."""

    def __init__(self, limit: int) -> None:
        self._limit, self._steps = limit, 0
        self._fragments: deque[tuple[int, Tree]] = deque()
        """Each with its number of steps. Arrays are [slots, steps], and end at the same step."""

    def add(self, state: RolloutState, actions: Tree) -> None:
        self._fragments.append((steps := trees.leaves(actions)[0].shape[1], actions))
        self._steps += steps
        needed = self._lengths(state).max()
        while len(self._fragments) > 1 and self._steps - self._fragments[0][0] >= needed:
            self._steps -= self._fragments.popleft()[0]

    def attach(self, state: Any) -> RolloutState:
        """The state as `replay` and checkpoints take it: with each episode's actions so far."""
        lengths = self._lengths(state)

        def from_start(*parts: Array) -> Array:
            return _shifted(np.concatenate(parts, axis=1), lengths - self._steps, lengths.max())

        fragments = (actions for _, actions in self._fragments)
        return {**state, "actions": trees.tree_map(from_start, *fragments)}

    def detach(self, state: RolloutState) -> RolloutState:
        """Takes the actions out of a checkpoint's state."""
        lengths = self._lengths(state)
        width, rest = lengths.max(), dict(state)
        logged = rest.pop("actions")
        self.add(state, trees.tree_map(lambda x: _shifted(x, width - lengths, width), logged))
        return rest

    def _lengths(self, state: RolloutState) -> Array:
        return np.where(state["open"] & (state["elapsed"] <= self._limit), state["elapsed"], 0)


def _shifted(rows: Array, offsets: Array, width: int) -> Array:
    """Each row moved right by its offset, and cut or filled with zeros to `width`."""
    moved = np.zeros((len(rows), width, *rows.shape[2:]), rows.dtype)
    for target, row, offset in zip(moved, rows, offsets.tolist(), strict=True):
        part = row[max(-offset, 0) :][: width - max(offset, 0)]
        target[max(offset, 0) :][: len(part)] = part
    return moved


def record(
    engine: Engine,
    batch: Batch,
    pieces: Array,
    is_open: Array,
    before: RolloutState | None,
    request: RolloutRequest,
) -> RolloutState:
    """What `replay` reads, but for actions. `pieces` is each slot's last one in the batch."""
    starts, lengths = batch.starts[pieces], batch.lengths[pieces]
    slots = np.flatnonzero(is_open & (starts + lengths <= request.replay_limit))
    firsts = (batch.final_rows[pieces] - lengths)[slots]
    observations = trees.leaves(batch.table["observations"])
    digests = np.zeros((len(pieces), len(observations)), np.int64)
    if before:
        digests = before["digests"] * (starts > 0)[:, None]
    _digest(digests, slots, observations, firsts, firsts + lengths[slots])
    return {"seeds": batch.seeds[pieces], "digests": digests, "applied": engine.applied}


def replay(engine: Engine, state: RolloutState, limit: int) -> int:
    """Brings an engine to where the state says. Closes, and counts, the episodes that differ."""
    engine.cap = 0  # These episodes were not truncated.
    slots = np.flatnonzero(state["open"] & (state["elapsed"] <= limit))
    rebuilt = np.zeros_like(state["open"])
    digests, elapsed = np.zeros_like(state["digests"]), state["elapsed"]
    observations = engine.observations.zeros(len(rebuilt))
    going = slots[:0]
    # The longest starts first, so that all arrive together: a vector env steps every slot.
    for left in range(elapsed[slots].max(initial=0) if engine.is_seedable else 0, 0, -1):
        if len(starting := slots[elapsed[slots] == left]):
            trees.put(observations, starting, _reset(engine, state, starting))
            going = np.union1d(going, starting)
        if len(going):
            _digest(digests, going, trees.leaves(observations), going, going + 1)
            outcome = engine.step(
                going, trees.take(state["actions"], (going, elapsed[going] - left))
            )
            trees.put(observations, going, outcome.observations)
            ended = outcome.terminated | outcome.truncated
            ended[list(outcome.failed)] = True
            going = going[~ended]
    for slot in going:
        ours, theirs = (digests, observations), (state["digests"], state["observations"])
        pairs = trees.take(ours, slot), trees.take(theirs, slot)
        rebuilt[slot] = all(trees.leaves(trees.tree_map(np.array_equal, *pairs)))
    lost = int((state["open"] & ~rebuilt).sum())
    state["open"] = rebuilt
    return lost


def _reset(engine: Engine, state: RolloutState, slots: Array) -> Tree:
    seeds = state["seeds"][slots].tolist()
    if not isinstance(engine, GymnasiumEngine):
        return engine.reset(slots, seeds)[0]
    # Each env gets the calls that it had had when its episode began, and no later one.
    for slot in slots:
        engine.catch_up(slot, state["applied"][slot])
    calls, engine.calls = engine.calls, ()
    try:
        return engine.reset(slots, seeds)[0]
    finally:
        engine.calls = calls


def _digest(digests: Array, slots: Array, leaves: list[Array], starts: Array, stops: Array) -> None:
    """Feeds rows of observations to each slot's running checksums, one for each leaf."""
    spans = list(zip(starts.tolist(), stops.tolist(), strict=True))
    for index, leaf in enumerate(leaves):
        data, sums = np.ascontiguousarray(leaf), digests[slots, index].tolist()
        digests[slots, index] = [
            zlib.crc32(data[start:stop].data, so_far)
            for (start, stop), so_far in zip(spans, sums, strict=True)
        ]
