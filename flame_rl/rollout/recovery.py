"""Brings new envs to where a group's last rollout ended, so that no env is ever pickled.

A BatchedEnv takes its arrays back. Any other env replays each unfinished episode's actions.
"""

import zlib
from collections import deque
from typing import Any, cast

import numpy as np

from flame_rl.data.rollout import Rollout
from flame_rl.envs.batched_engine import BatchedEngine
from flame_rl.envs.engine import Engine
from flame_rl.envs.gymnasium_engine import GymnasiumEngine
from flame_rl.rollout.request import SOLE_POLICY, RolloutRequest, RolloutResult, RolloutState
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
        if "digests" not in (state or ()):
            return state  # type: ignore[no-any-return]
        lengths = self._lengths(state)

        def from_start(*parts: Array) -> Array:
            return _shifted(np.concatenate(parts, axis=1), lengths - self._steps, lengths.max())

        fragments = (actions for _, actions in self._fragments)
        return {**state, "actions": trees.tree_map(from_start, *fragments)}

    def detach(self, state: RolloutState) -> RolloutState:
        """Takes the actions out of a checkpoint's state."""
        if "actions" not in state:
            return state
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


def record(engine: Engine, request: RolloutRequest, result: RolloutResult, lasts: Array) -> None:
    """Adds to a rollout's result what `restore` reads. `lasts` is each slot's last piece."""
    state, before = cast(RolloutState, result.state), request.state or {}
    rollout = cast(Rollout, result.batches[SOLE_POLICY])
    if isinstance(engine, BatchedEngine):
        state["env"] = engine.state_dict()
        return
    steps, pieces = rollout.steps_by_time, rollout.pieces
    observations = trees.leaves(steps["observations"])
    digests = np.zeros((len(lasts), len(observations)), np.int64)
    digests += before.get("digests", 0) * (pieces.starts[lasts] > 0)[:, None]
    is_replayable = replayable(state, request)
    for slot in np.flatnonzero(is_replayable).tolist():
        first = pieces.firsts[lasts[slot]]
        _digest(digests, slot, [leaf[first:, slot] for leaf in observations])
    state |= {"digests": digests, "applied": engine.applied}
    if "has_diverged" in before:
        state["has_diverged"] = True
    if isinstance(engine, GymnasiumEngine):
        state["params"] = list(engine.slot_params)
    else:  # All its envs get a call at once, so replay needs the count as of each rollout.
        rollouts = -(-state["elapsed"][is_replayable].max(initial=1) // request.horizon)
        state["call_counts"] = [*before.get("call_counts", ()), len(engine.calls)][-rollouts:]
    result.actions = steps["actions"]


def replayable(state: RolloutState, request: RolloutRequest) -> Array:
    """Which slots have an unfinished episode that may be replayed."""
    return state["open"] & (state["elapsed"] <= request.replay_limit)  # type: ignore[no-any-return]


def lacks_actions(state: RolloutState | None) -> bool:
    return state is not None and "digests" in state and "actions" not in state


def restore(engine: Engine, request: RolloutRequest) -> int:
    """Brings an engine to the request's state. Closes, and counts, the episodes that are lost."""
    state = request.state or {}
    if isinstance(engine, BatchedEngine):
        if "env" in state and not engine.fits(state["env"]):
            engine.load_state_dict(None)
            return _close_episodes(state)
        engine.load_state_dict(state.get("env"))
    if "digests" in state:
        return _replay(engine, state, request)
    if "open" in state and not isinstance(engine, BatchedEngine):
        # They began in a BatchedEnv, which this group has had to leave.
        lost = _close_episodes(state)
        return 0 if engine.calls else lost
    return 0


def _close_episodes(state: RolloutState) -> int:
    """Gives up every unfinished episode, and counts them."""
    lost, state["open"] = int(state["open"].sum()), np.zeros_like(state["open"])
    return lost


def _replay(engine: Engine, state: RolloutState, request: RolloutRequest) -> int:
    engine.cap = 0  # These episodes were not truncated.
    slots = np.flatnonzero(replayable(state, request))
    rebuilt = np.zeros_like(state["open"])
    digests, elapsed = np.zeros_like(state["digests"]), state["elapsed"]
    observations = engine.observations.zeros(len(rebuilt))
    going = slots[:0]
    # The longest starts first, so that all arrive together: a vector env steps every slot.
    for left in range(elapsed[slots].max(initial=0) if engine.is_seedable else 0, 0, -1):
        rollouts_left = -(-left // request.horizon)
        if rollouts_left <= len(state.get("call_counts", ())):
            engine.catch_up(state["call_counts"][-rollouts_left])
        starting = slots[elapsed[slots] == left]
        if len(starting):
            trees.put(observations, starting, _reset(engine, state, starting))
            going = np.union1d(going, starting)
        if len(going):
            for slot in going.tolist():
                _digest(digests, slot, trees.leaves(trees.take(observations, slot)))
            actions = trees.take(state["actions"], (going, elapsed[going] - left))
            outcome = engine.step(going, actions)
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
    if request.scarce and not rebuilt[slots].all():  # The driver then has no more replayed.
        state["has_diverged"] = True
    return lost


def _reset(engine: Engine, state: RolloutState, slots: Array) -> Tree:
    if not isinstance(engine, GymnasiumEngine):
        return engine.reset(slots, state["seeds"][slots])[0]
    # Each env gets the calls and the parameters that it had when its episode began.
    calls, observations = engine.calls, []
    for slot in slots.tolist():
        engine.calls = calls[: state["applied"][slot]]
        engine.params = state["params"][slot] if "params" in state else {}
        observations.append(engine.reset(np.array([slot]), state["seeds"][[slot]])[0])
    engine.calls = calls
    return trees.concatenate(observations)


def _digest(digests: Array, slot: int, leaves: list[Array]) -> None:
    """Feeds observations to a slot's running checksums, one for each leaf."""
    for index, leaf in enumerate(leaves):
        digests[slot, index] = zlib.crc32(leaf.tobytes(), digests[slot, index])
