"""Rebuilds unfinished episodes from their seeds and actions, so that no env is ever pickled."""

import zlib

import numpy as np

from flame_rl.envs import trees
from flame_rl.envs.engine import Engine
from flame_rl.envs.ordinary import OrdinaryEngine
from flame_rl.envs.trees import Array, Tree
from flame_rl.episodes.batch import Batch, ranges
from flame_rl.rollout.orders import Cursor, Order


def record(
    engine: Engine, batch: Batch, pieces: Array, is_open: Array, before: Cursor | None, order: Order
) -> Cursor:
    """The part of a cursor that `replay` reads. `pieces` is each slot's last one in the batch."""
    starts, lengths = batch.starts[pieces], batch.lengths[pieces]
    slots = np.flatnonzero(is_open & (starts + lengths <= order.replay_limit))
    firsts = (batch.final_rows[pieces] - lengths)[slots]
    rows, width = ranges(firsts, lengths[slots]), (starts + lengths)[slots].max(initial=0)
    places = np.repeat(slots, lengths[slots]), batch.elapsed[rows]

    def extend(column: Array, old: Array | None = None) -> Array:
        log = np.zeros((len(pieces), width, *column.shape[1:]), column.dtype)
        if old is not None:
            log[:, : old.shape[1]] = old[:, :width]
        log[places] = column[rows]
        return log

    observations = trees.leaves(batch.table["observations"])
    digests = np.zeros((len(pieces), len(observations)), np.int64)
    if before:
        digests = before["digests"] * (starts > 0)[:, None]
    _digest(digests, slots, observations, firsts, firsts + lengths[slots])
    return {
        "seeds": batch.seeds[pieces],
        "actions": trees.tree_map(
            extend, batch.table["actions"], *([before["actions"]] if before else [])
        ),
        "digests": digests,
        "applied": engine.applied if isinstance(engine, OrdinaryEngine) else np.zeros_like(pieces),
    }


def replay(engine: Engine, cursor: Cursor, limit: int) -> int:
    """Brings an engine to where the cursor says. Closes, and counts, the episodes that differ."""
    slots = np.flatnonzero(cursor["open"] & (cursor["elapsed"] <= limit))
    rebuilt = np.zeros_like(cursor["open"])
    if len(slots):
        digests = np.zeros_like(cursor["digests"])
        observations, step = _reset(engine, cursor, slots), 0
        while len(slots):
            rows = np.arange(len(slots))
            _digest(digests, slots, trees.leaves(observations), rows, rows + 1)
            outcome = engine.step(slots, trees.take(cursor["actions"], (slots, step)))
            step += 1
            going = ~(outcome.terminated | outcome.truncated)
            going[list(outcome.failed)] = False
            for row in np.flatnonzero(going & (cursor["elapsed"][slots] == step)):
                slot, going[row] = slots[row], False
                ours = (digests[slot], trees.take(outcome.observations, row))
                theirs = (cursor["digests"][slot], trees.take(cursor["observations"], slot))
                rebuilt[slot] = all(trees.leaves(trees.tree_map(np.array_equal, ours, theirs)))
            slots, observations = slots[going], trees.take(outcome.observations, going)
    lost = int((cursor["open"] & ~rebuilt).sum())
    cursor["open"] = rebuilt
    return lost


def _reset(engine: Engine, cursor: Cursor, slots: Array) -> Tree:
    seeds = cursor["seeds"][slots].tolist()
    if not isinstance(engine, OrdinaryEngine):
        return engine.reset(slots, seeds)[0]
    # Each env gets the calls that it had had when its episode began, and no later one.
    for slot in slots:
        engine.catch_up(slot, cursor["applied"][slot])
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
