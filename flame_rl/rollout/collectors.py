"""The built-in collectors: a group's envs are stepped together, with one policy call a step."""

import abc
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from flame_rl.data.batch import BatchBuilder, Table
from flame_rl.data.rollout import RolloutBuilder
from flame_rl.envs.engine import Engine
from flame_rl.errors import ContractError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng
from flame_rl.rollout import recovery
from flame_rl.rollout.info_totals import InfoTotals
from flame_rl.rollout.request import SOLE_POLICY, RolloutRequest, RolloutResult, RolloutState
from flame_rl.seeding import EpisodeSeeds, Purpose
from flame_rl.spaces import Array, trees
from flame_rl.spaces.checks import InvalidValue

_NO_ROWS = np.zeros(0, np.int64)


class Collector(abc.ABC):
    """Plays one request on an engine. Its arrays have a row for each slot that is still stepped."""

    _builder: BatchBuilder | RolloutBuilder

    def __init__(
        self, engine: Engine, policy: BatchedPolicy, request: RolloutRequest, rng: Rng
    ) -> None:
        self._engine, self._policy, self._request, self._rng = engine, policy, request, rng
        self._seeds = EpisodeSeeds(request.seed, request.purpose, request.episodes)
        engine.cap = request.max_steps
        self._slots = np.arange(request.slots)
        self._pieces = np.zeros(request.slots, np.int64)
        self._observations = engine.observations.zeros(request.slots)
        self._infos: dict[str, Array] = {}
        self._history = policy.history(request.slots)
        self._successes: dict[int, bool | None] = {}
        self._reward_terms: dict[str, float] = defaultdict(float)
        self._info_totals = InfoTotals(request.info_metrics)
        self._every_row = np.ones(request.slots, bool)
        self._waiting = _NO_ROWS
        """The rows that sit out the next step, until their engine can reset them."""
        self._deadlines: Array | None = None
        """With staggering, the step at which each row's first episode is cut, and then 0."""
        self._staggered: list[int] = []
        """The pieces that have ended such an episode."""

    @abc.abstractmethod
    def _open(self, seeds: Array, rows: Array) -> None:
        """Starts a piece in each of these rows."""

    @abc.abstractmethod
    def _record(self, step: Table, failed: list[int]) -> None:
        """The step is no part of an episode in rows that have failed or are waiting."""

    def _start(self, rows: Array) -> None:
        if not self._engine.is_seedable:
            is_ready = self._engine.can_reset(self._slots[rows])
            rows, self._waiting = rows[is_ready], rows[~is_ready]
        if len(rows):
            seeds = self._seeds.take(len(rows))
            observations, infos = self._engine.reset(self._slots[rows], seeds)
            trees.put(self._observations, rows, observations)
            trees.put_infos(self._infos, len(self._slots), rows, infos)
            self._open(seeds, rows)
            self._history.restart(rows)

    def _step(self) -> Array:
        """Returns the rows that need a new episode."""
        waiting = self._waiting
        if 0 < len(waiting) < len(self._slots):  # They get an observation that can be acted on.
            both = self._observations, self._infos
            playing = np.delete(np.arange(len(self._slots)), waiting)
            trees.put(both, waiting, trees.take(both, playing[0]))
        try:
            step = self._policy.act(self._history, self._observations, self._infos, self._rng)
        except InvalidValue as invalid:
            raise cannot_act(self._engine, self._slots[invalid.row], invalid) from None
        outcome = self._engine.step(self._slots, step["actions"])
        step["rewards"] = outcome.rewards
        self._history.reward(outcome.rewards)
        for name, term in outcome.reward_terms.items():
            self._reward_terms[name] += term.sum()
        self._observations, self._infos = outcome.observations, outcome.infos
        ended, failed = outcome.terminated | outcome.truncated, list(outcome.failed)
        if failed:  # Their episodes are cut before this step.
            ended[failed], outcome.truncated[failed] = True, False
            trees.put(self._observations, failed, trees.take(step["observations"], failed))
            trees.put_infos(self._infos, len(ended), failed, trees.take(step["infos"], failed))
        if len(waiting):
            ended[waiting] = False
        if self._deadlines is not None:
            self._cut_first_episodes(ended, self._deadlines)
        if self._info_totals.keys:
            counted = self._every_row[: len(ended)]
            if failed or len(waiting):
                counted = counted.copy()
                counted[failed], counted[waiting] = False, False
            self._info_totals.add(outcome.infos, counted, ended)
        self._record(step, failed)
        rows = ended.nonzero()[0]
        if len(rows):
            self._close(rows, outcome.terminated, outcome.truncated)
            for row in rows.tolist() if outcome.whole_infos else ():
                self._successes[self._pieces[row]] = success_in(outcome.whole_infos[row])
        return np.union1d(rows, waiting) if len(waiting) else rows

    def _cut_first_episodes(self, ended: Array, deadlines: Array) -> None:
        """Those that end sooner by themselves are the short ones, so none has a return."""
        ended |= (deadlines > 0) & (self._history.elapsed >= deadlines)
        self._staggered += self._pieces[ended & (deadlines > 0)].tolist()
        deadlines[ended] = 0
        self._deadlines = deadlines if deadlines.any() else None

    def _close(self, rows: Array, terminated: Array, truncated: Array) -> None:
        columns = (self._pieces, self._observations, self._infos, terminated, truncated)
        self._builder.close(*(trees.take(column, rows) for column in columns))


class EpisodeCollector(Collector):
    """Plays every episode of the request to its end. A slot takes the next as it comes free."""

    _builder: BatchBuilder

    def play(self) -> RolloutResult:
        self._builder = BatchBuilder()
        self._start(self._slots)
        while len(self._slots):
            if len(idle := self._step()):
                self._start(idle)
        batch = self._builder.finish()
        cut = ~(batch.terminated | batch.truncated)
        result = RolloutResult(
            {SOLE_POLICY: batch}, batch.steps, batch.returns(), batch.lengths, cut
        )
        result.successes = success_flags(self._successes, len(batch))
        result.reward_terms, result.info_totals = self._reward_terms, self._info_totals.totals
        return result

    def _start(self, rows: Array) -> None:
        """Also drops the rows for which no episode is left."""
        count = min(len(rows), self._seeds.left)
        super()._start(rows[:count])
        if count < len(rows):
            kept = np.delete(np.arange(len(self._slots)), rows[count:])
            self._history.keep(kept)
            self._waiting = np.searchsorted(kept, self._waiting)
            self._slots, self._pieces, self._observations, self._infos = trees.take(
                (self._slots, self._pieces, self._observations, self._infos), kept
            )

    def _open(self, seeds: Array, rows: Array) -> None:
        self._pieces = self._pieces.copy()  # The builder holds the old one.
        self._pieces[rows] = self._builder.open(seeds.tolist())

    def _close(self, rows: Array, terminated: Array, truncated: Array) -> None:
        observations = {} if self._request.purpose == Purpose.EVALUATION else self._observations
        columns = (self._pieces, observations, self._infos, terminated, truncated)
        self._builder.close(*trees.take(columns, rows))

    def _record(self, step: Table, failed: list[int]) -> None:
        if self._request.purpose == Purpose.EVALUATION:  # Its episodes may be too long to hold.
            step = {"rewards": step["rewards"], "infos": step["infos"]}
        if failed or len(self._waiting):
            rest = np.delete(np.arange(len(self._slots)), failed or self._waiting)
            self._builder.add(self._pieces[rest], trees.take(step, rest))
        else:
            self._builder.add(self._pieces, step)


class RolloutCollector(Collector):
    """Takes `horizon` steps in every slot. The engine must be at the request's state."""

    _builder: RolloutBuilder

    def play(self) -> RolloutResult:
        request, history = self._request, self._history
        is_open, earlier_returns = np.zeros(request.slots, bool), np.zeros(request.slots)
        if request.state:
            is_open, earlier_returns = request.state["open"], request.state["returns"]
            self._resume(request.state)
        elif request.staggers:
            self._stagger()
        self._builder = RolloutBuilder(request.horizon, request.slots, history.steps)
        resumed, idle = np.flatnonzero(is_open), np.flatnonzero(~is_open)
        starts = history.elapsed[resumed]
        if request.state:
            self._open(request.state["seeds"][resumed], resumed)
        for _ in range(request.horizon):
            if len(idle):  # Not sooner: a reset belongs to the call that continues from it.
                self._start(idle)
            idle = self._step()
        is_open, never = np.ones(request.slots, bool), np.zeros(request.slots, bool)
        is_open[idle] = False
        self._close(np.flatnonzero(is_open), never, never)
        rollout = self._builder.finish(starts)
        pieces, returns = rollout.pieces, rollout.returns()
        returns[: len(resumed)] += earlier_returns[resumed]
        has_ended = np.ones(len(returns), bool)
        has_ended[self._pieces[is_open]] = False
        lengths, cut = pieces.starts + pieces.lengths, ~(pieces.terminated | pieces.truncated)
        cut[self._staggered] = True
        ended = returns[has_ended], lengths[has_ended], cut[has_ended]
        result = RolloutResult({SOLE_POLICY: rollout}, rollout.steps, *ended)
        successes = success_flags(self._successes, len(returns))
        result.successes = None if successes is None else successes[has_ended]
        result.reward_terms, result.info_totals = self._reward_terms, self._info_totals.totals
        result.ages = -(-pieces.starts[has_ended] // request.horizon)
        result.state = {
            "started": self._seeds.taken,
            "open": is_open,
            "seeds": pieces.seeds[self._pieces],
            "returns": returns[self._pieces],
            "elapsed": history.elapsed,
            "history": history.steps,
            "memory": history.memory,
            "observations": self._observations,
            "infos": self._infos,
        }
        if self._deadlines is not None:
            result.state["deadlines"] = self._deadlines
        recovery.record(self._engine, request, result, self._pieces)
        return result

    def _resume(self, state: RolloutState) -> None:
        self._seeds.taken = state["started"]
        self._observations, self._infos = state["observations"], state["infos"]
        self._history.elapsed, self._history.steps = state["elapsed"], state["history"]
        self._history.memory = state["memory"]
        self._deadlines = state["deadlines"].copy() if "deadlines" in state else None

    def _stagger(self) -> None:
        """Deadlines that are evenly spread over the time limit, from a phase of the group's own."""
        request, engine = self._request, self._engine
        limit = min(filter(None, (engine.limit, request.max_steps)), default=0)
        if limit > request.horizon and engine.is_seedable:
            phase = np.random.default_rng([request.seed, request.group]).random()
            shares = (self._slots + phase) / request.slots
            self._deadlines = 1 + (limit * shares).astype(np.int64)

    def _open(self, seeds: Array, rows: Array) -> None:
        self._pieces[rows] = self._builder.open(seeds, rows)

    def _record(self, step: Table, failed: list[int]) -> None:
        self._builder.add(step)
        if failed:
            self._builder.void_last_step(self._pieces[failed])


def cannot_act(engine: Engine, slot: int, invalid: InvalidValue) -> ContractError:
    return ContractError(f"In {engine.name}, at {engine.moment(slot, ahead=1)}, {invalid}.")


def success_in(info: Mapping[str, Any]) -> bool | None:
    """By the keys that envs commonly put in an episode's last `info`. None if it does not say."""
    for key in ("is_success", "success"):
        value: Any = info.get(key)
        value = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if isinstance(value, int | float) and value in (0, 1):
            return bool(value)
    return None


def success_flags(told: Mapping[int, bool | None], episodes: int) -> Array | None:
    """A flag for each episode, or None if none has told. Some envs tell only of a success."""
    if all(value is None for value in told.values()):
        return None
    return np.array([bool(told.get(number)) for number in range(episodes)])
