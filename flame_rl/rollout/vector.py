"""The built-in collectors: a group's envs are stepped together, with one policy call a step."""

from collections.abc import Iterable

import numpy as np

from flame_rl.data.batch import BatchBuilder
from flame_rl.envs.engine import Engine
from flame_rl.errors import ContractError
from flame_rl.policy.batched import BatchedPolicy
from flame_rl.policy.distributions import Rng, Weights
from flame_rl.rollout import recovery, success
from flame_rl.rollout.request import SOLE_POLICY, RolloutRequest, RolloutResult, RolloutState
from flame_rl.seeding import EpisodeSeeds, Purpose, derive
from flame_rl.spaces import Array, Tree, tree_map, trees
from flame_rl.spaces.checks import InvalidValue


class VectorCollector:
    """Plays one request on an engine. Its arrays have a row for each slot that is still stepped."""

    def __init__(
        self, engine: Engine, policy: BatchedPolicy, request: RolloutRequest, rng: Rng
    ) -> None:
        self._engine, self._batched, self._request, self._rng = engine, policy, request, rng
        self._seeds = EpisodeSeeds(request.seed, request.purpose, request.episodes)
        engine.upcoming, engine.cap = self._seeds.peek, request.max_steps
        self._builder = BatchBuilder()
        self._slots = np.arange(request.slots)
        self._pieces = np.zeros(request.slots, np.int64)
        self._observations = engine.observations.zeros(request.slots)
        self._infos: dict[str, Array] = {}
        self._history = policy.history(request.slots)
        self._actions: list[Tree] = []
        self._successes: dict[int, bool | None] = {}
        self._waiting = np.zeros(0, np.int64)
        """The rows that sit out the next step, until their engine can reset them."""

    def play_episodes(self) -> RolloutResult:
        """Plays every episode of the request to its end. A slot takes the next as it comes free."""
        self._start(self._slots)
        while len(self._slots):
            self._start(self._step())
        batch = self._builder.finish()
        cut = ~(batch.terminated | batch.truncated)
        statistics = batch.steps, batch.returns(), batch.lengths, cut
        flags = success.as_flags(self._successes, len(batch))
        return RolloutResult({SOLE_POLICY: batch}, *statistics, successes=flags)

    def play_fragment(self) -> RolloutResult:
        """Takes `horizon` steps in every slot. The engine must be at the request's state."""
        state = self._request.state
        idle, earlier = self._resume(state) if state else (self._slots, np.zeros(0))
        for _ in range(self._request.horizon):
            self._start(idle)  # Not sooner: a reset belongs to the call that continues from it.
            idle = self._step()
        is_open = np.ones(len(self._slots), bool)
        is_open[idle] = False
        never = np.zeros(len(self._slots), bool)
        self._close(np.flatnonzero(is_open), never, never)
        batch = self._builder.finish()
        returns = batch.returns()
        returns[: len(earlier)] += earlier
        state = {
            "started": self._seeds.taken,
            "open": is_open,
            "returns": returns[self._pieces],
            "elapsed": self._history.elapsed,
            "history": self._history.steps,
            "memory": self._history.memory,
            "observations": self._observations,
            "infos": self._infos,
            **recovery.record(self._engine, batch, self._pieces, is_open, state, self._request),
        }
        ended = np.ones(len(batch), bool)
        ended[self._pieces[is_open]] = False
        lengths, cut = batch.starts + batch.lengths, ~(batch.terminated | batch.truncated)
        actions = tree_map(lambda *steps: np.array(steps).swapaxes(0, 1), *self._actions)
        statistics = batch.steps, returns[ended], lengths[ended], cut[ended]
        flags = success.as_flags(self._successes, len(batch))
        flags = None if flags is None else flags[ended]
        return RolloutResult({SOLE_POLICY: batch}, *statistics, state, actions, successes=flags)

    def _resume(self, state: RolloutState) -> tuple[Array, Array]:
        """Returns the rows that need a new episode, and the others' returns so far."""
        history, rows = self._history, np.flatnonzero(state["open"])
        self._seeds.taken = state["started"]
        self._observations, self._infos = state["observations"], state["infos"]
        history.elapsed, history.steps = state["elapsed"], state["history"]
        history.memory = state.get("memory", history.memory)  # Format 1 has none.
        self._pieces[rows] = self._builder.open(state["seeds"][rows].tolist())
        starts = history.elapsed[rows]
        self._builder.resume(self._pieces[rows], starts, np.minimum(starts, history.depth))
        for index, step in enumerate(history.steps):
            within = rows[starts >= len(history.steps) - index]
            self._builder.add(self._pieces[within], trees.take(step, within))
        return np.flatnonzero(~state["open"]), state["returns"][rows]

    def _start(self, rows: Array) -> None:
        """Starts episodes in these rows, and drops the rows for which none is left."""
        if not len(rows):
            return
        count = len(self._seeds.peek(len(rows)))
        rows, spare = rows[:count], rows[count:]
        if not self._engine.is_seedable:
            is_ready = self._engine.can_reset(self._slots[rows])
            rows, self._waiting = rows[is_ready], rows[~is_ready]
        seeds = self._seeds.take(len(rows))
        if seeds:
            observations, infos = self._engine.reset(self._slots[rows], seeds)
            trees.put(self._observations, rows, observations)
            trees.put_infos(self._infos, len(self._slots), rows, infos)
            self._pieces = self._pieces.copy()  # The builder holds the old one.
            self._pieces[rows] = self._builder.open(seeds)
            self._history.restart(rows)
        if len(spare):
            kept = np.delete(np.arange(len(self._slots)), spare)
            self._history.keep(kept)
            self._waiting = np.searchsorted(kept, self._waiting)
            self._slots, self._pieces, self._observations, self._infos = trees.take(
                (self._slots, self._pieces, self._observations, self._infos), kept
            )

    def _step(self) -> Array:
        """Returns the rows that need a new episode."""
        if len(waiting := self._waiting):
            self._stand_in(waiting)
        try:
            step = self._batched.act(self._history, self._observations, self._infos, self._rng)
        except InvalidValue as invalid:
            raise cannot_act(self._engine, self._slots[invalid.row], invalid) from None
        outcome = self._engine.step(self._slots, step["actions"])
        self._actions.append(step["actions"])
        step["rewards"] = outcome.rewards
        self._history.reward(outcome.rewards)
        self._observations, self._infos = outcome.observations, outcome.infos
        ended = outcome.terminated | outcome.truncated
        if failed := list(outcome.failed):  # Their episodes are cut before this step.
            ended[failed], outcome.truncated[failed] = True, False
            trees.put(self._observations, failed, trees.take(step["observations"], failed))
            trees.put_infos(self._infos, len(ended), failed, trees.take(step["infos"], failed))
            rest = np.delete(np.arange(len(ended)), failed)
            self._builder.add(self._pieces[rest], trees.take(step, rest))
        elif len(waiting):
            ended[waiting], rest = False, np.delete(np.arange(len(ended)), waiting)
            self._builder.add(self._pieces[rest], trees.take(step, rest))
        else:
            self._builder.add(self._pieces, step)
        if len(rows := ended.nonzero()[0]):
            self._close(rows, outcome.terminated, outcome.truncated)
            for row in rows.tolist() if outcome.whole_infos else ():
                self._successes[self._pieces[row]] = success.success_in(outcome.whole_infos[row])
        return np.union1d(rows, waiting) if len(waiting) else rows

    def _stand_in(self, rows: Array) -> None:
        """Gives rows that have no episode another's observation, on which the policy can act."""
        if len(playing := np.delete(np.arange(len(self._slots)), rows)):
            both = self._observations, self._infos
            trees.put(both, rows, trees.take(both, playing[0]))

    def _close(self, rows: Array, terminated: Array, truncated: Array) -> None:
        everything = (self._pieces, self._observations, self._infos, terminated, truncated)
        self._builder.close(*trees.take(everything, rows))


def cannot_act(engine: Engine, slot: int, invalid: InvalidValue) -> ContractError:
    return ContractError(f"In {engine.name}, at {engine.moment(slot, ahead=1)}, {invalid}.")


def search_noise(seed: int, generation: int, directions: Iterable[int], size: int) -> Array:
    """Standard normal directions [directions, size]. Driver and executors each make their own."""
    key = derive(seed, Purpose.MUTATION), generation
    rngs = (np.random.default_rng([*key, direction, 1]) for direction in directions)
    return np.array([rng.standard_normal(size, np.float32) for rng in rngs])


def _candidates(actor: Weights, request: RolloutRequest) -> Weights:
    """Each weight with a first axis for the candidates: a step along each direction, then back."""
    centre = {name: value for name, value in actor.items() if name != "spread"}
    sizes = [value.size for value in centre.values()]
    steps = actor["spread"] * search_noise(
        request.seed, request.iteration, request.directions, sum(sizes)
    )
    mirrored = np.stack([steps, -steps], axis=1).reshape(-1, sum(sizes))
    parts = np.split(mirrored, np.cumsum(sizes)[:-1], axis=1)
    return {
        name: value + part.reshape(-1, *value.shape)
        for (name, value), part in zip(centre.items(), parts, strict=True)
    }


class PopulationCollector(VectorCollector):
    """Plays a generation's candidates side by side, each slot with weights of its own.

    The request's episodes are shared out evenly, in order, among its candidates.
    """

    def __init__(self, engine: Engine, policy: BatchedPolicy, request: RolloutRequest) -> None:
        super().__init__(engine, policy, request, None)
        self._candidates = _candidates(policy.actor_weights, request)
        self._episodes_each = len(request.episodes) // (2 * len(request.directions))

    def _start(self, rows: Array) -> None:
        super()._start(rows)
        if len(rows):
            playing = self._pieces // self._episodes_each
            self._batched.load_actor(trees.take(self._candidates, playing))
